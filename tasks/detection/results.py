"""Converts a detector's outputs to records in the original image's pixels, and to COCO's format."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from swin_jax.inputs.sources.coco.coco_json import Record
from swin_jax.models.heads.rcnn import Detections

COCO_RESULTS_FILE = "coco_results.json"
_COCO_CATEGORY_IDS = tuple(sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}))


def convert_to_records(
    scaled_size: tuple[int, ...], image_size: tuple[int, int], outputs: Sequence[Detections]
) -> list[Record]:
    """Returns each detection in the pixels of `image_size`, with its mask as run lengths.

    `outputs` has one entry, for an input of `scaled_size`. Sizes are (width, height).
    """
    ((boxes, scores, classes, masks),) = outputs
    records = []
    for row in np.flatnonzero(scores):
        box = np.asarray(boxes[row], float) * np.tile(np.divide(image_size, scaled_size), 2)
        record = {
            "class": int(classes[row]),
            "score": float(scores[row]),
            "bbox": [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()],
        }
        if masks is not None:
            encoded = rle.encode(paste_mask(np.asarray(masks[row]), box, image_size))
            record["segmentation"] = encoded | {"counts": encoded["counts"].decode()}
        records.append(record)
    return records


def paste_mask(mask: np.ndarray, box: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Resizes the probabilities `mask` to `box`, with zero padding, and thresholds them at 0.5.

    Returns uint8, (height, width).
    """

    def compute_weights(start: float, stop: float, length: int) -> tuple[slice, np.ndarray]:
        pixels = slice(max(int(start), 0), min(int(np.ceil(stop)), length))
        centres = np.arange(pixels.start, pixels.stop) + 0.5
        positions = (centres - start) / max(stop - start, 1e-6) * len(mask) - 0.5
        return pixels, np.maximum(1 - np.abs(positions[:, None] - np.arange(len(mask))), 0)

    columns, x_weights = compute_weights(box[0], box[2], image_size[0])
    rows, y_weights = compute_weights(box[1], box[3], image_size[1])
    image_mask = np.zeros(image_size[::-1], np.uint8, order="F")
    image_mask[rows, columns] = y_weights @ mask @ x_weights.T >= 0.5
    return image_mask


def create_coco_result(
    image_id: int | str, record: Record, category_ids: Mapping[int, Any]
) -> Record:
    """Returns an entry of COCO's result format. `category_ids` is keyed by class index."""
    fields = {key: value for key, value in record.items() if key != "class"}
    return {"image_id": image_id, "category_id": category_ids[record["class"]], **fields}


def get_default_category_ids(class_count: int) -> Sequence[int]:
    """Returns COCO's ids for 80 classes, and otherwise consecutive ids from 1."""
    is_coco = class_count == len(_COCO_CATEGORY_IDS)
    return _COCO_CATEGORY_IDS if is_coco else range(1, class_count + 1)


def assign_image_ids(paths: Sequence[str]) -> dict[str, int]:
    """Returns each file's number if all are named as COCO's are, and otherwise its index."""
    stems = [Path(path).stem for path in paths]
    are_numbered = all(map(str.isdecimal, stems)) and len(set(map(int, stems))) == len(stems)
    return dict(zip(paths, map(int, stems) if are_numbered else range(len(paths)), strict=True))
