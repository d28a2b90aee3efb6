"""Layer norm kernels for (tokens, channels). Forward and backward each read their inputs once."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from swin_jax.models.kernels import hopper
from swin_jax.models.kernels.hopper import (
    Ref,
    ShapeDtype,
    broadcast_vector,
    load_broadcast_vector,
    load_registers,
    pad_rows,
)
from swin_jax.models.numerics import NORM_EPSILON

MAX_WIDTH = 1536  # a wider row does not fit in one warp's registers
# Elements per vectorized access: the largest size that Pallas can reduce across warps.
_VECTOR_SIZE = 4
_MIN_ELEMENTS_PER_THREAD = 12


def _get_row_layout(width: int) -> tuple[int, Any]:
    """Returns the rows per warpgroup, and a register layout that keeps each row in one warp."""
    lanes_per_row = math.gcd(width // _VECTOR_SIZE, 32)
    while lanes_per_row > 8 and width < _MIN_ELEMENTS_PER_THREAD * lanes_per_row:
        lanes_per_row //= 2
    tile_rows = 128 // lanes_per_row
    tile_columns = lanes_per_row * _VECTOR_SIZE
    if lanes_per_row == 32:
        tiling = plgpu.Tiling(((4, tile_columns), (_VECTOR_SIZE,)))
        return tile_rows, plgpu.Layout.TILED(tiling, (-3,), (-2,), -1)
    tiling = plgpu.Tiling(
        ((tile_rows, tile_columns), (tile_rows // 4, tile_columns), (_VECTOR_SIZE,))
    )
    return tile_rows, plgpu.Layout.TILED(tiling, (-5,), (-3, -2), -1)


def _compute_row_mean(x: jax.Array, layout: Any) -> jax.Array:
    return broadcast_vector(x.sum(axis=1) * (1 / x.shape[1]), x.shape, 0, layout)


def standardize_rows(
    x: jax.Array, layout: Any = hopper.WGMMA_LAYOUT
) -> tuple[jax.Array, jax.Array]:
    """Scales each row of `x` to mean 0 and variance 1, for use in a kernel.

    Returns:
        The standardized rows, and their reciprocal standard deviations broadcast to `x.shape`.
    """
    centered = x - _compute_row_mean(x, layout)
    variance = (centered * centered).sum(axis=1) * (1 / x.shape[1])
    inverse_std = broadcast_vector(lax.rsqrt(variance + NORM_EPSILON), x.shape, 0, layout)
    return centered * inverse_std, inverse_std


@jax.jit
def run_forward(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    row_scale: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Returns the layer norm of `x`.

    Args:
        x: (tokens, channels).
        scale: (channels,).
        bias: (channels,).
        row_scale: (tokens,). If given, it multiplies each row of the result.
        residual: (tokens, channels). If given, it is added last.
    """
    token_count, width = x.shape
    tile_rows, layout = _get_row_layout(width)
    x = pad_rows(x, tile_rows)
    row_scale = pad_rows(row_scale, tile_rows)

    def norm_forward(
        x: Ref, scale: Ref, bias: Ref, row_scale: Ref, residual: Ref, out: Ref
    ) -> None:
        local_rows = pl.ds(lax.axis_index("tile") * tile_rows, tile_rows)
        shape = (tile_rows, width)
        inputs = load_registers(x.at[local_rows], layout).astype(jnp.float32)
        y, _ = standardize_rows(inputs, layout)
        y *= load_broadcast_vector(scale, shape, 1, layout)
        y += load_broadcast_vector(bias, shape, 1, layout)
        if row_scale is not None:
            y *= load_broadcast_vector(row_scale.at[local_rows], shape, 0, layout)
        if residual is not None:
            y += load_registers(residual.at[local_rows], layout).astype(jnp.float32)
        out[local_rows] = y.astype(out.dtype)

    (out,) = hopper.launch_kernel(
        norm_forward,
        inputs={
            "x": x,
            "scale": scale,
            "bias": bias,
            "row_scale": row_scale,
            "residual": pad_rows(residual, tile_rows),
        },
        outputs={"out": ShapeDtype(x.shape, x.dtype)},
        scratch={},
        grid={"tile": len(x) // tile_rows},
        unsafe_no_auto_barriers=True,  # no buffer is both read and written
    )
    return out[:token_count]


@functools.partial(jax.jit, static_argnames="is_post_norm")
def run_backward(
    x: jax.Array,
    scale: jax.Array,
    d_normalized: jax.Array,
    row_scale: jax.Array | None = None,
    d_out: jax.Array | None = None,
    drop_path_scale: jax.Array | None = None,
    is_post_norm: bool = False,
) -> tuple[jax.Array, ...]:
    """Computes the gradients of `run_forward`, and optionally of a residual connection around it.

    Args:
        x: (tokens, channels).
        scale: (channels,).
        d_normalized: The gradient of the layer norm's output, (tokens, channels).
        row_scale: As in `run_forward`.
        d_out: The gradient of `x + drop_path_scale * branch`, if the norm starts a residual branch.
        drop_path_scale: (tokens,). Required with `d_out`.
        is_post_norm: Whether the norm ends a residual branch.

    Returns:
        The gradients of `x`, `scale` and the norm's bias. With `d_out`, the gradient of `x`
        includes `d_out`. With `d_out` or `is_post_norm`, a fourth result is the bias gradient of
        the branch's last layer.
    """
    token_count, width = x.shape
    tile_rows, layout = _get_row_layout(width)
    tile_count = pl.cdiv(token_count, tile_rows)
    sum_count = 3 if d_out is not None or is_post_norm else 2
    # Register usage limits the occupancy.
    if tile_rows * width <= 1536:
        blocks_per_sm = 4
    elif tile_rows * width <= 2048:
        blocks_per_sm = 3
    else:
        blocks_per_sm = 2
    block_count = min(tile_count, blocks_per_sm * hopper.SM_COUNT)

    def norm_backward(
        x: Ref,
        d_normalized: Ref,
        row_scale: Ref,
        d_out: Ref,
        drop_path_scale: Ref,
        scale: Ref,
        d_x: Ref,
        partial_sums: Ref,
    ) -> None:
        shape = (tile_rows, width)
        step_count, get_tile_index = hopper.partition_work(tile_count, block_count)

        def process_tile(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            local_rows = pl.ds(get_tile_index(step) * tile_rows, tile_rows)

            def load_tile(ref: Ref) -> jax.Array:
                return load_registers(ref.at[local_rows], layout).astype(jnp.float32)

            inputs = load_tile(x)
            d_y = load_tile(d_normalized)
            if row_scale is not None:
                d_y *= load_broadcast_vector(row_scale.at[local_rows], shape, 0, layout)
            d_residual = None if d_out is None else load_tile(d_out)
            y, inverse_std = standardize_rows(inputs, layout)
            terms = [d_y * y, d_y]
            d_y *= load_broadcast_vector(scale, shape, 1, layout)
            d_inputs = d_y - _compute_row_mean(d_y, layout) - y * _compute_row_mean(d_y * y, layout)
            d_inputs *= inverse_std
            if d_residual is not None:
                d_inputs += d_residual
                factors = load_broadcast_vector(drop_path_scale.at[local_rows], shape, 0, layout)
                terms.append(d_residual * factors)
            elif is_post_norm:
                terms.append(d_inputs)
            d_x[local_rows] = d_inputs.astype(d_x.dtype)
            return [total + term for total, term in zip(sums, terms, strict=True)]

        initial_sums = [hopper.create_zeros(shape, layout)] * sum_count
        sums = lax.fori_loop(0, step_count, process_tile, initial_sums)
        for index, total in enumerate(sums):
            partial_sums[lax.axis_index("block"), index] = total.sum(axis=0)

    d_x, partial_sums = hopper.launch_kernel(
        norm_backward,
        inputs={
            "x": pad_rows(x, tile_rows),
            "d_normalized": pad_rows(d_normalized, tile_rows),
            "row_scale": pad_rows(row_scale, tile_rows),
            "d_out": pad_rows(d_out, tile_rows),
            "drop_path_scale": pad_rows(drop_path_scale, tile_rows),
            "scale": scale,
        },
        outputs={
            "d_x": ShapeDtype((tile_count * tile_rows, width), x.dtype),
            "partial_sums": ShapeDtype((block_count, sum_count, width), jnp.float32),
        },
        scratch={},
        grid={"block": block_count},
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=16384,
    )
    return d_x[:token_count], *partial_sums.sum(axis=0)
