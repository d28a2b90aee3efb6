"""Noise images with random targets, to try a config without data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from swin_jax.inputs import imagenet
from swin_jax.inputs.dataset import Dataset, create_placeholder_names
from swin_jax.inputs.decoding.images import LazyImage, create_noise_image
from swin_jax.inputs.sources.base import SourceRequest
from swin_jax.inputs.sources.coco import DetectionMetadata

_TRAIN_BATCH_COUNT = 100
_COCO_CLASS_COUNT = 80


def open_split(request: SourceRequest, split_name: str) -> Dataset:
    """Opens "train", which has 100 batches, or "validation", which has one."""
    return OPENERS[request.target_type](request, split_name)


def _open_labels(request: SourceRequest, split_name: str) -> Dataset:
    class_names = imagenet.load_synsets_1k()
    side = request.image_size or 224

    def sample_label(rng: np.random.Generator, index: int) -> int:
        return int(rng.integers(len(class_names)))

    return _create_dataset(request, split_name, class_names, (side, side), sample_label)


def _open_masks(request: SourceRequest, split_name: str) -> Dataset:
    class_names = create_placeholder_names(request.settings.get("classes", 150))
    size = (request.image_size or 512,) * 2

    def sample_mask(rng: np.random.Generator, index: int) -> np.ndarray:
        return rng.integers(len(class_names), size=size, dtype=np.int16)

    return _create_dataset(request, split_name, class_names, size, sample_mask)


def _open_boxes(request: SourceRequest, split_name: str) -> Dataset:
    image_height = request.image_size or 800
    size = image_height * 5 // 3, image_height

    def sample_triangles(rng: np.random.Generator, index: int) -> dict[str, Any]:
        objects = [
            {
                "bbox": [x, y, width, height],
                "segmentation": [[x, y, x + width, y, x, y + height]],
                "class": int(rng.integers(_COCO_CLASS_COUNT)),
                "area": width * height / 2,
                "crowd": False,
            }
            for x, y, width, height in (rng.uniform(0.05, 0.5, (7, 4)) * (size * 2)).tolist()
        ]
        return {"id": index, "size": size, "objects": objects}

    class_names = create_placeholder_names(_COCO_CLASS_COUNT)
    dataset = _create_dataset(request, split_name, class_names, size, sample_triangles)
    return dataclasses.replace(
        dataset,
        group_ids=np.zeros(dataset.size, np.uint8),
        task_metadata=DetectionMetadata(tuple(range(_COCO_CLASS_COUNT)), 100, "", True),
    )


def _create_dataset(
    request: SourceRequest,
    split_name: str,
    class_names: tuple[str, ...],
    image_size: tuple[int, int],
    sample_target: Callable[[np.random.Generator, int], Any],
) -> Dataset:
    is_training = split_name == "train"

    def read_example(index: int) -> tuple[LazyImage, Any]:
        rng = np.random.default_rng([index, is_training])
        return create_noise_image(rng, image_size), sample_target(rng, index)

    size = request.batch_size * (_TRAIN_BATCH_COUNT if is_training else 1)
    return Dataset(f"synthetic:{split_name}", size, class_names, read_example)


OPENERS = {"label": _open_labels, "mask": _open_masks, "boxes": _open_boxes}
