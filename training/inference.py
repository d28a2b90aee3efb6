"""Runs a model on images of varying shapes. The hosts do not synchronize with each other."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from swin_jax.errors import UnreadableImageError
from swin_jax.inputs import host
from swin_jax.inputs.loader.sampler import Example, collate_examples
from swin_jax.models.parameters import Params
from swin_jax.training import executables
from swin_jax.training.mesh import bind_mesh, get_batch_sharding, get_replicated_sharding

# Maps the model's outputs for the inputs of one image to that image's result.
PostprocessFn = Callable[[list[Any]], Any]

_MAX_THREAD_COUNT = 16


@dataclasses.dataclass
class _Job:
    """One item's model inputs, such as its tiles, and the outputs so far by input index."""

    item: Any
    inputs: Sequence[Example]
    postprocess: PostprocessFn
    outputs: dict[int, Any] = dataclasses.field(default_factory=dict)


def create_local_mesh() -> Mesh:
    """Returns a mesh of this host's devices only."""
    return Mesh(np.array(jax.local_devices()), ("data",), axis_types=(AxisType.Auto,))


def get_local_indices(count: int) -> range:
    """Returns the indices of `range(count)` that this host processes."""
    return range(jax.process_index(), count, jax.process_count())


class InferenceRunner:
    """Calls `function(params, batch)` on batches of equally shaped inputs, one per local device.

    `identity` is that of `executables.compile_function`.
    """

    def __init__(
        self,
        function: Callable[[Params, Any], Any],
        compiler_options: dict[str, bool],
        identity: executables.Identity,
    ) -> None:
        self.mesh = create_local_mesh()
        step = jax.jit(
            bind_mesh(self.mesh, function),
            in_shardings=(get_replicated_sharding(self.mesh), get_batch_sharding(self.mesh)),
            # With sharded autotuning, a GPU host waits for the others to compile the same shape.
            compiler_options=compiler_options | {"xla_gpu_shard_autotuning": False},
        )
        self.step = executables.wrap_function(step, identity)

    def get_local_params(self, params: Params, mesh: Mesh) -> Params:
        """Returns `params`, which may be sharded over `mesh`, replicated on the local devices.

        Every host must call this.
        """

        def convert_to_local_array(array: jax.Array) -> jax.Array:
            replicas = [shard.data for shard in array.addressable_shards]
            return jax.make_array_from_single_device_arrays(
                array.shape, get_replicated_sharding(self.mesh), replicas
            )

        replicated_params = jax.device_put(params, get_replicated_sharding(mesh))
        return jax.tree.map(convert_to_local_array, replicated_params)

    def __call__[Item](
        self,
        params: Params,
        items: Iterable[Item],
        prepare_item: Callable[[Item], tuple[Sequence[Example], PostprocessFn]],
    ) -> Iterator[tuple[Item, Any]]:
        """Yields each item with its result or its UnreadableImageError, in no particular order.

        Args:
            params: The parameters, replicated on `self.mesh`.
            items: One value per image, such as its index.
            prepare_item: Returns an item's model inputs, and the function that maps their outputs
                to its result. Both functions run in a thread pool.
        """

        def create_job(item: Item) -> _Job:
            try:
                return _Job(item, *prepare_item(item))
            except UnreadableImageError as error:
                # The copy has no traceback, which would keep its frames' variables in memory.
                error_copy = UnreadableImageError(*error.args)
                return _Job(item, [], lambda outputs: error_copy)

        def postprocess_job(job: _Job) -> tuple[Item, Any]:
            outputs = [job.outputs[index] for index in range(len(job.inputs))]
            return job.item, job.postprocess(outputs)

        completed_jobs = self._run_jobs(params, map_in_threads(create_job, items))
        return map_in_threads(postprocess_job, completed_jobs)

    def _run_jobs(self, params: Params, jobs: Iterable[_Job]) -> Iterator[_Job]:
        """Batches the inputs of `jobs` by shape, and yields each job once it has all outputs."""
        pending_by_shape: dict[tuple[int, ...], list[tuple[_Job, int]]] = {}

        def run_batch(shape: tuple[int, ...]) -> Iterator[_Job]:
            rows = pending_by_shape.pop(shape)
            examples = [job.inputs[input_index] for job, input_index in rows]
            padding = examples[:1] * (self.mesh.size - len(examples))
            outputs = jax.device_get(self.step(params, collate_examples(examples + padding)))
            for row, (job, input_index) in enumerate(rows):
                job.outputs[input_index] = jax.tree.map(lambda array, row=row: array[row], outputs)
                if len(job.outputs) == len(job.inputs):
                    yield job

        for job in jobs:
            if not job.inputs:
                yield job
            for input_index, example in enumerate(job.inputs):
                shape = example["image"].shape
                pending_by_shape.setdefault(shape, []).append((job, input_index))
                if len(pending_by_shape[shape]) == self.mesh.size:
                    yield from run_batch(shape)
        for shape in list(pending_by_shape):
            yield from run_batch(shape)


def map_in_threads[Item](function: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[Any]:
    """Yields `function(item)` for each of `items` in order, prefetching one item per thread.

    `Executor.map` would load all of `items` into memory at once.
    """
    thread_count = min(host.get_cpu_count(), _MAX_THREAD_COUNT)
    futures: collections.deque[Future[Any]] = collections.deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
