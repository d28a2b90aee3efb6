"""Loads the record of which images a run has trained on, or rebuilds it from the data."""

import contextlib

import numpy as np

from swin_jax import storage, tasks
from swin_jax.errors import UserError
from swin_jax.inputs import holdout, sources
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.holdout import MAX_HASHED_IMAGES, History
from swin_jax.training.workdir import Workdir


def load_history(run: Workdir | None, dataset: Dataset, is_scored: bool) -> History:
    """Returns the history of `run`, or an empty history if it has none.

    Args:
        run: The workdir of the run, or None if there is no previous run.
        dataset: The data that is about to be used.
        is_scored: Whether images of `dataset` will be evaluated even though it may be the training
            data of `run`.

    Raises:
        UserError: If `is_scored` is set, `dataset` resembles the training data of `run`, and the
            history was not recorded and cannot be rebuilt.
    """
    if run is None:
        return History()
    history = (
        History.from_bytes(storage.read_bytes(run.history_file))
        if run.get_format() > 1
        else History()
    )
    if len(history.latest_keys):
        return history

    # The run has not recorded its images: it has format 1, or there were too many to hash.
    metadata = run.read_data_metadata()
    is_required = is_scored and _is_similar_to_training_data(run, dataset)
    if not (is_required or metadata["held_out"] or metadata["size"] <= MAX_HASHED_IMAGES):
        return history
    if train_dataset := _find_training_data(run, dataset):
        is_held_out = np.zeros(train_dataset.size, bool)
        if metadata["held_out"]:
            config = run.read_config()
            is_held_out = _compute_format_1_holdout_mask(
                train_dataset, config.data.holdout, config.seed
            )
        return history.add_assignments(holdout.get_content_keys(train_dataset), is_held_out)
    if is_required:
        raise UserError(
            f"{dataset.name} appears to be a modified copy of the training data of {run.path},"
            " and that run did not record its images: restore the files, or set"
            " --config.data.eval_split to evaluate on all images of a split"
        )
    return history


def _is_similar_to_training_data(run: Workdir, dataset: Dataset) -> bool:
    """Returns whether `dataset` has that data's name, or its classes and a similar size."""
    metadata = run.read_data_metadata()
    size_ratio = dataset.size / (metadata["size"] + metadata["held_out"])
    is_similar = dataset.class_names == run.read_class_names() and 0.75 < size_ratio < 1.5
    return is_similar or dataset.name == metadata["name"]


def _find_training_data(run: Workdir, dataset: Dataset) -> Dataset | None:
    """Returns the data that `run` was trained on, if that is `dataset` or is still at its path."""
    identity = run.read_data_metadata()["identity"]
    if dataset.identity == identity:
        return dataset
    config = run.read_config()
    with contextlib.suppress(UserError, OSError):
        _, open_split = sources.open_source(tasks.create_source_request(config))
        train_dataset = open_split(config.data.train_split)
        if train_dataset.identity == identity:
            return train_dataset
    return None


def _compute_format_1_holdout_mask(dataset: Dataset, fraction: float, seed: int) -> np.ndarray:
    """Returns a boolean mask of the images that a run of workdir format 1 held out.

    Those are the first `fraction` of each class in a permutation of the indices seeded by `seed`.
    """
    labels = np.zeros(dataset.size, int) if dataset.labels is None else dataset.labels
    permutation = np.random.default_rng(seed).permutation(dataset.size)
    indices_by_class = permutation[np.argsort(labels[permutation], kind="stable")]
    is_held_out = np.zeros(dataset.size, bool)
    for class_indices in np.split(indices_by_class, np.cumsum(np.bincount(labels))[:-1]):
        count = min(max(round(fraction * len(class_indices)), 1), len(class_indices) - 1)
        is_held_out[class_indices[:count]] = True
    return is_held_out
