"""Tiny segmentation and detection configs, random weights and synthetic datasets."""

import json
import math

import numpy as np
from PIL import Image, ImageDraw

from helpers import create_random_params, create_task, generate_photos
from swin_jax import configs
from swin_jax.pretrained.weights import Weights

CLASS_NAMES = ("sky", "roof", "tree")
_COMMON_OVERRIDES = {
    "init_from": "",
    "image_size": 64,
    "model.width": 8,
    "model.window": 4,
    "data.holdout": 0.0,
    "learning_rate": 1e-3,
    "steps": 4,
    "log_every": 1,
    "eval_every": 4,
    "checkpoint_every": 2,
}
TINY = {
    "segmentation": _COMMON_OVERRIDES
    | {"model.depths": (2, 1, 1), "model.heads": (1, 2, 2), "image_size": 32}
    | {"segmentation.width": 8, "segmentation.auxiliary_width": 4},
    "detection": _COMMON_OVERRIDES
    | {"model.depths": (1, 1, 1, 1), "model.heads": (1, 1, 2, 2), "detection.width": 8}
    | {"detection.proposals": 40, "detection.samples": 16, "detection.max_detections": 10},
}


def create_dense_config(task, source="synthetic", **overrides):
    config = configs.load(f"finetune_{task}")
    config.update_from_flattened_dict(TINY[task] | {"data.source": str(source)} | overrides)
    return config


def create_dense_flags(task, source, workdir, **overrides):
    settings = TINY[task] | {"data.source": source} | overrides
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return [f"--config=finetune_{task}", f"--workdir={workdir}", *flags]


def create_random_task(task, **overrides):
    """Returns the named `Task`, and `Weights` with random parameters and batch statistics."""
    config = create_dense_config(task, **{"model.drop_path": 0.0} | overrides)
    task = create_task(config, CLASS_NAMES)
    params = create_random_params(task.abstract_params)
    for name, value in params.items():
        if name.endswith("kernel"):  # so that neither scores nor boxes saturate
            value *= 5 / math.sqrt(value[..., 0].size) * (0.3 if "deltas" in name else 1)
    return task, Weights(
        "random", task.spec.architecture, params, CLASS_NAMES, task.preprocessing, task.spec.head
    )


def _generate_annotated_images(split, count, seed, get_size):
    """Yields (photo, triangles), with up to three (label, corners) triangles drawn per photo."""
    if split.lower().startswith("val"):
        seed += 100  # so that validation images differ from training images
    rng = np.random.default_rng(seed)
    for index, photo in enumerate(generate_photos(count, seed, size_range=(100, 200))):
        photo = photo.resize(get_size(index))
        triangles = []
        for label in rng.integers(len(CLASS_NAMES), size=(index + 1) % 4).tolist():
            (x, y), (width, height) = (rng.uniform(0.2, 0.5, (2, 2)) * photo.size).tolist()
            corners = [x, y, x + width, y, x, y + height]
            triangles.append((label, corners))
            ImageDraw.Draw(photo).polygon(corners, ("blue", "red", "green")[label])
        yield photo, triangles


def write_masks(root, split, count, seed=0, size=lambda index: (60 + index, 45)):
    """Writes a segmentation split and returns `root`. `size(index)` returns (width, height)."""
    for subdirectory in ("images", "annotations"):
        (root / subdirectory / split).mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(CLASS_NAMES))
    for index, (photo, triangles) in enumerate(
        _generate_annotated_images(split, count, seed, size)
    ):
        mask = Image.new("L", photo.size)
        draw = ImageDraw.Draw(mask)
        draw.rectangle((0, 0, 5, 5), 255)
        for label, corners in triangles:
            draw.polygon(corners, label)
        photo.save(root / "images" / split / f"{index}.jpg")
        mask.save(root / "annotations" / split / f"{index}.png")
    return root


def write_coco(root, split, count, seed=0, size=lambda index: (80 + index, 64)):
    """Writes a COCO split and returns its annotation file. Category ids start at 0, with gaps."""
    category_ids = (0, 3, 7)
    images = []
    annotations = []
    (root / split).mkdir(parents=True)
    (root / "annotations").mkdir(exist_ok=True)
    for index, (photo, triangles) in enumerate(
        _generate_annotated_images(split, count, seed, size)
    ):
        name = f"{index}.jpg"
        photo.save(root / split / name)
        images.append(dict(id=index, file_name=name, width=photo.width, height=photo.height))  # noqa: C408
        for label, corners in triangles:
            x, y = corners[:2]
            width = corners[2] - x
            height = corners[5] - y
            annotations.append(
                {"id": len(annotations) + 1, "image_id": index, "category_id": category_ids[label]}
                | {"bbox": [x, y, width, height], "area": width * height / 2}
                | {"iscrowd": 0, "segmentation": [corners]}
            )
    categories = [
        {"id": category_id, "name": name}
        for category_id, name in zip(category_ids, CLASS_NAMES, strict=True)
    ]
    coco_json = {"images": images, "annotations": annotations, "categories": categories}
    annotation_file = root / "annotations" / f"instances_{split}.json"
    annotation_file.write_text(json.dumps(coco_json))
    return annotation_file
