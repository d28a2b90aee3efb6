"""Selects and creates the examples of a training batch, from the seed and the step alone."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from swin_jax import storage
from swin_jax.errors import UnreadableImageError, UserError
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage

BUCKET_READER_THREADS = 8  # in each worker, which would otherwise mostly wait for requests
_MAX_REPLACEMENTS = 30
# Independent random streams of one seed.
_EXAMPLE_STREAM, _SHARED_STREAM, _ORDER_STREAM, _REPLACEMENT_STREAM = range(4)

Example = dict[str, Any]


class ExampleContext(NamedTuple):
    """An example's position in a run. A transform takes all of its randomness from here."""

    seed: int
    step: int
    row: int  # in the global batch
    group_id: int = 0  # the `Dataset.group_ids` entry of the batch's first example

    def create_rng(self) -> np.random.Generator:
        """Returns this example's own generator."""
        return np.random.default_rng([self.seed, _EXAMPLE_STREAM, self.step, self.row])

    def get_shared_seed(self, row_count: int) -> tuple[int, ...]:
        """Returns a seed that each run of `row_count` consecutive rows has in common."""
        return self.seed, _SHARED_STREAM, self.step, self.row // row_count


# Maps an image and its target to NumPy arrays of fixed shapes, among them a uint8 "image".
# It is pickled and runs in worker processes.
Transform = Callable[[LazyImage, Any, ExampleContext], Example]


@dataclasses.dataclass(frozen=True)
class ChunkLoader:
    """Creates any rows of any step's batch. Each worker gets a copy."""

    dataset: Dataset
    transform: Transform
    seed: int
    batch_size: int

    def __call__(self, request: tuple[int, Sequence[int]]) -> Example:
        """Returns the collated examples of `request`, a step and rows of its global batch."""
        step, rows = request
        indices = get_batch_indices(self.dataset, self.seed, self.batch_size, step)
        group_ids = self.dataset.group_ids
        group_id = 0 if group_ids is None else int(group_ids[indices[0]])

        def create_row(row: int) -> Example:
            context = ExampleContext(self.seed, step, row, group_id)
            return self._create_example(int(indices[row]), context)

        # Threads hide a bucket's latency, but contend for the GIL while the data is local.
        examples: list[Example] = []
        read_count = storage.get_bucket_read_count()
        while len(examples) < len(rows) and storage.get_bucket_read_count() == read_count:
            examples.append(create_row(rows[len(examples)]))
        with ThreadPoolExecutor(BUCKET_READER_THREADS) as pool:
            examples += pool.map(create_row, rows[len(examples) :])
        return collate_examples(examples)

    def _create_example(self, index: int, context: ExampleContext) -> Example:
        """Replaces an unreadable image with a random one, and reports it under "error_message"."""
        errors: list[str] = []
        while len(errors) <= _MAX_REPLACEMENTS:
            error_message = f"{errors[0]}; it is replaced by another image" if errors else ""
            try:
                return self.transform(*self.dataset.read(index), context) | {
                    "error_message": error_message
                }
            except UnreadableImageError as error:
                errors.append(str(error))
            seed = [self.seed, _REPLACEMENT_STREAM, context.step, context.row, len(errors)]
            index = int(np.random.default_rng(seed).integers(self.dataset.size))
        raise UserError(
            f"{errors[0]}. {_MAX_REPLACEMENTS} replacements from {self.dataset.name} were also"
            " unreadable"
        )


def get_batch_indices(dataset: Dataset, seed: int, batch_size: int, step: int) -> np.ndarray:
    """Returns the index in `dataset` of each row of the global batch at `step`."""
    epoch, batch_index = divmod(step, dataset.size // batch_size)
    if dataset.group_ids is not None:
        batches = _get_grouped_batches(seed, epoch, dataset.group_ids.tobytes(), batch_size)
        return batches[batch_index]
    start = batch_index * batch_size
    return get_epoch_permutation(seed, epoch, dataset.size)[start : start + batch_size]


@functools.lru_cache(maxsize=2)
def _get_grouped_batches(seed: int, epoch: int, group_ids: bytes, batch_size: int) -> np.ndarray:
    """Returns (batches, batch_size). Only a batch on the boundary of two groups mixes them."""
    example_count = len(group_ids) // batch_size * batch_size
    order = get_epoch_permutation(seed, epoch, len(group_ids))[:example_count]
    order = order[np.argsort(np.frombuffer(group_ids, np.uint8)[order], kind="stable")]
    rng = np.random.default_rng([seed, _ORDER_STREAM, epoch, 1])
    return rng.permutation(order.reshape(-1, batch_size))


@functools.lru_cache(maxsize=2)
def get_epoch_permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    """Shuffles `range(size)`. Grain's shuffle correlates neighbours, which mixup pairs."""
    return np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(size)


def collate_examples(examples: Sequence[Example]) -> Example:
    """Stacks each key's values along a new first axis."""
    return {
        key: np.array(
            [example[key] for example in examples], object if key == "error_message" else None
        )
        for key in examples[0]
    }
