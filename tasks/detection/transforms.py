"""The augmentation: an image on its batch's canvas, with its objects in padded arrays."""

import dataclasses
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import Example, ExampleContext
from swin_jax.inputs.preprocessing import KeepRatioResize
from swin_jax.inputs.sources.coco import coco_json
from swin_jax.inputs.sources.coco.coco_json import Record
from swin_jax.inputs.transforms import resizing

MASK_SIZE = 112  # an object's mask spans its box, at four times the predicted resolution
SIZE_DIVISOR = 32
# The recipe's lengths, as fractions of its largest short side.
_SHORT_SIDES = np.arange(480, 801, 32) / 800
_SHORT_SIDES_BEFORE_CROP = np.array([400, 500, 600]) / 800
_CROP_SIDE_RANGE = np.array([384, 600]) / 800


@dataclasses.dataclass(frozen=True)
class TrainTransform:
    """Random crop, resize and flip. Every example has `max_object_count` rows of objects."""

    preprocessing: KeepRatioResize
    max_object_count: int
    multi_scale: bool
    flip: bool
    has_masks: bool

    def __call__(self, image: LazyImage, record: Record, context: ExampleContext) -> Example:
        """Returns "image", "size", "boxes", "classes" (-1 for padding) and perhaps "masks"."""
        rng = context.create_rng()
        short_side, long_side = self.preprocessing.short_side, self.preprocessing.long_side
        is_portrait = context.group_id == 1
        canvas = (short_side, long_side) if is_portrait else (long_side, short_side)

        crop = np.array([0, 0, *image.size], float)
        short_side_fraction = 1.0
        if self.multi_scale:
            if rng.random() < 0.5:
                crop = self._sample_crop(rng, image.size)
            short_side_fraction = rng.choice(_SHORT_SIDES)
        crop_size = crop[2:] - crop[:2]
        scale = min(short_side_fraction * short_side / crop_size.min(), *(canvas / crop_size))
        size = np.maximum(crop_size * scale + 0.5, 1).astype(int)
        converted = self.preprocessing.convert_image(image)
        pixels = resizing.resize_bilinear(converted, size.tolist(), crop.tolist())

        objects = record["objects"]
        origin = np.tile(crop[:2], 2)
        source_boxes = coco_json.get_xyxy_boxes(record).clip(origin, np.tile(crop[2:], 2))
        kept_indices = [
            index
            for index, (entry, box) in enumerate(zip(objects, source_boxes, strict=True))
            if not entry["crowd"] and min(entry["bbox"][2:]) >= 1 and (box[2:] > box[:2]).all()
        ]
        boxes = (source_boxes[kept_indices] - origin) * np.tile(size / crop_size, 2)
        x_direction = -1 if self.flip and rng.random() < 0.5 else 1
        if x_direction < 0:
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]

        example = pad_to_canvas(pixels[:, ::x_direction], canvas)
        example["boxes"] = np.zeros((self.max_object_count, 4), np.float32)
        example["boxes"][: len(boxes)] = boxes
        example["classes"] = np.full(self.max_object_count, -1, np.int32)
        example["classes"][: len(boxes)] = [objects[index]["class"] for index in kept_indices]
        if self.has_masks:
            example["masks"] = np.zeros((self.max_object_count, MASK_SIZE, MASK_SIZE), np.uint8)
            for mask, index in zip(example["masks"], kept_indices, strict=False):
                if segmentation := objects[index]["segmentation"]:
                    box = source_boxes[index]
                    mask[:, ::x_direction] = _rasterize_mask(segmentation, box, image.size)
        return example

    def _sample_crop(self, rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
        """Returns a box of the image. As in the recipe, it has integer edges in a scaled copy."""
        short_side, long_side = self.preprocessing.short_side, self.preprocessing.long_side
        scale = min(
            rng.choice(_SHORT_SIDES_BEFORE_CROP) * short_side / min(size), long_side / max(size)
        )
        scaled_size = np.maximum(np.multiply(size, scale) + 0.5, 1).astype(int)
        min_size, max_size = (
            np.minimum(scaled_size, max(round(fraction * short_side), 1))
            for fraction in _CROP_SIDE_RANGE
        )
        crop_size = rng.integers(min_size, max_size + 1)
        corner = rng.integers(scaled_size - crop_size + 1)
        box = np.append(corner, corner + crop_size) * np.tile(size / scaled_size, 2)
        return np.minimum(box, size * 2)


def pad_to_canvas(pixels: np.ndarray, canvas: tuple[int, ...]) -> Example:
    """Pads `pixels` to `canvas`, (width, height), rounded up to a multiple of `SIZE_DIVISOR`."""
    height, width = pixels.shape[:2]
    padded_width, padded_height = (side + -side % SIZE_DIVISOR for side in canvas)
    image = np.pad(pixels, [(0, padded_height - height), (0, padded_width - width), (0, 0)])
    return {"image": image, "size": np.array([width, height], np.int32)}


def _rasterize_mask(segmentation: Any, box: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Returns how much of each cell of `box` the object covers, from 0 to 255."""
    left, top = box[:2].astype(int)
    right, bottom = np.ceil(box[2:]).astype(int)
    if isinstance(segmentation, list):  # drawn within the box only, however large the image is
        polygons = [
            (np.reshape(points, (-1, 2)) - (left, top)).ravel().tolist() for points in segmentation
        ]
        pixels = rle.decode(coco_json.convert_to_rle(polygons, right - left, bottom - top))
    else:
        pixels = rle.decode(coco_json.convert_to_rle(segmentation, *image_size))
        pixels = pixels[top:bottom, left:right]
    mask = Image.fromarray(pixels * np.uint8(255))
    relative_box = tuple(box - (left, top, left, top))
    return np.asarray(mask.resize((MASK_SIZE, MASK_SIZE), Image.Resampling.BILINEAR, relative_box))
