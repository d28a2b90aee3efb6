"""RoIAlign as in mmdetection: aligned pixel centers, and an adaptive sampling ratio.

The number of samples (about one per pixel) depends on the box, so a static-shape gather cannot
compute it. The samples lie on a grid, however, so the result is the feature map multiplied by one
weight matrix per axis. This is exact, and the backward pass needs no scatter.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from swin_jax.models.kernels import dispatch
from swin_jax.models.numerics import get_matmul_precision
from swin_jax.models.ops import boxes as geometry

FINEST_STRIDE = 4
_FINEST_SCALE = 56  # boxes with sqrt(area) below twice this use the finest level


def compute_axis_weights(
    start: jax.Array, stop: jax.Array, bin_count: int, length: int
) -> jax.Array:
    """Returns each pixel's weight in each bin along one axis, (..., bin_count, length).

    Args:
        start: Each interval's first coordinate, in pixels, of any shape.
        stop: Each interval's last coordinate, of the same shape.
        bin_count: The number of equal bins per interval.
        length: The number of pixels along the axis.
    """
    aligned_start = start[..., None, None] - 0.5
    bin_size = ((stop - start) / bin_count)[..., None, None]
    sample_count = jnp.ceil(bin_size)
    step = jnp.maximum(bin_size, 1e-6) / jnp.maximum(sample_count, 1)
    first_position = aligned_start + jnp.arange(bin_count)[:, None] * bin_size + step / 2
    pixels = jnp.arange(length)
    # A bin's samples are over half a pixel apart, so at most four contribute to one pixel.
    first_index = jnp.floor((pixels - first_position) / step) - 1
    first_index = first_index.clip(0, jnp.maximum(sample_count - 4, 0))

    def compute_sample_weights(sample_index: jax.Array) -> jax.Array:
        position = first_position + sample_index * step
        is_valid = (sample_index < sample_count) & (position >= -1) & (position <= length)
        return is_valid * jnp.maximum(1 - jnp.abs(position.clip(0, length - 1) - pixels), 0)

    weights = sum(compute_sample_weights(first_index + offset) for offset in range(4))
    return weights / jnp.maximum(sample_count, 1)


def roi_align(features: jax.Array, boxes: jax.Array, output_size: int) -> jax.Array:
    """Pools each box to (batch, boxes, output_size, output_size, channels).

    Args:
        features: (batch, height, width, channels).
        boxes: (batch, boxes, 4), in the coordinates of `features`.
        output_size: The number of bins along each axis.
    """
    height, width = features.shape[1:3]
    dtype = features.dtype
    x_weights = compute_axis_weights(boxes[..., 0], boxes[..., 2], output_size, width).astype(dtype)
    y_weights = compute_axis_weights(boxes[..., 1], boxes[..., 3], output_size, height).astype(
        dtype
    )
    if (output := dispatch.try_tiled_roi_align(features, y_weights, x_weights)) is not None:
        return output
    einsum = functools.partial(jnp.einsum, precision=get_matmul_precision(dtype))
    if height > width:  # contract the longer axis first
        return einsum(
            "brjx,brixc->brijc", x_weights, einsum("briy,byxc->brixc", y_weights, features)
        )
    return einsum("briy,brjyc->brijc", y_weights, einsum("brjx,byxc->brjyc", x_weights, features))


def multiscale_roi_align(
    levels: Sequence[jax.Array], boxes: jax.Array, output_size: int
) -> jax.Array:
    """Applies `roi_align` to `boxes`, in image pixels, each on the pyramid level for its scale.

    On every other level, a box is replaced by an empty one, whose output is zero.
    """
    box_scales = jnp.sqrt(geometry.compute_area(boxes))
    level_indices = jnp.floor(jnp.log2(box_scales / _FINEST_SCALE + 1e-6))
    level_indices = level_indices.clip(0, len(levels) - 1)[..., None]

    def pool_level(index: int) -> jax.Array:
        level_boxes = jnp.where(level_indices == index, boxes, 0) / (FINEST_STRIDE << index)
        return roi_align(levels[index], level_boxes, output_size)

    return functools.reduce(operator.add, map(pool_level, range(len(levels))))
