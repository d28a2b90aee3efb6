"""What the attention kernels share: their operands, masked scores, and V2's cosine similarity."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from swin_jax.models.kernels.hopper import Ref, broadcast_vector, run_matmuls, transpose_ref
from swin_jax.models.numerics import MIN_SQUARED_NORM
from swin_jax.models.windows import Windows

HEAD_DIM = 32
SCORE_SCALE = HEAD_DIM**-0.5
_LOG2_E = math.log2(math.e)
# Finite, so that a tile whose keys are all masked gives no NaN.
MASKED_SCORE = -1e30


class Operands(NamedTuple):
    """The inputs of the attention kernels, besides the tokens.

    Attributes:
        bias: The position bias, (heads, query, key).
        drop_path_scale: (batch,). It multiplies each image's output.
        query_scale: (heads,). If given, queries are scaled to this L2 norm and keys to 1.
    """

    bias: jax.Array
    drop_path_scale: jax.Array
    query_scale: jax.Array | None = None


class Gradients(NamedTuple):
    """The backward kernels' results. `query_bias` is the queries' gradient, summed over tokens."""

    qkv: jax.Array
    bias: jax.Array
    query_bias: jax.Array
    query_scale: jax.Array | None


def apply_linear(x: jax.Array, layer: Any) -> jax.Array:
    """Applies the "kernel" and "bias" of `layer` with cuBLAS. Returns `x` if `layer` is None."""
    if layer is None:
        return x
    return x @ layer["kernel"].astype(x.dtype) + layer["bias"].astype(x.dtype)


def encode_bias(bias: jax.Array, windows: Windows) -> jax.Array:
    """Returns `bias * log2(e)`, (heads, query, key), with the shift mask in its two lowest bits.

    Bit 1 is set if the (query, key) pair is masked in the last row of windows, and bit 0 if it is
    masked in the last column.
    """
    corner_window = Windows(windows.size, windows.size, windows.size, windows.shift)
    region_ids = jnp.asarray(corner_window.compute_region_ids()[0].astype(np.int32))
    bias_bits = lax.bitcast_convert_type(bias * _LOG2_E, jnp.int32)
    return lax.bitcast_convert_type(bias_bits & ~3 | region_ids[:, None] ^ region_ids, jnp.float32)


def compute_scores(
    rows: Any, columns: Ref, encoded_bias: jax.Array, windows: Windows, window: Any
) -> jax.Array:
    """Returns the masked scores of a tile of the window with index `window`, times log2(e).

    `rows` and `columns` are queries and keys, or keys and queries with a transposed bias.
    """
    (products,) = run_matmuls((rows, transpose_ref(columns)))
    scores = products * (SCORE_SCALE * _LOG2_E) + encoded_bias
    if not windows.shift:
        return scores
    row_count, column_count = windows.grid_shape
    is_last_row = lax.rem(lax.div(window, column_count), row_count) == row_count - 1
    is_last_column = lax.rem(window, column_count) == column_count - 1
    edge_bits = jnp.where(is_last_row, 2, 0) + jnp.where(is_last_column, 1, 0)
    mask_bits = lax.bitcast_convert_type(encoded_bias, jnp.int32) & edge_bits
    return jnp.where(mask_bits == 0, scores, MASKED_SCORE)


def get_image_index(windows: Windows, window: Any) -> jax.Array:
    return lax.div(window, math.prod(windows.grid_shape))


def scale_rows(x: jax.Array, factors: jax.Array) -> jax.Array:
    return x * broadcast_vector(factors, x.shape, 0)


def normalize_rows(x: jax.Array, norm: Any = 1.0) -> tuple[jax.Array, jax.Array]:
    """Returns `x` with each row scaled to the L2 norm `norm`, and the factor of each row."""
    values = x.astype(jnp.float32)
    factors = lax.rsqrt(jnp.maximum((values * values).sum(axis=1), MIN_SQUARED_NORM)) * norm
    return scale_rows(values, factors).astype(x.dtype), factors


def normalize_tile(tile: Ref, norm: Any = 1.0) -> jax.Array:
    """Applies `normalize_rows` to an SMEM tile in place, and returns the factors."""
    tile[...], factors = normalize_rows(tile[...], norm)
    plgpu.commit_smem()
    return factors


def normalize_tile_backward(
    tile: Ref, factors: jax.Array, d_tile: jax.Array, norm: Any = 1.0
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradient of `normalize_tile`'s input, and each row's term of that of `norm`."""
    directions = tile[...].astype(jnp.float32) * (1 / norm)
    plgpu.commit_smem()  # orders this read before the copy that refills the tile
    d_norm = (directions * d_tile).sum(axis=1)
    return scale_rows(d_tile - scale_rows(directions, d_norm), factors), d_norm
