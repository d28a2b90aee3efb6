"""Prefetched batches, sharded over the mesh.

A training batch is a function of the seed and the step alone. Checkpoints hold no data state, and
the numbers of hosts, devices and workers never change what the model sees.
"""

import contextlib
import math
import os
import platform
from collections.abc import Callable, Iterator
from typing import Any

import grain
import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.errors import UnreadableImageError, UserError
from swin_jax.inputs import host
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.loader.sampler import (
    BUCKET_READER_THREADS,
    ChunkLoader,
    Example,
    collate_examples,
)
from swin_jax.inputs.loader.workers import WorkerPool
from swin_jax.training import hosts
from swin_jax.training.mesh import get_local_rows
from swin_jax.training.prefetch import DevicePrefetcher

_CHUNK_SIZE = 32  # workers send parts of a batch, so their memory does not grow with its size
_MAX_WORKERS_PER_DEVICE = 24
_MAX_WORKERS = 96
_MAX_EVAL_THREADS = 16
_MAX_EVAL_WORKERS = 32
_MIN_EVAL_WORKERS = 4  # fewer threads than this hardly contend for the GIL
_MIN_EXAMPLES_PER_EVAL_WORKER = 500  # amortizes the worker's start-up


def get_steps_per_epoch(dataset: Dataset, batch_size: int) -> int:
    """Returns the number of full batches. As in the official loader, the remainder is dropped."""
    if batch_size > dataset.size:
        raise UserError(
            f"batch_size {batch_size} exceeds the {dataset.size} images in {dataset.name}:"
            " lower --config.batch_size"
        )
    return dataset.size // batch_size


def check_unreadable_count(dataset: Dataset, count: int, max_fraction: float) -> None:
    """Raises an error if `count` images are over `max_fraction`. A small dataset may lose a few."""
    limit = max(int(max_fraction * dataset.size), min(dataset.size // 10 + 1, 10))
    limit = limit if max_fraction else 0
    if count > min(limit, dataset.size - 1):
        raise UserError(
            f"too many unreadable images in {dataset.name} (the limit is {limit:,}): repair or"
            " remove those named above, or raise --config.data.max_unreadable"
        )


def create_train_iterator(
    loader: ChunkLoader, mesh: Mesh, steps: range, worker_count: int | None = None
) -> DevicePrefetcher:
    """Returns the batch of each of `steps`. Each host creates the rows that its devices hold.

    `worker_count` is `data.workers`. Every host must call this.
    """
    local_rows = get_local_rows(mesh, loader.batch_size)
    worker_count = _select_worker_count(worker_count)
    host.raise_open_file_limit()
    workers = WorkerPool(loader, worker_count) if worker_count else None
    chunk_count = math.ceil(len(local_rows) / _CHUNK_SIZE)
    partial_batches: dict[int, Example] = {}

    def load_chunk(position: int) -> int:
        """Copies a chunk into its batch. A single thread that concatenated would be too slow."""
        step, chunk_index = divmod(position, chunk_count)
        rows = slice(chunk_index * _CHUNK_SIZE, (chunk_index + 1) * _CHUNK_SIZE)
        chunk = (workers or loader)((step, local_rows[rows]))
        empty_batch = {
            key: np.empty((len(local_rows), *values.shape[1:]), values.dtype)
            for key, values in chunk.items()
        }
        for key, values in partial_batches.setdefault(step, empty_batch).items():
            values[rows] = chunk[key]
        return step

    # One thread waits on each worker. The longer queue keeps a slow image from stalling the rest.
    options = grain.ReadOptions(worker_count, prefetch_buffer_size=3 * worker_count)
    positions = grain.MapDataset.range(steps.start * chunk_count, steps.stop * chunk_count)
    chunks = positions.map(load_chunk).to_iter_dataset(options)
    batches = chunks.batch(chunk_count, batch_fn=lambda steps: partial_batches.pop(steps[0]))
    return DevicePrefetcher(batches, mesh, workers)


@contextlib.contextmanager
def start_eval_workers(
    function: Callable[[int], Any], example_count: int, data: ConfigDict
) -> Iterator[WorkerPool | None]:
    """Yields workers that run `function`, or None where threads are enough.

    `data` is that section of the config. Every host must call this.
    """
    useful_count = example_count // jax.process_count() // _MIN_EXAMPLES_PER_EVAL_WORKER
    worker_count = min(_select_worker_count(data.workers), useful_count, _MAX_EVAL_WORKERS)
    if worker_count < _MIN_EVAL_WORKERS or is_remote_data(data):  # a bucket needs more readers
        yield None
        return
    with contextlib.closing(WorkerPool(function, worker_count)) as workers:
        yield workers


def create_eval_iterator(
    load_example: Callable[[int], Example],
    padding_example: Example,
    example_count: int,
    mesh: Mesh,
    max_batch_size: int,
    is_remote: bool = False,
    worker_count: int = 0,
) -> DevicePrefetcher:
    """Returns batches with every example once, in order.

    `padding_example` fills the last batch and replaces unreadable images. "is_valid" is False in
    its rows. `is_remote` is True if `load_example` reads from a bucket. `worker_count` is the
    number of workers that it calls, if any.
    """
    # Larger batches than these take more memory and no less time.
    max_device_rows = 8 if jax.default_backend() == "cpu" else 128
    device_rows = math.ceil(min(max_batch_size, example_count) / mesh.size)
    batch_size = mesh.size * min(device_rows, max_device_rows)
    batch_starts = range(0, example_count, batch_size)
    local_rows = get_local_rows(mesh, batch_size)

    def load_row(position: int) -> Example:
        batch_index, row = divmod(position, len(local_rows))
        if (index := batch_starts[batch_index] + local_rows[row]) >= example_count:
            return padding_example | {"is_valid": False, "error_message": ""}
        try:
            return load_example(index) | {"is_valid": True, "error_message": ""}
        except UnreadableImageError as error:
            return padding_example | {"is_valid": False, "error_message": f"{error}; it is skipped"}

    host.raise_open_file_limit()
    # Threads start at once, and both decoding and resizing release the GIL.
    local_thread_count = worker_count or min(host.get_cpu_count(), _MAX_EVAL_THREADS)
    thread_count = 4 * BUCKET_READER_THREADS if is_remote else local_thread_count
    options = grain.ReadOptions(thread_count, max(len(local_rows), thread_count))
    examples = grain.MapDataset.range(len(batch_starts) * len(local_rows)).map(load_row)
    batches = examples.to_iter_dataset(options).batch(len(local_rows), batch_fn=collate_examples)
    return DevicePrefetcher(batches, mesh)


def is_remote_data(data: ConfigDict) -> bool:
    """Whether the config section `data` points into a bucket."""
    locations = data.source, data.tfds_dir or os.environ.get("TFDS_DATA_DIR")
    return any(storage.is_gcs_path(location or "") for location in locations)


def _select_worker_count(requested_count: int | None) -> int:
    """Returns `requested_count`, or else one worker for each core that this process has alone."""
    cores = [platform.node(), host.get_cpu_affinity()]
    process_count = hosts.all_gather_json(cores).count(cores)  # as with one process per GPU
    if requested_count is not None:
        return requested_count
    if jax.default_backend() == "cpu":  # the model needs the cores, and one thread keeps up with it
        return 0
    limit = min(_MAX_WORKERS_PER_DEVICE * jax.local_device_count(), _MAX_WORKERS)
    return min(host.get_max_worker_count(process_count), limit)
