"""The colours and image files of overlays."""

import colorsys
from pathlib import Path

import numpy as np
from PIL import Image

from swin_jax import storage
from swin_jax.inputs.decoding.images import LazyImage

_MAX_OVERLAY_SIZE = 1600  # pixels of the longer side


def create_palette(num_classes: int) -> np.ndarray:
    """Returns (num_classes, 3) RGB colors. Golden-ratio hue steps separate adjacent classes."""
    hsv_colors = [
        (index * 0.618034 % 1, (0.9, 0.6)[index // 3 % 2], (1, 0.8, 0.6)[index % 3])
        for index in range(num_classes)
    ]
    return (255 * np.array([colorsys.hsv_to_rgb(*hsv) for hsv in hsv_colors])).astype(np.uint8)


def load_downscaled_image(lazy_image: LazyImage) -> Image.Image:
    image = lazy_image.image()
    image.thumbnail((_MAX_OVERLAY_SIZE, _MAX_OVERLAY_SIZE))
    return image


def save_png(image: Image.Image, file: Path, **options: int) -> None:
    with storage.replace_atomically(file) as temporary_file:
        image.save(temporary_file, "PNG", **options)
