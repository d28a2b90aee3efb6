"""RandAugment on NumPy arrays, as defined by timm's `rand-m9-mstd0.5-inc1`."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from swin_jax.inputs.jit import jit_compile
from swin_jax.inputs.transforms.warps import rotate_image, warp_affine

# Takes a (height, width, 3) uint8 image and a `level` in [-1, 1]. Operations that have no
# direction use `abs(level)`.
Operation = Callable[[np.ndarray, float], np.ndarray]

_IDENTITY_LUT = np.arange(256)


@jit_compile("(Array(u1, 3, 'C', readonly=True),)")
def _compute_histograms(image: np.ndarray) -> np.ndarray:
    """Returns the (3, 256) per-channel histograms of `image`."""
    values = image.ravel()
    histograms = np.zeros((3, 256), np.int64)
    for pixel in range(len(values) // 3):
        for channel in range(3):
            histograms[channel, values[3 * pixel + channel]] += 1
    return histograms


@jit_compile("(Array(u1, 3, 'C', readonly=True), u1[:, ::1])")
def _apply_channel_luts(image: np.ndarray, luts: np.ndarray) -> np.ndarray:
    values = image.ravel()
    output = np.empty(image.size, np.uint8)
    for pixel in range(len(values) // 3):
        for channel in range(3):
            output[3 * pixel + channel] = luts[channel, values[3 * pixel + channel]]
    return output.reshape(image.shape)


def _apply_lut(image: np.ndarray, lut: npt.ArrayLike) -> np.ndarray:
    """Applies a lookup table of shape (256,) for all channels, or (3, 256) for each channel."""
    return _apply_channel_luts(image, np.full((3, 256), np.clip(lut, 0, 255), np.uint8))


def _create_auto_contrast_lut(histogram: np.ndarray) -> np.ndarray:
    low, high = np.flatnonzero(histogram)[[0, -1]]
    return (_IDENTITY_LUT - low) * 255 // (high - low) if high > low else _IDENTITY_LUT


def _create_equalize_lut(histogram: np.ndarray) -> np.ndarray:
    step = histogram[histogram > 0][:-1].sum() // 255
    return (histogram.cumsum() - histogram + step // 2) // step if step else _IDENTITY_LUT


@jit_compile("(Array(u1, 1, 'C', readonly=True), Array(u1, 1, 'C', readonly=True), f4)")
def _blend_values(values: np.ndarray, degenerate: np.ndarray, factor: float) -> np.ndarray:
    """Returns `degenerate + factor * (values - degenerate)`, rounded and clipped to uint8."""
    blended = np.empty(len(values), np.uint8)
    for index in range(len(values)):
        base = np.float32(degenerate[index])
        value = base + factor * (np.float32(values[index]) - base)
        blended[index] = min(max(np.int32(value + np.float32(0.5)), np.int32(0)), np.int32(255))
    return blended


def _enhance_image(image: np.ndarray, degenerate: np.ndarray, level: float) -> np.ndarray:
    """Interpolates toward `degenerate` if `level` < 0, otherwise extrapolates away from it.

    As in `PIL.ImageEnhance`, `degenerate` is `image` without the enhanced property, such as color.
    """
    return _blend_values(image.ravel(), degenerate.ravel(), 1 + 0.9 * level).reshape(image.shape)


@jit_compile("(Array(u1, 3, 'C', readonly=True),)")
def _convert_to_grayscale(image: np.ndarray) -> np.ndarray:
    """Returns the ITU-R 601 luma of `image`, repeated in all three channels."""
    values = image.ravel()
    gray = np.empty(image.size, np.uint8)
    for pixel in range(len(values) // 3):
        red, green, blue = values[3 * pixel], values[3 * pixel + 1], values[3 * pixel + 2]
        luma = np.uint32(19_595 * red + 38_470 * green + 7_471 * blue + 2**15) >> 16
        gray[3 * pixel] = gray[3 * pixel + 1] = gray[3 * pixel + 2] = luma
    return gray.reshape(image.shape)


def _smooth_image(image: np.ndarray) -> np.ndarray:
    """Applies a 3x3 filter with weight 5 at the center and 1 elsewhere. Keeps the border pixels."""
    pixels = image.astype(np.uint16)
    smoothed = image.copy()
    column_sums = pixels[:-2] + pixels[1:-1] + pixels[2:]
    sums = column_sums[:, :-2] + column_sums[:, 1:-1] + column_sums[:, 2:] + 4 * pixels[1:-1, 1:-1]
    smoothed[1:-1, 1:-1] = (sums + 6) // 13
    return smoothed


def _apply_auto_contrast(image: np.ndarray, level: float) -> np.ndarray:
    return _apply_lut(image, list(map(_create_auto_contrast_lut, _compute_histograms(image))))


def _equalize_image(image: np.ndarray, level: float) -> np.ndarray:
    return _apply_lut(image, list(map(_create_equalize_lut, _compute_histograms(image))))


def _adjust_contrast(image: np.ndarray, level: float) -> np.ndarray:
    mean_luma = int(_convert_to_grayscale(image)[..., 0].mean() + 0.5)
    return _enhance_image(image, np.full_like(image, mean_luma), level)


def _apply_solarize(image: np.ndarray, level: float) -> np.ndarray:
    threshold = 256 - int(256 * abs(level))
    lut = np.where(threshold > _IDENTITY_LUT, _IDENTITY_LUT, 255 - _IDENTITY_LUT)
    return _apply_lut(image, lut)


def _apply_solarize_add(image: np.ndarray, level: float) -> np.ndarray:
    lut = np.where(_IDENTITY_LUT < 128, _IDENTITY_LUT + int(110 * abs(level)), _IDENTITY_LUT)
    return _apply_lut(image, lut)


OPERATIONS: dict[str, Operation] = {
    "auto_contrast": _apply_auto_contrast,
    "equalize": _equalize_image,
    "invert": lambda image, _: ~image,
    "rotate": lambda image, level: rotate_image(image, 30 * level),
    "posterize": lambda image, level: image & (0xFF0 << int(4 * abs(level)) & 0xFF),
    "solarize": _apply_solarize,
    "solarize_add": _apply_solarize_add,
    "color": lambda image, level: _enhance_image(image, _convert_to_grayscale(image), level),
    "contrast": _adjust_contrast,
    "brightness": lambda image, level: _enhance_image(image, np.zeros_like(image), level),
    "sharpness": lambda image, level: _enhance_image(image, _smooth_image(image), level),
    "shear_x": lambda image, level: warp_affine(image, 1, 0.3 * level, 0, 0, 1, 0),
    "shear_y": lambda image, level: warp_affine(image, 1, 0, 0, 0.3 * level, 1, 0),
    "translate_x": lambda image, level: warp_affine(
        image, 1, 0, 0.45 * level * image.shape[1], 0, 1, 0
    ),
    "translate_y": lambda image, level: warp_affine(
        image, 1, 0, 0, 0, 1, 0.45 * level * image.shape[0]
    ),
}


def sample_operations(
    rng: np.random.Generator, count: int, magnitude: float
) -> list[tuple[str, float]]:
    """Samples `count` operations with replacement, and keeps each with probability 0.5.

    Args:
        rng: The random generator.
        count: The maximum number of operations.
        magnitude: The mean magnitude, from 0 to 10. The standard deviation is 0.5.

    Returns:
        (name, level) pairs, where `name` is a key of `OPERATIONS` and `level` is in [-1, 1].
    """
    names = list(OPERATIONS)
    operations = []
    for _ in range(count):
        if rng.random() < 0.5:
            level = min(max(rng.normal(magnitude, 0.5), 0), 10) / 10
            name = names[rng.integers(len(names))]
            operations.append((name, level if rng.random() < 0.5 else -level))
    return operations
