"""Samples boxes for cropping, random erasing and CutMix, with timm's distributions."""

import math

import numpy as np

Box = tuple[int, int, int, int]  # left, top, right, bottom
EMPTY_BOX: Box = (0, 0, 0, 0)
_MAX_ATTEMPTS = 10


def sample_crop_box(rng: np.random.Generator, width: int, height: int, min_area: float) -> Box:
    """Samples a random resized crop that covers at least the fraction `min_area` of the image.

    Falls back to the largest center crop with a valid aspect ratio if no attempt fits.
    """
    box = _sample_box(rng, width, height, (min_area, 1.0), max_aspect_ratio=4 / 3, margin=0)
    if box != EMPTY_BOX:
        return box
    box_width = min(width, round(height * 4 / 3))
    box_height = min(height, round(width * 4 / 3))
    left = (width - box_width) // 2
    top = (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def sample_erase_box(rng: np.random.Generator, size: int) -> Box:
    """Samples a random erasing box in a `size` x `size` image, or `EMPTY_BOX` if none fits."""
    return _sample_box(rng, size, size, (0.02, 1 / 3), max_aspect_ratio=1 / 0.3, margin=1)


def sample_cutmix_box(rng: np.random.Generator, size: int, area: float) -> Box:
    """Samples a square with a uniform center that covers the fraction `area` of the image.

    The square is then clipped to the `size` x `size` image.
    """
    radius = int(size * math.sqrt(area)) // 2
    x, y = rng.integers(size, size=2).tolist()
    return max(x - radius, 0), max(y - radius, 0), min(x + radius, size), min(y + radius, size)


def _sample_box(
    rng: np.random.Generator,
    width: int,
    height: int,
    area_range: tuple[float, float],
    max_aspect_ratio: float,
    margin: int,
) -> Box:
    """Samples a box with a uniform area fraction and a log-uniform aspect ratio, by rejection.

    The box must be at least `margin` pixels smaller than the image in both dimensions. Returns
    `EMPTY_BOX` after `_MAX_ATTEMPTS` rejections.
    """
    for _ in range(_MAX_ATTEMPTS):
        area = rng.uniform(*area_range) * width * height
        aspect_ratio = max_aspect_ratio ** rng.uniform(-1, 1)
        box_width = round(math.sqrt(area * aspect_ratio))
        box_height = round(math.sqrt(area / aspect_ratio))
        if 0 < box_width <= width - margin and 0 < box_height <= height - margin:
            left = int(rng.integers(width - box_width + 1))
            top = int(rng.integers(height - box_height + 1))
            return left, top, left + box_width, top + box_height
    return EMPTY_BOX
