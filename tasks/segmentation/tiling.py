"""Cuts an image into tiles for inference, and merges their logits at the original size."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict
from scipy import sparse, special

from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import Example
from swin_jax.inputs.preprocessing import KeepRatioResize
from swin_jax.inputs.transforms import resizing
from swin_jax.models.ops.resampling import compute_bilinear_weights

# An image is padded to one of these, in either orientation, so that few shapes are compiled.
ASPECT_RATIOS = (1, 8 / 7, 4 / 3, 3 / 2, 16 / 9, 2, 5 / 2, 16 / 5, 4, 16 / 3, 8, 16)
_MAX_STRIP_LOGITS = 2**22  # logits at the original size that are in memory at a time


class TileAxis(NamedTuple):
    """The tiles along one axis of a scaled image."""

    starts: tuple[int, ...]
    length: int
    padded_length: int

    @functools.lru_cache(maxsize=256)  # noqa: B019 (an axis is a few integers)
    def compute_merge_weights(self, logit_count: int, output_size: int) -> sparse.csr_array:
        """Returns the (output_size, tiles * logit_count) matrix that merges the tiles' logits.

        It upsamples each tile, averages where tiles overlap, and resizes to `output_size`.
        """
        scaled_size = self.starts[-1] + self.length
        placement = sparse.hstack(
            [sparse.eye_array(scaled_size, self.length, k=-start) for start in self.starts]
        )
        upsampling = compute_bilinear_weights(logit_count, self.padded_length)[: self.length]
        total = placement @ sparse.block_diag([sparse.csr_array(upsampling)] * len(self.starts))
        mean = sparse.diags_array(1 / placement.sum(axis=1)) @ total
        resize = sparse.csr_array(compute_bilinear_weights(scaled_size, output_size))
        return sparse.csr_array(resize @ mean, dtype=np.float32)


class TileGrid(NamedTuple):
    """The tiles of one scale and flip. `x_direction` is -1 for the mirrored image."""

    y_axis: TileAxis
    x_axis: TileAxis
    x_direction: int


def create_tiles(
    image: LazyImage, preprocessing: KeepRatioResize, settings: ConfigDict
) -> tuple[list[Example], list[TileGrid]]:
    """Returns the padded tiles for each of `settings.scales` and each flip, and their grids."""
    tiles: list[Example] = []
    grids = []
    for scale in settings.scales:
        size = preprocessing.compute_output_size(image.size, scale)
        pixels = resizing.resize_bilinear(preprocessing.convert_image(image), size)
        x_axis, y_axis = (
            _create_axis(side, canvas_side, preprocessing.size if settings.slide else canvas_side)
            for side, canvas_side in zip(
                size, _select_canvas(size, preprocessing, scale), strict=True
            )
        )
        padding = [(0, axis.padded_length - axis.length) for axis in (y_axis, x_axis)]
        tile_size = np.array([x_axis.length, y_axis.length], np.int32)
        for x_direction in (1, -1) if settings.flip else (1,):
            grids.append(TileGrid(y_axis, x_axis, x_direction))
            crops = (
                pixels[:, ::x_direction][y : y + y_axis.length, x : x + x_axis.length]
                for y in y_axis.starts
                for x in x_axis.starts
            )
            tiles += (
                {"image": np.pad(crop, [*padding, (0, 0)]), "size": tile_size} for crop in crops
            )
    return tiles, grids


def _select_canvas(
    size: tuple[int, int], preprocessing: KeepRatioResize, scale: float
) -> tuple[int, int]:
    """Returns the smallest (width, height) with one of `ASPECT_RATIOS` that holds `size`."""
    shapes = [shape for ratio in ASPECT_RATIOS for shape in ((ratio, 1), (1, ratio))]
    canvases = [preprocessing.compute_output_size(shape, scale) for shape in shapes]
    long_side = max(map(max, canvases))  # rounding may leave that of 4:1 a pixel shorter
    short_side = canvases[0][0]
    canvases += [(long_side, short_side), (short_side, long_side)]
    candidates = (canvas for canvas in canvases if canvas[0] >= size[0] and canvas[1] >= size[1])
    return min(candidates, key=math.prod)


def _create_axis(side: int, canvas_side: int, window: int) -> TileAxis:
    length = min(side, window)
    stride = max(length * 2 // 3, 1)
    starts = (*range(0, side - length, stride), side - length)
    return TileAxis(starts, length, min(canvas_side, window))


def merge_tile_logits(
    grids: Sequence[TileGrid], size: tuple[int, int], tile_logits: Sequence[np.ndarray]
) -> np.ndarray:
    """Returns each pixel's class, (height, width), by the mean probability over `grids`.

    Args:
        grids: From `create_tiles`.
        size: The original image's (width, height).
        tile_logits: Each tile's logits, (rows, columns, classes), in the order of `create_tiles`.
    """
    width, height = size
    class_count = tile_logits[0].shape[-1]
    remaining_tiles = iter(tile_logits)
    mosaics = []
    for y_axis, x_axis, x_direction in grids:
        tiles = [[next(remaining_tiles) for _ in x_axis.starts] for _ in y_axis.starts]
        row_count, column_count, _ = tiles[0][0].shape
        y_weights = y_axis.compute_merge_weights(row_count, height)
        x_weights = x_axis.compute_merge_weights(column_count, width)[::x_direction]
        mosaics.append((y_weights, x_weights, np.vstack([np.hstack(row) for row in tiles])))

    def compute_strip_logits(
        rows: slice, y_weights: sparse.csr_array, x_weights: sparse.csr_array, mosaic: np.ndarray
    ) -> np.ndarray:
        """Returns (width, rows, classes)."""
        strip = (y_weights[rows] @ mosaic.reshape(len(mosaic), -1)).reshape(-1, *mosaic.shape[1:])
        columns = strip.swapaxes(0, 1).reshape(mosaic.shape[1], -1)
        return (x_weights @ columns).reshape(width, -1, class_count)

    labels = np.empty((height, width), np.int16)
    strip_height = max(_MAX_STRIP_LOGITS // (width * class_count), 1)
    for top in range(0, height, strip_height):
        rows = slice(top, top + strip_height)
        logits = (compute_strip_logits(rows, *mosaic) for mosaic in mosaics)
        scores = next(logits) if len(mosaics) == 1 else sum(special.softmax(x, -1) for x in logits)
        labels[rows] = np.argmax(scores, axis=-1).T
    return labels
