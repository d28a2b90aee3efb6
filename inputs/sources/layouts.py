"""Detects whether the subdirectories of a dataset root are splits or classes."""

import itertools
from pathlib import Path

from swin_jax.errors import UserError, format_name_list
from swin_jax.inputs.dataset import is_split_name, normalize_split_name, normalize_split_names
from swin_jax.inputs.sources import image_folder
from swin_jax.logging_setup import get_logger

logger = get_logger(__name__)


def find_splits(root: Path, train_split: str, eval_split: str | None) -> dict[str, Path]:
    """Returns each split's directory by name, or {} if the subdirectories of `root` are classes.

    Args:
        root: The dataset directory.
        train_split: The value of `data.train_split`. "." means that `root` has no splits.
        eval_split: The value of `data.eval_split`.

    Raises:
        UserError: If the subdirectories could be either splits or classes.
    """
    if train_split == ".":
        return {}
    names = _list_subdirectories(root)
    split_names = [
        name for name in names if is_split_name(name) or name in (train_split, eval_split)
    ]
    splits_with_classes = [name for name in split_names if _list_classes(root / name)]
    other_names = [name for name in names if name not in split_names]
    if not splits_with_classes:
        _check_flat_directories(root, split_names, other_names)
        if len(split_names) < 2:
            return {}  # "train" is also a valid class name
    elif len(split_names) == 1:
        class_names = _list_classes(root / split_names[0])
        # A second split would have classes in common with the first.
        unrelated_names = (
            name for name in other_names if not set(class_names) & set(_list_classes(root / name))
        )
        if any(_has_images_within_two_levels(root / name) for name in unrelated_names):
            raise UserError(
                f"{root} is ambiguous. If {split_names[0]!r} is the training split, with the"
                f" classes {format_name_list(class_names)}, set data.source to that directory."
                f" If the classes are {format_name_list(names)}, add --config.data.train_split=."
            )
    for name in split_names:
        is_test_split = normalize_split_name(name) == "test"
        is_unlabeled = is_test_split and not _list_subdirectories(root / name)
        if is_unlabeled and len(split_names) == 2 and name != eval_split:
            logger.info(f"Skipped {root / name}, which has no class directories")
            names.remove(name)
    return {key: root / name for key, name in normalize_split_names(names, train_split).items()}


def _list_subdirectories(directory: Path) -> list[str]:
    return image_folder.list_visible_entries(directory)[0]


def _list_classes(directory: Path) -> list[str]:
    """Returns the subdirectory names of `directory`, or [] if it directly contains images."""
    return [] if image_folder.has_images(directory) else _list_subdirectories(directory)


def _has_images_within_two_levels(directory: Path) -> bool:
    """Returns whether `directory` or one of its immediate subdirectories contains images."""
    subdirectories = (directory / name for name in _list_subdirectories(directory))
    return any(map(image_folder.has_images, itertools.chain([directory], subdirectories)))


def _check_flat_directories(root: Path, split_names: list[str], other_names: list[str]) -> None:
    """Raises `UserError` if `root` is ambiguous, given that none of `split_names` has classes."""
    _, file_names = image_folder.list_visible_entries(root)
    has_csv_file = any(name.lower().endswith(".csv") for name in file_names)
    has_split_suffix = any(name.lower() != normalize_split_name(name) for name in split_names)
    may_be_splits = len(split_names) > 1 or (has_csv_file and has_split_suffix)
    if may_be_splits and any(_has_images_within_two_levels(root / name) for name in other_names):
        raise UserError(
            f"{root} is ambiguous. If {format_name_list(split_names)} are splits, their images"
            " need class directories: labels are not read from a CSV file. If the classes are"
            f" {format_name_list([*split_names, *other_names])}, add --config.data.train_split=."
        )
    if not split_names:
        _check_not_splits(root, other_names)


def _check_not_splits(root: Path, names: list[str]) -> None:
    """Raises `UserError` if the directories `names` could be either splits or classes.

    That is the case if none directly contains images and they have subdirectory names in common.
    """
    class_lists = list(itertools.takewhile(bool, (_list_classes(root / name) for name in names)))
    all_have_classes = len(class_lists) == len(names) > 1
    if all_have_classes and len(set(class_lists[0]).intersection(*class_lists)) > 1:
        raise UserError(
            f"{root} is ambiguous. If {format_name_list(names)} are splits, with the classes"
            f" {format_name_list(class_lists[0])}, set data.train_split and data.eval_split."
            " If they are classes, add --config.data.train_split=."
        )
