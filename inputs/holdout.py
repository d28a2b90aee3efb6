"""Selects held-out images as a function of image content, the seed and the run's history."""

import dataclasses
import io
from typing import NamedTuple

import numpy as np

from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.file_list import hash_text

# Hashing makes every host read all images, so a larger training set is hashed only if part of it
# is held out.
MAX_HASHED_IMAGES = 100_000
_NO_KEYS = np.empty(0, np.uint64)


class History(NamedTuple):
    """The content keys of the images used by a run and by the runs it was initialized from.

    Attributes:
        trained: The keys of all images that were ever trained on.
        held_out: The keys of the images that were held out and never trained on.
        latest_keys: The keys of the training source at the most recent start, in dataset order.
        latest_is_held_out: The holdout mask for `latest_keys`.
    """

    trained: np.ndarray = _NO_KEYS
    held_out: np.ndarray = _NO_KEYS
    latest_keys: np.ndarray = _NO_KEYS
    latest_is_held_out: np.ndarray = np.empty(0, bool)

    def add_assignments(self, keys: np.ndarray, is_held_out: np.ndarray) -> "History":
        """Returns the history extended by a start that used `keys` with the mask `is_held_out`."""
        trained = np.union1d(self.trained, keys[~is_held_out])
        held_out = np.setdiff1d(np.append(self.held_out, keys[is_held_out]), trained)
        return History(trained, held_out, keys, is_held_out)

    def has_holdout_from(self, dataset: Dataset) -> bool:
        """Returns whether the most recent start held out images from exactly `dataset`."""
        has_held_out = self.latest_is_held_out.any() and len(self.latest_keys) == dataset.size
        return bool(has_held_out and np.array_equal(self.latest_keys, get_content_keys(dataset)))

    def to_bytes(self) -> bytes:
        archive = io.BytesIO()
        np.savez(archive, **self._asdict())
        return archive.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> "History":
        return History(**np.load(io.BytesIO(content)))


def get_content_keys(dataset: Dataset) -> np.ndarray:
    """Returns a uint64 key for each image of `dataset`."""
    if dataset.hash_contents:
        return dataset.hash_contents()
    # A built-in source is immutable, so its name and an index identify an image.
    return np.uint64(hash_text(dataset.name)) + np.arange(dataset.size, dtype=np.uint64)


def split_holdout(
    dataset: Dataset, fraction: float, seed: int, history: History
) -> tuple[Dataset, Dataset | None]:
    """Splits `dataset` into a training subset and a held-out subset. See `compute_holdout_mask`.

    Returns:
        The training subset with the extended `history`, and the held-out subset or None if no
        image is held out.
    """
    keys = get_content_keys(dataset)
    if np.array_equal(keys, history.latest_keys):
        is_held_out = history.latest_is_held_out
    else:
        is_held_out = compute_holdout_mask(keys, dataset.labels, fraction, seed, history)
    train_dataset = dataset.select_subset(~is_held_out) if is_held_out.any() else dataset
    train_dataset = dataclasses.replace(
        train_dataset,
        held_out=int(is_held_out.sum()),
        history=history.add_assignments(keys, is_held_out),
    )
    if not is_held_out.any():
        return train_dataset, None
    return train_dataset, select_by_keys(dataset, keys, is_held_out, f"{dataset.name} (held out)")


def compute_holdout_mask(
    keys: np.ndarray, labels: np.ndarray | None, fraction: float, seed: int, history: History
) -> np.ndarray:
    """Returns a boolean mask of the images to hold out.

    An image in `history` keeps its assignment. A new image is held out if its uniform value is
    below `fraction`. If a class is then missing from either subset, the new image of that class
    whose value is closest to `fraction` is reassigned.

    Args:
        keys: The uint64 content key of each image.
        labels: The class index of each image, or None to treat all images as one class.
        fraction: The expected fraction of new images to hold out.
        seed: Hashed with each key to give the image's uniform value in [0, 1).
        history: The assignments of earlier starts.
    """
    unique_keys, key_indices = np.unique(keys, return_inverse=True)
    uniform_values = _hash_to_uniform(unique_keys, seed)
    was_held_out = np.isin(unique_keys, history.held_out)
    is_new = ~was_held_out & ~np.isin(unique_keys, history.trained)
    is_held_out = np.where(is_new, uniform_values < fraction, was_held_out)

    labels = np.zeros(len(keys), int) if labels is None else labels
    indices_by_class = key_indices[np.argsort(labels, kind="stable")]
    class_boundaries = np.cumsum(np.bincount(labels))[:-1]
    for class_members in map(np.unique, np.split(indices_by_class, class_boundaries)):
        candidates = class_members[is_new[class_members]]
        if len(candidates) and is_held_out[class_members].all():
            is_held_out[candidates[uniform_values[candidates].argmax()]] = False
        elif len(candidates) and len(class_members) > 1 and not is_held_out[class_members].any():
            is_held_out[candidates[uniform_values[candidates].argmin()]] = True
    return is_held_out[key_indices]


def mark_trained(dataset: Dataset, history: History) -> Dataset:
    """Returns `dataset` with `history`, in which all of its images are marked as trained on.

    The images are not added if that would require hashing more than `MAX_HASHED_IMAGES` files.
    """
    if dataset.files and dataset.size > MAX_HASHED_IMAGES:
        history = History(history.trained)  # `dataset` may include previously held-out images
    else:
        history = history.add_assignments(get_content_keys(dataset), np.zeros(dataset.size, bool))
    return dataclasses.replace(dataset, history=history)


def exclude_trained(dataset: Dataset, history: History) -> Dataset | None:
    """Returns the images of `dataset` that were never trained on, or None if there are none."""
    if not len(history.trained):
        return dataset
    keys = get_content_keys(dataset)
    if np.array_equal(keys, history.latest_keys):
        is_unseen = history.latest_is_held_out
    else:
        is_unseen = ~np.isin(keys, history.trained)
    if not is_unseen.any():
        return None
    if is_unseen.all():
        return dataset
    name = f"{dataset.name} (without the {int((~is_unseen).sum()):,} images that were trained on)"
    return select_by_keys(dataset, keys, is_unseen, name)


def select_by_keys(dataset: Dataset, keys: np.ndarray, mask: np.ndarray, name: str) -> Dataset:
    """Returns the evaluation subset `mask`, with a fingerprint of only the selected `keys`."""
    labels = np.zeros(len(keys), np.uint64) if dataset.labels is None else dataset.labels
    checksum = np.bitwise_xor(keys, labels.astype(np.uint64))[mask].sum()
    fingerprint = f"{checksum:016x}"
    if dataset.labels is None and dataset.files:  # the keys do not cover masks or boxes
        fingerprint += dataset.fingerprint + dataset.files.hash_sizes()
    return dataclasses.replace(
        dataset.select_subset(mask), name=name, fingerprint=fingerprint, files=None
    )


def _hash_to_uniform(keys: np.ndarray, seed: int) -> np.ndarray:
    """Returns a uniform value in [0, 1) for each key, using SplitMix64's output function."""
    state = keys + np.uint64(hash_text(str(seed)))
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(multiplier)
    return ((state ^ state >> np.uint64(31)) >> np.uint64(11)) / 2**53
