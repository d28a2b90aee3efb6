"""Horizontal flips, and fixed-point affine warps that approximate Pillow's bicubic transform.

All images are (height, width, 3) uint8 arrays.
"""

import functools
import math

import numpy as np

from swin_jax.inputs.decoding.images import MEAN
from swin_jax.inputs.jit import jit_compile

_FILL_COLOR = tuple(round(255 * channel) for channel in MEAN)
_SUBPIXEL_BITS = 6
_SUBPIXELS = 2**_SUBPIXEL_BITS  # sample positions between two adjacent pixels
_WEIGHT_BITS = 11  # fractional bits of the fixed-point weights
_WEIGHT_SCALE = 2**_WEIGHT_BITS
_LANE_BITS = 21  # bits per channel in a packed int64 sum
_LANE_BIAS = 256  # added to each channel, so that a negative sum cannot borrow from the next lane


@jit_compile("(Array(u1, 3, 'C', readonly=True),)")
def flip_horizontally(image: np.ndarray) -> np.ndarray:
    """Returns a copy of `image[:, ::-1]`, ten times faster than NumPy does for 3-byte pixels."""
    flipped = np.empty_like(image)
    for y in range(len(image)):
        row = image[y].ravel()
        flipped_row = flipped[y].ravel()
        for x in range(image.shape[1]):
            for channel in range(3):
                flipped_row[np.uint64(len(row) - 3 - 3 * x + channel)] = row[3 * x + channel]
    return flipped


def rotate_image(image: np.ndarray, degrees: float) -> np.ndarray:
    """Rotates `image` counterclockwise by `degrees` around its center."""
    cos = math.cos(math.radians(degrees))
    sin = -math.sin(math.radians(degrees))
    x = image.shape[1] / 2
    y = image.shape[0] / 2
    return warp_affine(image, cos, sin, -cos * x - sin * y + x, -sin, cos, sin * x - cos * y + y)


def warp_affine(image: np.ndarray, *matrix: float) -> np.ndarray:
    """Warps `image` with `matrix` = (a, b, c, d, e, f).

    Output pixel (x, y) is sampled from input position (ax + by + c, dx + ey + f).
    """
    return _warp_bicubic(image, _create_weight_table(), *matrix)


@functools.cache
def _create_weight_table() -> np.ndarray:
    """Returns the bicubic weights, flattened from shape (subpixel y, subpixel x, 4, 4).

    The 16 weights of each subpixel position sum to exactly `_WEIGHT_SCALE`.
    """
    t = np.arange(_SUBPIXELS) / _SUBPIXELS
    # Pillow's transform uses the cubic kernel with a = -1, although its resize uses a = -0.5.
    cubic = np.stack([-t * (1 - t) ** 2, 1 - t * t * (2 - t), t * (1 + t - t * t), t * t * (t - 1)])
    weights = np.einsum("ry,cx->yxrc", cubic, cubic).reshape(_SUBPIXELS, _SUBPIXELS, 16)
    cumulative_weights = np.round(weights.cumsum(axis=-1) * _WEIGHT_SCALE)
    return np.diff(cumulative_weights, prepend=0).astype(np.int16).ravel()


@jit_compile("(Array(u1, 3, 'C', readonly=True), i2[::1], f8, f8, f8, f8, f8, f8)")
def _warp_bicubic(
    image: np.ndarray,
    weights: np.ndarray,
    a: float,
    b: float,
    c: float,
    d: float,
    e: float,
    f: float,
) -> np.ndarray:
    """Implements `warp_affine`, with `weights` from `_create_weight_table`.

    The channels of a pixel are packed into one int64, so one multiplication weights all three.
    """
    height, width, _ = image.shape
    stride = width + 5
    u64 = np.uint64  # Numba omits the negative-index check for unsigned indices
    padded = np.empty((height + 5, stride), np.int64)  # padding replicates the edge pixels
    for y in range(height + 5):
        row = image[min(max(y - 2, 0), height - 1)].ravel()
        padded_row = padded[y]
        for x in range(width):
            red, green, blue = row[3 * x], row[3 * x + 1], row[3 * x + 2]
            padded_row[x + 2] = (
                np.int64(red) | np.int64(green) << _LANE_BITS | np.int64(blue) << 2 * _LANE_BITS
            )
        padded_row[0] = padded_row[1] = padded_row[2]
        padded_row[-1] = padded_row[-2] = padded_row[-3] = padded_row[-4]
    packed = padded.ravel()
    warped = np.empty_like(image)

    for y in range(height):
        row = warped[y].ravel()
        for x in range(width):
            source_x = a * (x + 0.5) + b * (y + 0.5) + c
            source_y = d * (x + 0.5) + e * (y + 0.5) + f
            if not (0 <= source_x < width and 0 <= source_y < height):
                row[3 * x], row[3 * x + 1], row[3 * x + 2] = _FILL_COLOR
                continue
            # The top-left corner of the 4x4 neighborhood in `padded`, in subpixels.
            corner_x = int((source_x + 0.5) * _SUBPIXELS + 0.5)
            corner_y = int((source_y + 0.5) * _SUBPIXELS + 0.5)
            pixel_offset = (corner_y >> _SUBPIXEL_BITS) * stride + (corner_x >> _SUBPIXEL_BITS)
            subpixel_x = corner_x & _SUBPIXELS - 1
            subpixel_y = corner_y & _SUBPIXELS - 1
            weight_offset = (subpixel_y * _SUBPIXELS + subpixel_x) * 16
            total = _LANE_BIAS * _WEIGHT_SCALE * (1 | 1 << _LANE_BITS | 1 << 2 * _LANE_BITS)
            if subpixel_y == 0:  # 12 of the 16 weights are zero, as in shears and translations
                for i in range(4):
                    weight = weights[u64(weight_offset + 4 + i)]
                    total += weight * packed[u64(pixel_offset + stride + i)]
            elif subpixel_x == 0:
                for j in range(4):
                    weight = weights[u64(weight_offset + 4 * j + 1)]
                    total += weight * packed[u64(pixel_offset + j * stride + 1)]
            else:
                for j in range(4):
                    for i in range(4):
                        weight = weights[u64(weight_offset + 4 * j + i)]
                        total += weight * packed[u64(pixel_offset + j * stride + i)]
            for channel in range(3):
                lane = total >> channel * _LANE_BITS & (1 << _LANE_BITS) - 1
                value = (lane >> _WEIGHT_BITS) - _LANE_BIAS  # rounds down, as Pillow does
                row[3 * x + channel] = min(max(value, 0), 255)
    return warped
