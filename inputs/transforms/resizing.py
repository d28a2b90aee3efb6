"""Cropping and antialiased resizing: a faster implementation of Pillow's algorithm."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.jit import jit_compile
from swin_jax.inputs.transforms.random_boxes import Box

_WEIGHT_BITS = 22  # fractional bits of Pillow's fixed-point weights
_STRIP_HEIGHT = 512  # rows transposed at a time, so that the strip fits in the CPU cache
# A downscaled JPEG decode must leave at least this many input pixels per output pixel on each axis.
_MIN_OVERSAMPLING = 3
# Smaller outputs select the decode scale as if they had this size. Otherwise decoded pixels that
# overlap the edge of the crop box would visibly change the result.
_MIN_OUTPUT_SIZE = 48

# The resampling filter of one axis, with one row per output pixel: the (start, stop) input indices,
# and the fixed-point weights.
Taps = tuple[np.ndarray, np.ndarray]


def crop_then_resize(image: LazyImage, box: Box, size: int, interpolation: str) -> np.ndarray:
    """Crops `box` from `image` and resizes it to a (size, size, 3) uint8 array, for training.

    Bicubic `interpolation` approximates Pillow's result: it accumulates in 16 bits, and decodes
    large JPEGs at a reduced scale.
    """
    if interpolation != "bicubic":
        return np.asarray(
            image.image().crop(box).resize((size, size), get_pillow_filter(interpolation))
        )
    short_side = min(box[2] - box[0], box[3] - box[1])
    max_scale = short_side / (_MIN_OVERSAMPLING * max(size, _MIN_OUTPUT_SIZE))
    scale = max(scale for scale in image.decode_scales if scale <= max(max_scale, 1))
    scaled_box = image.scale_box(box, scale)
    pixels = image.decode_pixels(math.ceil(scaled_box[3]), scale)
    return resize_region(pixels, scaled_box, (size, size))


def resize_region(pixels: np.ndarray, box: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Resizes the region `box` of RGBX `pixels` to `size` = (width, height), and returns RGB."""
    left, top, right, bottom = box
    width, height = size
    x, y = int(left), int(top)
    pixels = pixels[y : math.ceil(bottom), x : math.ceil(right)]
    x_taps = _compute_taps(pixels.shape[1], left - x, right - x, width, 0, width)
    y_taps = _compute_taps(pixels.shape[0], top - y, bottom - y, height, 0, height)
    vertical_first = _is_vertical_pass_first(pixels.shape[1::-1], size)
    # 16-bit rounding errors would accumulate over the many taps of a large reduction.
    has_many_taps = right - left > 8 * width or bottom - top > 8 * height
    return _resample_pixels(pixels, x_taps, y_taps, vertical_first, exact=has_many_taps)


def resize_then_crop(
    image: LazyImage, resized_size: tuple[int, int], size: int, interpolation: str
) -> np.ndarray:
    """Resizes `image` to `resized_size` = (width, height) and returns its center crop.

    The result is a (size, size, 3) uint8 array that is identical to Pillow's.
    """
    width, height = image.size
    left, top = (round((side - size) / 2) for side in resized_size)
    if interpolation != "bicubic":
        resized = image.image().resize(resized_size, get_pillow_filter(interpolation))
        return np.asarray(resized.crop((left, top, left + size, top + size)))
    x_taps = _compute_taps(width, 0, width, resized_size[0], left, size)
    y_taps = _compute_taps(height, 0, height, resized_size[1], top, size)
    pixels = image.decode_pixels(row_count=int(y_taps[0][-1, 1]))
    vertical_first = _is_vertical_pass_first(image.size, resized_size)
    return _resample_pixels(pixels, x_taps, y_taps, vertical_first, exact=True)


def resize_bilinear(
    image: LazyImage, size: Sequence[int], box: Sequence[float] | None = None
) -> np.ndarray:
    """Resizes the region `box` of `image` (default: all of it) to `size` = (width, height)."""
    left, top, right, bottom = box or (0, 0, *image.size)
    # Rounding errors can move `right` and `bottom` outside the image.
    box = left, top, min(right, image.size[0]), min(bottom, image.size[1])
    return np.asarray(image.image().resize((size[0], size[1]), Image.Resampling.BILINEAR, box))


def get_pillow_filter(interpolation: str) -> Image.Resampling:
    """Returns Pillow's resampling filter for a name such as "bicubic"."""
    return Image.Resampling[interpolation.upper()]


def _is_vertical_pass_first(input_size: tuple[int, ...], output_size: tuple[int, ...]) -> bool:
    """Returns Pillow 13's pass order, which affects the result through intermediate rounding."""
    return input_size[1] - output_size[1] > max(2 * (input_size[0] - output_size[0]), 0)


def _resample_pixels(
    pixels: np.ndarray, x_taps: Taps, y_taps: Taps, vertical_first: bool, exact: bool
) -> np.ndarray:
    """Resamples (height, width, 4) RGBX `pixels` on both axes, and returns RGB.

    Until the fourth channel is dropped, each pixel is copied as one packed uint32.
    """

    def resample_packed(packed: np.ndarray, taps: Taps) -> np.ndarray:
        rows = np.ascontiguousarray(packed).view(np.uint8)
        return _resample_rows(rows, *taps, exact).view(np.uint32)

    x_spans, y_spans = x_taps[0], y_taps[0]
    left, right = x_spans[0, 0], x_spans[-1, 1]
    top, bottom = y_spans[0, 0], y_spans[-1, 1]
    packed = pixels[top:bottom, left:right].view(np.uint32)[..., 0]
    if vertical_first:
        packed = resample_packed(packed, y_taps)
    # The horizontal pass runs on the transpose, because only sums of entire rows are vectorized.
    strips = (packed[y : y + _STRIP_HEIGHT].T for y in range(0, len(packed), _STRIP_HEIGHT))
    rows = np.concatenate([_transpose_to_rgb(resample_packed(strip, x_taps)) for strip in strips])
    if not vertical_first:
        rows = _resample_rows(rows, *y_taps, exact)
    return rows.reshape(len(rows), -1, 3)


@jit_compile("(i8, f8, f8, i8, i8, i8)")
def _compute_taps(
    input_length: int,
    start: float,
    stop: float,
    output_length: int,
    first_output: int,
    output_count: int,
) -> Taps:
    """Returns the bicubic filter that resizes the interval [start, stop) to `output_length` pixels.

    The input axis has `input_length` pixels. Only the `output_count` output pixels starting at
    `first_output` are computed.
    """
    step = (stop - start) / output_length
    filter_scale = max(step, 1.0)  # antialiasing: the kernel's support grows with the reduction
    spans = np.empty((output_count, 2), np.int64)
    kernel = np.empty(2 * math.ceil(2 * filter_scale) + 1)
    weights = np.empty((output_count, len(kernel)), np.int32)
    for index in range(output_count):
        center = start + (first_output + index + 0.5) * step
        low = max(int(center - 2 * filter_scale + 0.5), 0)
        high = min(int(center + 2 * filter_scale + 0.5), input_length)
        spans[index, 0] = low
        spans[index, 1] = high
        total = 0.0
        for tap in range(high - low):  # Keys' cubic kernel with a = -0.5
            x = min(abs((low + tap - center + 0.5) * (1 / filter_scale)), 2.0)
            kernel[tap] = (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) / -2
            total += kernel[tap]
        for tap in range(high - low):
            weight = kernel[tap] / total * (1 << _WEIGHT_BITS)
            weights[index, tap] = int(weight + math.copysign(0.5, weight))
    return spans, weights


@jit_compile("(Array(u1, 2, 'C', readonly=True), i8[:, ::1], i4[:, ::1], b1)")
def _resample_rows(
    rows: np.ndarray, spans: np.ndarray, weights: np.ndarray, exact: bool
) -> np.ndarray:
    """Returns one weighted sum of `rows` per span. `rows[0]` is the input row `spans[0, 0]`.

    If `exact` is False, sums use 16 bits with 6 fractional bits. That is twice as fast, and about
    1% of the values are off by one. The casts prevent Numba from promoting to 64 bits.
    """
    i16 = np.int16
    i32 = np.int32
    row_length = rows.shape[1]
    output = np.empty((len(spans), row_length), np.uint8)
    sums_i32 = np.empty(row_length, i32)
    sums_i16 = np.empty(row_length, i16)
    for index in range(len(spans)):
        first_row = spans[index, 0] - spans[0, 0]
        tap_count = spans[index, 1] - spans[index, 0]
        output_row = output[index]
        if exact:
            for x in range(row_length):
                sums_i32[x] = 1 << (_WEIGHT_BITS - 1)
            for tap in range(tap_count):
                weight = weights[index, tap]
                row = rows[first_row + tap]
                for x in range(row_length):
                    sums_i32[x] += weight * row[x]
            for x in range(row_length):
                output_row[x] = min(max(i32(sums_i32[x] >> _WEIGHT_BITS), i32(0)), i32(255))
        else:
            # The initial value compensates for centering on 128 and for flooring each term.
            for x in range(row_length):
                sums_i16[x] = 128 * 64 + 32 + tap_count // 2
            for tap in range(tap_count):
                weight_i16 = i16(weights[index, tap] + 128 >> 8)
                row = rows[first_row + tap]
                for x in range(row_length):
                    sums_i16[x] += i16(i32(i32(weight_i16) * i32(i16((row[x] ^ 128) << 8))) >> 16)
            for x in range(row_length):
                output_row[x] = min(max(i16(sums_i16[x] >> 6), i16(0)), i16(255))
    return output


@jit_compile("(u4[:, ::1],)")
def _transpose_to_rgb(columns: np.ndarray) -> np.ndarray:
    """Converts (width, height) packed RGBX pixels to (height, width * 3) uint8 RGB."""
    width, height = columns.shape
    rows = np.empty((height, 3 * width), np.uint8)
    packed_row = np.empty(width, np.uint32)
    rgbx = packed_row.view(np.uint8)
    for y in range(height):
        row = rows[y]
        for x in range(width):
            packed_row[x] = columns[x, y]
        for x in range(width):
            for channel in range(3):
                row[3 * x + channel] = rgbx[4 * x + channel]
    return rows
