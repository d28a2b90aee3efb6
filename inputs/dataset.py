"""`Dataset`, the random-access interface of every source, and helpers for split and class names."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from swin_jax.errors import UserError, format_name_list
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.file_list import FileList

EVAL_SPLITS = ("validation", "val", "valid", "dev", "test")  # in order of preference
SPLIT_PREFIX = re.compile("train|val|test|dev(?![a-z])")


def create_placeholder_names(count: int) -> tuple[str, ...]:
    """Returns class names for `count` classes whose names are unknown."""
    return tuple(f"unnamed {index}" for index in range(count))


def is_same_class_list(names: Sequence[str], other_names: Sequence[str]) -> bool:
    """Returns whether two lists name the same classes in the same order.

    Placeholder names match any list of the same length. Up to 10% of the names may differ, because
    libraries spell some ADE20K classes differently, but no name may occur at another index.
    """
    if len(names) != len(other_names):
        return False
    if create_placeholder_names(len(names)) in (tuple(names), tuple(other_names)):
        return True
    mismatches = [
        name
        for name, other_name in zip(names, other_names, strict=True)
        if name.strip() != other_name.strip()
    ]
    is_reordered = any(name in other_names for name in mismatches)
    return len(mismatches) <= len(names) // 10 and not is_reordered


def normalize_split_name(name: str) -> str:
    """Returns the canonical name, such as "train" for "Training", "train2017" or "train_images"."""
    return re.sub(r"(ing)?[\W_]*(images|imgs|data|set)?[\W_]*\d*$", "", name.lower())


def is_split_name(name: str) -> bool:
    """Returns whether `name` normalizes to "train" or to one of `EVAL_SPLITS`."""
    return normalize_split_name(name) in ("train", *EVAL_SPLITS)


def normalize_split_names(names: Collection[str], train_name: str) -> dict[str, str]:
    """Returns a mapping from aliases to split names.

    Each of `names` is an alias of itself. So is its canonical name if that is unique, such as "val"
    for "val2017". The training split `train_name` has no other alias, so that it cannot be selected
    as an evaluation split.
    """
    canonical_names = {name: normalize_split_name(name) for name in names}
    counts = collections.Counter(canonical_names.values())
    aliases = {alias: name for name, alias in canonical_names.items() if counts[alias] == 1}
    aliases |= {name: name for name in names}
    return {
        alias: name for alias, name in aliases.items() if name != train_name or alias == train_name
    }


@dataclasses.dataclass(frozen=True)
class Dataset:
    """One split of labeled images with random access. It must be picklable for worker processes.

    Attributes:
        name: Identifies the dataset in messages.
        size: The number of images.
        class_names: The name of each class index.
        read: Returns the image at an index and its target, such as a class index.
        labels: The class index of each image, if known without reading the images.
        held_out: The number of images that `holdout.split_holdout` removed.
        fingerprint: A hash that is independent of where the images are stored. Empty if `name` is
            already independent of that.
        group_ids: The group of each image. Each batch is sampled from a single group.
        task_metadata: Additional task-specific information.
        files: All files that were listed for the source. Not pickled.
        hash_contents: Returns a uint64 content key for each image. Not pickled.
        history: The `holdout.History` of a training split. Not pickled.
    """

    name: str
    size: int
    class_names: tuple[str, ...]
    read: Callable[[int], tuple[LazyImage, Any]]
    labels: np.ndarray | None = None
    held_out: int = 0
    fingerprint: str = ""
    group_ids: np.ndarray | None = None
    task_metadata: Any = None
    files: FileList | None = None
    hash_contents: Callable[[], np.ndarray] | None = None
    history: Any = None

    def __post_init__(self) -> None:
        if not self.size:
            raise UserError(f"{self.name} contains no images")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("files", "hash_contents", "history"))

    def __str__(self) -> str:
        return f"{self.name}: {self.size:,} images"

    @property
    def identity(self) -> str:
        """A string that identifies the data regardless of where it is stored."""
        return self.fingerprint or self.name

    def with_classes(self, class_names: Sequence[str]) -> "Dataset":
        """Returns a dataset whose labels index `class_names`.

        Classes are matched by name, so a class that is absent from this split shifts no labels.
        """
        class_indices = {name: index for index, name in enumerate(class_names)}
        if tuple(class_names) == self.class_names:
            return self
        if unknown_names := set(self.class_names) - class_indices.keys():
            raise UserError(
                f"{self.name} has classes that are not in the model:"
                f" {format_name_list(unknown_names)}"
                f" (model classes: {format_name_list(class_names)})"
            )
        label_mapping = [class_indices[name] for name in self.class_names]

        def read_example(index: int) -> tuple[LazyImage, int]:
            image, label = self.read(index)
            return image, label_mapping[label]

        return Dataset(self.name, self.size, tuple(class_names), read_example)

    def select_subset(self, mask: np.ndarray) -> "Dataset":
        """Returns a dataset of the images where the boolean `mask` is True."""
        indices = np.flatnonzero(mask)
        return dataclasses.replace(
            self,
            size=len(indices),
            read=lambda index: self.read(int(indices[index])),
            labels=None,
            group_ids=None if self.group_ids is None else self.group_ids[indices],
            hash_contents=None,
        )
