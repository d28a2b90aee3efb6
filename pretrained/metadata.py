"""What the config files beside a checkpoint state that its tensors do not."""

import collections
import dataclasses
import json
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from swin_jax.configs.checks import check_value
from swin_jax.errors import UserError
from swin_jax.inputs import imagenet
from swin_jax.inputs.dataset import create_placeholder_names
from swin_jax.inputs.preprocessing import FIELD_CONFIG_KEYS, Preprocessing
from swin_jax.models.heads import HEADS
from swin_jax.pretrained.weights import PLACEHOLDER_CLASSES_22K, Weights

# The keys of config.json under which an export stores what its own format has no field for.
_SETTINGS_KEY = "swin_jax"
_CONVERSION_KEY = "swin_jax_conversion"
_MIN_MATCHING_IMAGENET_NAMES = 990


@dataclasses.dataclass(frozen=True)
class CheckpointMetadata:
    """An empty field was not stated.

    Attributes:
        is_official: Whether the Swin authors published it, so that a 22k head has their order.
        compatibility_warning: How the source would preprocess an image differently.
        task_settings: Keys of the task's config section, which an export has stored.
        conversion_fields: The fields `alpha` and `value_range` of `Preprocessing`, likewise.
    """

    depths: tuple[int, ...] | None = None
    image_size: int | None = None
    window: int | None = None
    pretrained_windows: tuple[int, ...] = ()
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] = ()
    is_official: bool = False
    compatibility_warning: str = ""
    problem_type: str = ""
    task_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    conversion_fields: dict[str, Any] = dataclasses.field(default_factory=dict)

    def check_values(self) -> None:
        """Raises ValueError for a value that a config could not have."""
        check_value("model.depths", self.depths or (1,))
        check_value("image_size", self.image_size or 1)
        check_value("model.window", self.window or 1)
        check_value("model.pretrained_windows", [size for size in self.pretrained_windows if size])
        fields = dataclasses.asdict(self.preprocessing or Preprocessing()) | self.conversion_fields
        for field, key in FIELD_CONFIG_KEYS.items():
            if field != "value_range" or fields[field] is not None:
                check_value(key, fields[field])

    def resolve_class_names(
        self, count: int, has_official_order: bool, origin: str
    ) -> tuple[str, ...]:
        """Returns a unique name for each of `count` classes. ImageNet's are WordNet ids.

        `has_official_order` is True if a 22k head would have the authors' order of classes.
        """
        labels = self.labels if count else ()
        if labels and len(labels) != count:
            raise UserError(f"{origin} names {len(labels)} classes, but its head has {count}")
        if count == 1000 and (not labels or _are_imagenet_lemmas(labels)):
            return imagenet.load_synsets_1k()
        if count == imagenet.NUM_CLASSES_22K and has_official_order:
            synsets = imagenet.load_synsets_22k()
            if synsets or not labels:
                return synsets or PLACEHOLDER_CLASSES_22K
        counts = collections.Counter(labels)
        names = (f"{name} ({row})" if counts[name] > 1 else name for row, name in enumerate(labels))
        return tuple(names) or create_placeholder_names(count)


def read_json_object(path: Path) -> dict[str, Any]:
    def parse_float(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value  # as in 224.0 pixels

    try:
        return dict(json.loads(path.read_bytes(), parse_float=parse_float))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from error


def create_extra_fields(weights: Weights) -> dict[str, Any]:
    """Returns the entries of config.json that `add_extra_fields` reads."""
    preprocessing = weights.preprocessing
    values = weights.get_inference_settings()
    head = weights.get_spec().head
    stored = {f"{head.task}.{key}": values[key] for key in head.exported_settings if key in values}
    if head.dense:  # the training crop, which can differ from `short_side`
        stored["image_size"] = preprocessing.size
    conversion = {"alpha": preprocessing.alpha, "value_range": preprocessing.value_range}
    fields = {_SETTINGS_KEY: stored, _CONVERSION_KEY: conversion}
    return {key: value for key, value in fields.items() if value}


def add_extra_fields(metadata: CheckpointMetadata, config: Mapping[str, Any]) -> CheckpointMetadata:
    """Returns `metadata` with the settings that an export has stored in `config`."""
    settings = {}
    image_size = metadata.image_size
    for key, value in config.get(_SETTINGS_KEY, {}).items():
        if key == "image_size":
            image_size = int(value)
            continue
        task, _, name = key.partition(".")
        convert, rule = HEADS[task].exported_settings[name]
        settings[name] = convert(value)
        if rule:
            rule.check_value(key, settings[name])
    converters: dict[str, Any] = {"alpha": str, "value_range": tuple}
    stored_fields = config.get(_CONVERSION_KEY, {}).items()
    conversion = {key: converters[key](value) for key, value in stored_fields if value is not None}
    return dataclasses.replace(
        metadata, image_size=image_size, task_settings=settings, conversion_fields=conversion
    )


def parse_square_size(size: int | Sequence[int] | dict[str, int]) -> tuple[int, str]:
    """Returns the shortest side of `size`, and a compatibility warning if the sides differ."""
    if isinstance(size, dict):
        size = [side for side in size.values() if side]
    sides = {size} if isinstance(size, int) else set(size)
    warning = f"it takes {size} pixels, and swin-jax crops squares" if len(sides) > 1 else ""
    return min(sides), warning


def parse_labels(labels: Sequence[str] | dict[str, str]) -> tuple[str, ...]:
    """Takes a list, or a dictionary keyed by the index as a string."""
    if isinstance(labels, dict):
        labels = [labels[str(row)] for row in range(len(labels))]
    return tuple(unicodedata.normalize("NFC", str(label)) for label in labels)


def check_supported(is_supported: bool, origin: str, reason: str) -> None:
    if not is_supported:
        raise UserError(
            f"{origin} {reason}, not a Swin that swin-jax can run, by its config.json."
            " If that file describes something else, move it"
        )


def _are_imagenet_lemmas(labels: Sequence[str]) -> bool:
    """Published lists differ in a few entries, such as the two called "crane"."""
    pairs = zip(labels, imagenet.load_lemmas_1k().values(), strict=True)
    match_count = sum(label.split(",")[0] == lemma.split(",")[0] for label, lemma in pairs)
    return match_count >= _MIN_MATCHING_IMAGENET_NAMES
