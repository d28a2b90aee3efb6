"""Validates and normalizes the variants of COCO JSON that labeling tools write."""

import collections
import contextlib
import json
import marshal
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pycocotools import mask as rle

from swin_jax.errors import UserError
from swin_jax.logging_setup import get_logger

logger = get_logger(__name__)

Record = dict[str, Any]

_MAX_MEAN_COORDINATE = 1e5  # rasterizing a polygon allocates memory for each perimeter pixel


def parse_annotations(
    text: str, file: str, read_image_size: Callable[[str], tuple[int, int]]
) -> tuple[Record, Iterator[Record]]:
    """Parses a COCO annotation file. Image and category ids keep their original type and value.

    Args:
        text: The JSON document.
        file: The path of the document, for messages.
        read_image_size: Returns (width, height) for a file name. Called for images whose entry
            has no size.

    Returns:
        The category ids by class name, and a lazy iterator over one record per image, with the
        keys "id", "file", "size" and "objects". An object has the keys "class", "bbox", "area",
        "crowd" and "segmentation" (which may be None), and optionally "rotation" or
        "is_recovered", which `correct_boxes` consumes.
    """
    with _translate_errors(file, "top level"):
        document = json.loads(text, object_hook=_pack_segmentation)
        categories = sorted(_select_categories(document), key=lambda category: int(category["id"]))
        class_indices = {int(category["id"]): index for index, category in enumerate(categories)}
        if not categories or len(class_indices) < len(categories):
            raise ValueError("'categories' must be non-empty and have unique ids")
        names = list(map(_get_category_name, categories))
        name_counts = collections.Counter(names)
        class_names = [
            f"{name} ({category_id})" if name_counts[name] > 1 else name
            for name, category_id in zip(names, class_indices, strict=True)
        ]
        images = document["images"]
        annotations = document["annotations"]

        # "007" and "7" are distinct image ids. Without an exact match, 5, 5.0 and "5" are equal.
        exact_indices = {image["id"]: index for index, image in enumerate(images)}
        if len(exact_indices) < len(images):
            id_counts = collections.Counter(image["id"] for image in images)
            duplicate_id, _ = id_counts.most_common(1)[0]
            raise ValueError(f"duplicate image id {duplicate_id}")
        image_indices = {normalize_id(key): index for key, index in exact_indices.items()}
        image_indices |= exact_indices
        annotations_by_image: list[list[Record]] = [[] for _ in images]
        for annotation_index, annotation in enumerate(annotations):
            annotation.setdefault("id", annotation_index)
            with _translate_errors(file, f"annotation {annotation['id']}"):
                image_id = annotation["image_id"]
                index = image_indices.get(image_id, image_indices.get(normalize_id(image_id)))
                if index is None or int(annotation["category_id"]) not in class_indices:
                    key = "image_id" if index is None else "category_id"
                    raise ValueError(f"{key} {annotation[key]} is not defined")
                annotations_by_image[index].append(annotation)

    def generate_records() -> Iterator[Record]:
        skipped_count = 0
        for image, image_annotations in zip(images, annotations_by_image, strict=True):
            with _translate_errors(file, f"image {image['id']}"):
                file_name = image["file_name"].replace("\\", "/")
                size = tuple(int(float(image.get(key) or 0)) for key in ("width", "height"))
                if min(size) <= 0:
                    size = read_image_size(file_name)
            objects = []
            for annotation in image_annotations:
                with _translate_errors(file, f"annotation {annotation['id']}"):
                    if instance := _parse_object(annotation, *size):
                        class_index = class_indices[int(annotation["category_id"])]
                        objects.append(instance | {"class": class_index})
            skipped_count += len(image_annotations) - len(objects)
            yield {"id": image["id"], "file": file_name, "size": size, "objects": objects}
        if skipped_count:
            logger.info(
                f"Skipped {skipped_count:,} objects of {file} whose bbox is empty or outside"
                " the image"
            )

    category_ids = (category["id"] for category in categories)
    return dict(zip(class_names, category_ids, strict=True)), generate_records()


@contextlib.contextmanager
def _translate_errors(file: str, location: str) -> Iterator[None]:
    """Converts parsing errors to a `UserError` that names `file` and `location`."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise UserError(f"{file} is not valid JSON: {error}") from error
    except RecursionError as error:
        raise UserError(f"{file} is not in COCO format: the JSON is nested too deeply") from error
    except KeyError as error:
        raise UserError(f"{file} is not in COCO format: {location}: missing key {error}") from error
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(f"{file} is not in COCO format: {location}: {error}") from error


def _pack_segmentation(entry: Record) -> Record:
    """Serializes the "segmentation" value to bytes, a quarter of the memory of Python floats."""
    if "segmentation" in entry:
        entry["segmentation"] = marshal.dumps(entry["segmentation"])
    return entry


def _get_category_name(category: Record) -> str:
    name = category["name"]
    if not isinstance(name, str | int | float) or not str(name).strip():
        raise ValueError(f"category {category['id']} has the invalid name {json.dumps(name)}")
    return unicodedata.normalize("NFC", str(name).strip())


def _select_categories(document: Record) -> list[Record]:
    """Returns the categories that are classes.

    Roboflow lists the dataset name as category 0, an unused supercategory of all the others.
    """
    first, *others = document["categories"] or [{}]
    is_parent = others and all(other.get("supercategory") == first["name"] for other in others)
    uses_id_zero = (int(annotation["category_id"]) == 0 for annotation in document["annotations"])
    if is_parent and int(first["id"]) == 0 and not any(uses_id_zero):
        return others
    return document["categories"]


def normalize_id(value: Any) -> int | str:
    """Returns the canonical form of an id: 5, 5.0 and "5" all become 5."""
    text = str(value).removesuffix(".0")
    return int(text) if text.isdecimal() else str(value)


def _parse_object(annotation: Record, image_width: int, image_height: int) -> Record | None:
    """Returns the normalized object, or None if its box is empty or outside the image."""
    packed = annotation.get("segmentation")
    segmentation = _parse_segmentation(packed and marshal.loads(packed), image_width, image_height)
    box = annotation.get("bbox") or []
    if segmentation and not any(box):
        box = rle.toBbox(convert_to_rle(segmentation, image_width, image_height))
    if len(box) != 4:
        raise ValueError("has neither a segmentation nor a bbox of four numbers")
    if annotation.get("bbox_mode", 1) != 1:  # detectron2's BoxMode.XYWH_ABS
        raise ValueError(f"has bbox_mode {annotation['bbox_mode']}; expected 1 (XYWH_ABS)")
    x, y, width, height = map(float, box)
    if not math.isfinite(x + y + width + height):
        raise ValueError(f"bbox {[x, y, width, height]} is not finite")
    # A box that was dragged upwards or to the left has a negative height or width.
    x, y = min(x, x + width), min(y, y + height)
    width, height = abs(width), abs(height)
    if min(x + width, image_width) <= max(x, 0) or min(y + height, image_height) <= max(y, 0):
        if not (segmentation and any(annotation.get("bbox") or ())):
            return None
        # The segmentation may be valid even though the bbox is not.
        recovered = _parse_object(annotation | {"bbox": None}, image_width, image_height)
        return recovered and recovered | {"is_recovered": True}
    area = float(annotation.get("area") or 0)
    if area <= 0:
        if segmentation:
            area = float(rle.area(convert_to_rle(segmentation, image_width, image_height)))
        else:
            area = width * height
    # CVAT, which adds "attributes", sets iscrowd on every brush mask (stored as RLE).
    is_cvat_brush = "attributes" in annotation and isinstance(segmentation, dict)
    is_crowd = bool(
        (int(annotation.get("iscrowd") or 0) and not is_cvat_brush)
        or int(annotation.get("ignore") or 0)
    )
    instance = {
        "bbox": [x, y, width, height],
        "area": area,
        "crowd": is_crowd,
        "segmentation": segmentation,
    }
    attributes = annotation.get("attributes")
    rotation = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    if not math.isfinite(rotation):
        raise ValueError(f"rotation {rotation} is not finite")
    if rotation and not segmentation:
        instance["rotation"] = rotation
    return instance


def _parse_segmentation(segmentation: Any, width: int, height: int) -> Any:
    """Returns a validated RLE dictionary, a list of polygons, or None if there is neither."""
    if isinstance(segmentation, dict) and segmentation:
        if list(segmentation["size"]) != [height, width]:
            raise ValueError(f"mask has size {segmentation['size']}; expected [{height}, {width}]")
        counts = segmentation["counts"]
        run_lengths = _decode_run_lengths(counts) if isinstance(counts, str) else counts
        if min(run_lengths) < 0 or sum(run_lengths) != width * height:
            raise ValueError(f"mask run lengths must be non-negative and sum to {width * height}")
        return {"size": [height, width], "counts": counts}
    polygons = segmentation or []
    if polygons and not isinstance(polygons[0], list):
        polygons = [polygons]
    polygons = [list(map(float, polygon)) for polygon in polygons if len(polygon) >= 6]
    if not all(
        len(polygon) % 2 == 0 and sum(map(abs, polygon)) < _MAX_MEAN_COORDINATE * len(polygon)
        for polygon in polygons
    ):
        raise ValueError("polygon is not a list of (x, y) pixel coordinates")
    return polygons or None


def _decode_run_lengths(text: str) -> list[int]:
    """Decodes a compressed RLE string, so that the total length can be validated.

    pycocotools would pad a truncated mask with uninitialized memory.
    """
    run_lengths: list[int] = []
    # Each number is signed, with five bits per character, least significant first.
    for digits in re.findall("[P-o]*[0-O]", text):
        value = sum((ord(digit) - 48 & 31) << 5 * index for index, digit in enumerate(digits))
        value -= (digits[-1] >= "@") << 5 * len(digits)
        run_lengths.append(value + (run_lengths[-2] if len(run_lengths) > 2 else 0))
    return run_lengths


def convert_to_rle(segmentation: Any, width: int, height: int) -> Record:
    """Converts polygons, uncompressed RLE or compressed RLE to compressed RLE.

    `width` and `height` are the image size in pixels.
    """
    if isinstance(segmentation, list):
        return rle.merge(rle.frPyObjects(segmentation, height, width))
    if isinstance(segmentation["counts"], list):
        return rle.frPyObjects(segmentation, height, width)
    return segmentation


def get_xyxy_boxes(record: Record) -> np.ndarray:
    """Returns an (object_count, 4) array of (left, top, right, bottom), clipped to the image."""
    boxes = np.array([instance["bbox"] for instance in record["objects"]]).reshape(-1, 4)
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]).clip(0, [*record["size"]] * 2)
