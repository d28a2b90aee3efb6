"""Corrects COCO boxes that are inconsistent with their annotation's rotation or segmentation."""

import math

import numpy as np
from pycocotools import mask as rle

from swin_jax.inputs.sources.coco.coco_json import Record, convert_to_rle

_MIN_IOU = 0.5  # between a bbox and the bounding box of its segmentation
_TOLERANCE_PIXELS = 2  # masks are rounded to integer pixels, which lowers small objects' IoU


def correct_boxes(record: Record) -> int:
    """Applies rotations to the boxes of `record` and replaces inconsistent ones, in place.

    Returns:
        The number of boxes that were replaced by the bounding box of their segmentation.
    """
    replaced_count = 0
    for instance in record["objects"]:
        replaced_count += instance.pop("is_recovered", False)
        if rotation := instance.pop("rotation", 0):
            instance["bbox"] = _compute_rotated_bounds(instance["bbox"], rotation)
        if instance["segmentation"]:
            box = instance["bbox"]
            bounds = _compute_segmentation_bounds(instance["segmentation"], record["size"])
            max_difference = max(abs(a - b) for a, b in zip(bounds, box, strict=True))
            is_close = max_difference <= _TOLERANCE_PIXELS
            if not is_close and min(bounds[2:]) > 0 and _compute_iou(bounds, box) < _MIN_IOU:
                instance["bbox"] = bounds
                replaced_count += 1
    return replaced_count


def _compute_rotated_bounds(box: list[float], degrees: float) -> list[float]:
    """Returns the axis-aligned XYWH bounding box of `box` rotated by `degrees` about its center.

    CVAT stores a rotated box as the unrotated box and this angle.
    """
    x, y, width, height = box
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    new_width = width * cosine + height * sine
    new_height = width * sine + height * cosine
    bounds = x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height
    return [round(value, 6) for value in bounds]


def _compute_segmentation_bounds(
    segmentation: list[list[float]] | Record, image_size: list[int]
) -> list[float]:
    """Returns the XYWH bounding box of `segmentation`, clipped to the image."""
    if isinstance(segmentation, dict):
        return rle.toBbox(convert_to_rle(segmentation, *image_size)).tolist()
    xs = [x for polygon in segmentation for x in polygon[0::2]]
    ys = [y for polygon in segmentation for y in polygon[1::2]]
    left, top = max(min(xs), 0), max(min(ys), 0)
    return [left, top, min(max(xs), image_size[0]) - left, min(max(ys), image_size[1]) - top]


def _compute_iou(first_box: list[float], second_box: list[float]) -> float:
    return float(rle.iou(np.array([first_box]), np.array([second_box]), [False])[0, 0])
