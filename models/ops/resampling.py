"""Resizes feature maps and position tables as PyTorch does."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from swin_jax.models.numerics import get_matmul_precision


def resize_bilinear(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Resizes `x`, (batch, height, width, channels), to `size`, (height, width)."""
    precision = get_matmul_precision(x.dtype)
    # Width first, then height: a single call adds 6% to the memory traffic of UperNet's step.
    for height in (x.shape[1], size[0]):
        shape = (len(x), height, size[1], x.shape[-1])
        x = jax.image.resize(x, shape, "linear", antialias=False, precision=precision)
    return x


def resize_position_table(table: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Resizes a square `table`, (side * side, channels), to (height * width, channels).

    The official code does this with PyTorch's bicubic filter.
    """
    side = math.isqrt(len(table))
    if (side, side) == size:
        return table
    grid = table.reshape(side, side, -1)
    resized = jax.image.resize(grid, (*size, grid.shape[-1]), "cubic-pytorch", antialias=False)
    return resized.reshape(math.prod(size), -1)


def compute_bilinear_weights(input_size: int, output_size: int) -> np.ndarray:
    """Returns the (output_size, input_size) matrix of `resize_bilinear` along one axis."""
    centres = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    distances = np.abs(centres.clip(0, input_size - 1)[:, None] - np.arange(input_size))
    return np.maximum(1 - distances, 0)


def adaptive_avg_pool(x: jax.Array, output_size: int) -> jax.Array:
    """Pools `x`, (batch, height, width, channels), to `output_size` bins along both axes.

    As in PyTorch, a bin is the unweighted mean of every cell that it overlaps.
    """

    def compute_weights(input_size: int) -> jax.Array:
        bins = np.arange(output_size)[:, None]
        cells = np.arange(input_size)
        starts_before_cell_ends = bins * input_size < (cells + 1) * output_size
        overlaps = starts_before_cell_ends & (cells * output_size < (bins + 1) * input_size)
        return jnp.asarray(overlaps / overlaps.sum(axis=1, keepdims=True), x.dtype)

    y_weights, x_weights = map(compute_weights, x.shape[1:3])
    precision = get_matmul_precision(x.dtype)
    x = jnp.einsum("byxc,nx->bync", x, x_weights, precision=precision)
    return jnp.einsum("byxc,ny->bnxc", x, y_weights, precision=precision)
