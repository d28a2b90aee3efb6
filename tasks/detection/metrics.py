"""Computes box and mask average precision (AP) with pycocotools."""

import collections
import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_jax.inputs.sources.coco.coco_json import Record

_ImageResult = tuple[Record, list[Record]]  # (ground-truth record, detections)


def compute_average_precisions(
    images: Sequence[_ImageResult], num_classes: int, has_masks: bool, max_detections: int
) -> tuple[dict[str, float], list[dict[str, float]]]:
    """Computes the COCO AP metrics.

    Args:
        images: The ground-truth record and the detections of each image.
        num_classes: The number of classes.
        has_masks: Whether to compute mask AP in addition to box AP.
        max_detections: The maximum number of detections per image and class.

    Returns:
        The overall metrics, and the metrics of each class. A metric that has no ground-truth
        objects is omitted.
    """
    overall: dict[str, float] = {}
    per_class: list[dict[str, float]] = [{} for _ in range(num_classes)]
    images_by_class = _group_by_class(images)
    iou_types = {"box": "bbox", "mask": "segm"} if has_masks else {"box": "bbox"}
    for prefix, iou_type in iou_types.items():
        # Shape (IoU threshold, recall, class, area range), with -1 where there are no objects.
        # Classes are evaluated one at a time, because COCOeval keeps several entries in memory
        # for every (image, class) pair.
        precision = np.full((10, 101, num_classes, 4), -1.0)
        for class_index, class_images in images_by_class.items():
            with contextlib.redirect_stdout(io.StringIO()):
                evaluator = COCOeval(
                    _create_coco_dataset(class_images, iou_type, is_ground_truth=True),
                    _create_coco_dataset(class_images, iou_type, is_ground_truth=False),
                    iou_type,
                )
                evaluator.params.maxDets = [max_detections]
                evaluator.evaluate()
                evaluator.accumulate()
            precision[:, :, class_index] = evaluator.eval["precision"][:, :, 0, :, 0]
        precision_by_metric = {
            "ap": precision[..., 0],
            "ap50": precision[0, ..., 0],
            "ap75": precision[5, ..., 0],
            "ap_small": precision[..., 1],
            "ap_medium": precision[..., 2],
            "ap_large": precision[..., 3],
        }
        for metric_name, values in precision_by_metric.items():
            if values.max() > -1:
                overall[f"{prefix}_{metric_name}"] = float(values[values > -1].mean())
        for class_index, class_metrics in enumerate(per_class):
            class_precision = precision[:, :, class_index, 0]
            if class_precision.max() > -1:
                class_metrics[f"{prefix}_ap"] = float(class_precision.mean())
                class_metrics[f"{prefix}_ap50"] = float(class_precision[0].mean())
    return overall, per_class


def _group_by_class(images: Sequence[_ImageResult]) -> dict[int, list[_ImageResult]]:
    """Returns the images that contain each class, with only that class's objects and detections."""
    images_by_class: dict[int, list[_ImageResult]] = collections.defaultdict(list)
    for record, detections in images:
        instances_by_class: dict[int, tuple[list[Record], list[Record]]] = {}
        for instance in record["objects"]:
            instances_by_class.setdefault(instance["class"], ([], []))[0].append(instance)
        for detection in detections:
            instances_by_class.setdefault(detection["class"], ([], []))[1].append(detection)
        for class_index, (objects, class_detections) in instances_by_class.items():
            images_by_class[class_index].append((record | {"objects": objects}, class_detections))
    return images_by_class


def _create_coco_dataset(
    images: Sequence[_ImageResult], iou_type: str, is_ground_truth: bool
) -> COCO:
    """Returns a single-category dataset of the ground-truth objects or of the detections.

    Annotations are renumbered from 1, because COCOeval treats an id of 0 as unmatched.
    """
    annotations: list[dict[str, Any]] = []
    for image_index, (record, detections) in enumerate(images):
        for instance in record["objects"] if is_ground_truth else detections:
            annotation = instance | {
                "id": len(annotations) + 1,
                "image_id": image_index,
                "category_id": 0,
                "iscrowd": instance.get("crowd", False),
            }
            x, y, width, height = instance["bbox"]
            if not is_ground_truth:
                if iou_type == "segm":
                    annotation["area"] = float(rle.area(instance["segmentation"]))
                else:
                    annotation["area"] = width * height
            elif iou_type == "segm" and not instance["segmentation"]:
                # As a crowd region, it causes neither a false negative nor a false positive.
                polygon = [x, y, x + width, y, x + width, y + height, x, y + height]
                annotation |= {"iscrowd": True, "segmentation": [polygon]}
            annotations.append(annotation)
    coco = COCO()
    image_sizes = np.array([record["size"] for record, _ in images]).tolist()
    coco.dataset = {
        "images": [
            {"id": index, "width": width, "height": height}
            for index, (width, height) in enumerate(image_sizes)
        ],
        "categories": [{"id": 0}],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco
