"""Equivalents of the plain layers, restructured to run faster under XLA's CPU backend."""

import functools
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp

_TILE_SIZE = 16
_MAX_BOXES_PER_CHUNK = 10


def is_cpu_mesh() -> bool:
    """Returns whether a mesh of CPU devices is active, as it is in this package's step functions.

    Callers use this module only then. Its custom VJPs would otherwise prevent forward-mode
    differentiation of a model.
    """
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device is not None and device.device_kind == "cpu"


@jax.custom_vjp
def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns `x @ kernel` for a dense layer, with a faster kernel gradient.

    XLA transposes a matmul's left operand with a copy, and fuses that operand's producer into the
    copy. Both are slow, and JAX's default rule always makes the output gradient the left operand.
    """
    return x @ kernel


def _matmul_backward(
    residuals: tuple[jax.Array, jax.Array], d_out: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = residuals
    x, d_out = jax.lax.optimization_barrier((x, d_out))
    flat_x = x.reshape(-1, x.shape[-1])
    flat_d_out = d_out.reshape(-1, d_out.shape[-1])
    d_x = d_out @ kernel.T
    # Use the operand order that transposes fewer elements.
    if flat_x.size <= flat_d_out.size + kernel.size:
        return d_x, jnp.einsum("ti,to->io", flat_x, flat_d_out)
    return d_x, jnp.einsum("to,ti->oi", flat_d_out, flat_x).T


matmul.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _matmul_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def conv2d(conv_fn: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns the 3x3 convolution `conv_fn(x, kernel)`, with faster gradients.

    XLA's default gradients are at least four times slower.

    Args:
        conv_fn: A convolution with stride 1 and "SAME" padding.
        x: (batch, height, width, in_channels).
        kernel: (3, 3, in_channels, out_channels).
    """
    return conv_fn(x, kernel)


def _conv2d_backward(conv_fn: Callable[..., jax.Array], residuals: Any, d_out: jax.Array) -> Any:
    x, kernel = residuals
    height, width = d_out.shape[1:3]
    flipped_kernel = kernel[::-1, ::-1].swapaxes(2, 3)
    x, d_out, flipped_kernel = jax.lax.optimization_barrier((x, d_out, flipped_kernel))
    transposed_x, padded_d_out = jax.lax.optimization_barrier(
        (x.reshape(-1, x.shape[-1]).T, jnp.pad(d_out, [(0, 0), (1, 1), (1, 1), (0, 0)]))
    )

    def compute_tap_gradient(tap_index: jax.Array) -> jax.Array:
        start_indices = (0, 2 - tap_index // 3, 2 - tap_index % 3, 0)
        shifted_d_out = jax.lax.dynamic_slice(padded_d_out, jnp.array(start_indices), d_out.shape)
        return transposed_x @ shifted_d_out.reshape(len(x) * height * width, -1)

    d_x = conv_fn(d_out, flipped_kernel)
    d_kernel = jax.lax.map(compute_tap_gradient, jnp.arange(9)).reshape(kernel.shape)
    return d_x, d_kernel


conv2d.defvjp(lambda conv_fn, *inputs: (conv_fn(*inputs), inputs), _conv2d_backward)


def map_valid_boxes(
    function: Callable[..., jax.Array], valid_mask: jax.Array, *inputs: Any
) -> jax.Array:
    """Applies `function` to chunks of boxes, and skips the chunks that contain only padding.

    Args:
        function: Maps `inputs` to an array of shape (batch, boxes, ...).
        valid_mask: (batch, boxes), False for padding.
        *inputs: Arrays of shape (batch, boxes, ...).

    Returns:
        `function(*inputs)`, with zeros for the skipped chunks.
    """
    box_count = valid_mask.shape[1]
    chunk_size = max(size for size in range(1, _MAX_BOXES_PER_CHUNK + 1) if box_count % size == 0)
    function = jax.jit(function)  # so that `eval_shape` and `cond` reuse one trace

    def process_chunk(chunk: Any) -> jax.Array:
        chunk_mask, *chunk_inputs = chunk
        zeros = jnp.zeros_like(jax.eval_shape(function, *chunk_inputs))
        return jax.lax.cond(chunk_mask.any(), function, lambda *_: zeros, *chunk_inputs)

    chunks = [
        einops.rearrange(x, "b (n r) ... -> n b r ...", r=chunk_size) for x in (valid_mask, *inputs)
    ]
    return einops.rearrange(jax.lax.map(process_chunk, chunks), "n b r ... -> b (n r) ...")


def tiled_roi_align(features: jax.Array, y_weights: jax.Array, x_weights: jax.Array) -> jax.Array:
    """Computes the two matmuls of RoIAlign, only over the feature map tiles that each box overlaps.

    Args:
        features: (batch, height, width, channels).
        y_weights: The weight of each row in each bin, (batch, boxes, bins, height).
        x_weights: The weight of each column in each bin, (batch, boxes, bins, width).

    Returns:
        (batch, boxes, bins, bins, channels).
    """

    def pad_to_tiles(x: jax.Array, *axes: int) -> jax.Array:
        padding = [
            (0, -size % _TILE_SIZE if axis in axes else 0) for axis, size in enumerate(x.shape)
        ]
        return jnp.pad(x, padding)

    tiles = einops.rearrange(
        pad_to_tiles(features, 1, 2), "b (y s) (x t) c -> b y x s t c", s=_TILE_SIZE, t=_TILE_SIZE
    )
    y_weights, x_weights = (
        einops.rearrange(pad_to_tiles(weights, 3), "b r bin (n s) -> b r n bin s", s=_TILE_SIZE)
        for weights in (y_weights, x_weights)
    )
    return _pool_tiles(tiles, y_weights, x_weights)


def _accumulate_overlaps(
    update_fn: Callable[..., jax.Array], initial: jax.Array, y_weights: Any, x_weights: Any
) -> jax.Array:
    """Folds `update_fn` over every (box, tile) pair in which the box overlaps the tile.

    `update_fn` takes the accumulator, the box index, the tile index and the pair's y and x weights.
    """
    row_mask, column_mask = (weights.any(axis=(3, 4)) for weights in (y_weights, x_weights))
    overlap_mask = row_mask[..., None] & column_mask[:, :, None]
    pair_indices = jnp.argsort(~overlap_mask.ravel())

    def process_pair(step: jax.Array, total: jax.Array) -> jax.Array:
        image, box, y, x = jnp.unravel_index(pair_indices[step], overlap_mask.shape)
        return update_fn(
            total, (image, box), (image, y, x), y_weights[image, box, y], x_weights[image, box, x]
        )

    return jax.lax.fori_loop(0, overlap_mask.sum(), process_pair, initial)


@jax.custom_vjp
def _pool_tiles(tiles: jax.Array, y_weights: jax.Array, x_weights: jax.Array) -> jax.Array:
    def add_to_box(
        pooled: jax.Array, box: Any, tile: Any, y_weights: jax.Array, x_weights: jax.Array
    ) -> jax.Array:
        return pooled.at[box].add(x_weights @ jnp.tensordot(y_weights, tiles[tile], 1))

    shape = (*y_weights.shape[:2], y_weights.shape[3], x_weights.shape[3], tiles.shape[-1])
    return _accumulate_overlaps(add_to_box, jnp.zeros(shape, tiles.dtype), y_weights, x_weights)


def _pool_tiles_backward(residuals: Any, d_out: jax.Array) -> Any:
    tiles, y_weights, x_weights = residuals

    def add_to_tile(
        d_tiles: jax.Array, box: Any, tile: Any, y_weights: jax.Array, x_weights: jax.Array
    ) -> jax.Array:
        return d_tiles.at[tile].add(jnp.tensordot(y_weights.T, x_weights.T @ d_out[box], 1))

    d_tiles = _accumulate_overlaps(add_to_tile, jnp.zeros_like(tiles), y_weights, x_weights)
    return d_tiles, None, None


_pool_tiles.defvjp(lambda *inputs: (_pool_tiles(*inputs), inputs), _pool_tiles_backward)
