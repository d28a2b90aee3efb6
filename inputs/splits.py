"""Selects which of a source's splits to train on and to evaluate on."""

import dataclasses
from collections.abc import Callable, Collection

import numpy as np
from ml_collections import ConfigDict

from swin_jax.errors import UserError, format_name_list
from swin_jax.inputs import holdout
from swin_jax.inputs.dataset import EVAL_SPLITS, Dataset
from swin_jax.inputs.holdout import History


def open_training_splits(
    names: Collection[str],
    open_split: Callable[[str], Dataset],
    data: ConfigDict,
    seed: int,
    load_history: Callable[[Dataset, bool], History] = lambda dataset, is_scored: History(),
) -> tuple[Dataset, Dataset | None]:
    """Returns the data to train on and, if there is or can be any, the data to evaluate on.

    Unless `data.eval_split` is set, no image that has been or will be trained on is evaluated.

    Args:
        names: The source's splits.
        open_split: Opens one of them by name.
        data: The config's `data` section.
        seed: Selects the held-out images.
        load_history: Returns the images that earlier training has used, given the training split
            and whether part of it will be scored.
    """
    train = open_split(data.train_split)
    eval_name = _find_eval_name(data, [name for name in names if name != data.train_split])
    may_hold_out = data.holdout > 0 and data.eval_split is None
    history = load_history(train, may_hold_out and eval_name is None)
    # A resumed run keeps its held-out images, even if a validation split has appeared.
    if may_hold_out and (eval_name is None or history.has_holdout_from(train)):
        return holdout.split_holdout(train, data.holdout, seed, history)
    train = holdout.mark_trained(train, history)
    if not eval_name:
        return train, None
    validation = open_split(eval_name)
    if data.eval_split is not None:
        return train, validation
    is_unchanged_resume = np.array_equal(history.latest_keys, train.history.latest_keys)
    return train, exclude_trained_images(validation, eval_name, train.history, is_unchanged_resume)


def exclude_trained_images(
    validation: Dataset, name: str, history: History, has_started: bool
) -> Dataset:
    """Returns the images of the split `name` that are not in `history`. None left is an error.

    `has_started` is True if `history` is that of a run which has already evaluated on this split.
    """
    if unseen := holdout.exclude_trained(validation, History(history.trained)):
        return unseen
    # A run of workdir format 1 may have started with such a split.
    if has_started and np.isin(holdout.get_content_keys(validation), history.latest_keys).all():
        return dataclasses.replace(
            validation, name=f"{validation.name} (copies of training images)"
        )
    raise UserError(
        f"every image of {validation.name} is a training image: to score them anyway, add"
        f" --config.data.eval_split={name}"
    )


def select_eval_name(data: ConfigDict, names: Collection[str], fallback: str = "") -> str:
    """Returns which of `names` to evaluate on. Without a validation split, that is `fallback`."""
    name = _find_eval_name(data, names) if names else data.eval_split or "train"
    if not name and fallback not in names:
        raise UserError(
            f"{data.source} has no validation split:"
            f" set --config.data.eval_split to one of {format_name_list(names)}"
        )
    return name or fallback


def _find_eval_name(data: ConfigDict, names: Collection[str]) -> str | None:
    if data.eval_split is not None:
        return data.eval_split
    return next((name for name in EVAL_SPLITS if name in names), None)
