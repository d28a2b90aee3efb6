"""Deterministic preprocessing: how an image becomes a model's input outside training."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from swin_jax.inputs.decoding import images
from swin_jax.inputs.transforms import resizing

# The config key of each field of `Preprocessing`.
FIELD_CONFIG_KEYS = {
    "size": "image_size",
    "crop": "data.eval_crop",
    "squash": "data.eval_squash",
    "interpolation": "data.interpolation",
    "mean": "data.mean",
    "std": "data.std",
    "alpha": "data.alpha",
    "value_range": "data.value_range",
}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resizes to `size / crop`, crops the centre and normalises. The defaults are official."""

    size: int = 224
    crop: float = 0.875
    squash: bool = False  # resizes both sides, instead of keeping the aspect ratio
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = images.MEAN
    std: tuple[float, ...] = images.STD
    alpha: str = "composite"
    value_range: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.size} px ({'squashed, ' if self.squash else ''}crop {self.crop:.3g})"

    @property
    def resize_size(self) -> int:
        """The short side before the crop."""
        return int(self.size / self.crop)

    def get_pixel_fields(self) -> dict[str, Any]:
        """Returns the fields that do not depend on the size."""
        return {name: getattr(self, name) for name in ("mean", "std", "alpha", "value_range")}

    def convert_image(self, image: images.LazyImage) -> images.LazyImage:
        """Returns `image` with this object's rules for alpha and 16-bit values."""
        return image.with_conversion(self.alpha, self.value_range)

    def resize_image(self, image: images.LazyImage) -> np.ndarray:
        """Returns the uint8 pixels, (size, size, 3), of torchvision's Resize and CenterCrop."""
        image = self.convert_image(image)
        sides = (1, 1) if self.squash else image.size
        width, height = (int(self.resize_size * side / min(sides)) for side in sides)
        return resizing.resize_then_crop(image, (width, height), self.size, self.interpolation)

    def __call__(self, inputs: Iterable[Image.Image | str | os.PathLike[str]]) -> np.ndarray:
        """Converts Pillow images or image files to a float32 batch, (batch, height, width, 3).

        Images of different sizes are zero-padded at the bottom and right.
        """
        arrays = [
            (self.resize_image(_open_image(item)) / 255 - self.mean) / self.std for item in inputs
        ]
        shape = np.max([array.shape for array in arrays], axis=0)
        batch = np.zeros((len(arrays), *shape), np.float32)
        for row, array in zip(batch, arrays, strict=True):
            row[: len(array), : array.shape[1]] = array
        return batch


@dataclasses.dataclass(frozen=True)
class KeepRatioResize(Preprocessing):
    """Resizes the entire image to the largest size within `short_side` and `long_side`."""

    short_side: int = 512
    long_side: int = 2048

    def __str__(self) -> str:
        return f"short side {self.short_side} px"

    def compute_output_size(self, size: Sequence[float], scale: float = 1) -> tuple[int, int]:
        """Returns the (width, height) for an image of `size`, rounded as in mmcv.

        `scale` multiplies both limits.
        """
        factor = min(
            int(self.long_side * scale) / max(size), int(self.short_side * scale) / min(size)
        )
        return max(int(size[0] * factor + 0.5), 1), max(int(size[1] * factor + 0.5), 1)

    def resize_image(self, image: images.LazyImage) -> np.ndarray:
        output_size = self.compute_output_size(image.size)
        return resizing.resize_bilinear(self.convert_image(image), output_size)


def create_preprocessing(
    max_aspect_ratio: Fraction | None, short_side: int | None = None, **fields: Any
) -> Preprocessing:
    """Returns a `KeepRatioResize` if `max_aspect_ratio` is set, and otherwise a centre crop.

    `fields` are those of `Preprocessing`. `short_side` defaults to their `size`.
    """
    if max_aspect_ratio is None:
        return Preprocessing(**({"crop": 1.0} | fields if fields.get("squash") else fields))
    short_side = short_side or fields.get("size", Preprocessing.size)
    long_side = int(short_side * max_aspect_ratio)
    return KeepRatioResize(short_side=short_side, long_side=long_side, **fields)


def compute_crop_fraction(size: int, resize_size: int) -> float:
    """Returns the `crop` that gives exactly `resize_size`, which plain division can miss by one."""
    fraction = size / resize_size
    return fraction if int(size / fraction) == resize_size else math.nextafter(fraction, 0)


def _open_image(item: Image.Image | str | os.PathLike[str]) -> images.LazyImage:
    if isinstance(item, Image.Image):
        return images.LazyImage(item)
    return images.open_file(os.fspath(item))
