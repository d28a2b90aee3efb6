"""Fused attention for windows of 12x12 to 24x24, in tiles of 64 tokens as in FlashAttention-2.

A thread block owns one tile of one head, and iterates over windows and over each window's other
tiles. The backward pass is two kernels, for the queries and for the keys, so that no gradient is
summed across thread blocks in an order that could vary.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from swin_jax.models.kernels import hopper, scores
from swin_jax.models.kernels.hopper import (
    WGMMA_ROWS,
    Ref,
    ShapeDtype,
    SmemPipeline,
    broadcast_vector,
    load_broadcast_vector,
    run_matmuls,
    transpose_ref,
)
from swin_jax.models.kernels.scores import HEAD_DIM, SCORE_SCALE, Gradients, Operands, scale_rows
from swin_jax.models.windows import Windows

# The token count must be a multiple of 8, and 64 rows of the bias gradient must fit in SMEM.
WINDOW_SIZES = (12, 16, 20, 24)
_TILE_SHAPE = (WGMMA_ROWS, HEAD_DIM)
_PAIRS_SHAPE = (WGMMA_ROWS, WGMMA_ROWS)
_SLOT_COUNT = 2

# A feature map in GMEM, and the index of a head's channels among its groups of `HEAD_DIM`.
Source = tuple[Ref, Any]


class Residuals(NamedTuple):
    """What the backward pass needs. The first two are (windows, tokens, channels)."""

    qkv: jax.Array
    context: jax.Array
    log_sums: jax.Array  # log2 of each softmax denominator, (windows, heads, padded tokens)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """The division of a batch's windows, heads and tokens among one kernel's thread blocks."""

    windows: Windows
    batch_size: int
    head_count: int
    blocks_per_sm: int

    @property
    def window_count(self) -> int:
        return self.batch_size * math.prod(self.windows.grid_shape)

    @property
    def tile_count(self) -> int:
        return pl.cdiv(self.windows.size**2, WGMMA_ROWS)

    @property
    def grid(self) -> dict[str, int]:
        """The tiles of a window vary fastest, so that they read it at about the same time."""
        block_count = self.blocks_per_sm * hopper.SM_COUNT // (self.head_count * self.tile_count)
        block_count = min(self.window_count, max(1, block_count))
        return {"block": block_count, "head": self.head_count, "tile": self.tile_count}

    def get_row_type(self, count: int, *row_shape: int) -> ShapeDtype:
        """Returns the float32 type (count, heads, padded tokens, *row_shape)."""
        shape = (count, self.head_count, self.tile_count * WGMMA_ROWS, *row_shape)
        return ShapeDtype(shape, jnp.float32)

    def encode_bias(self, bias: jax.Array) -> jax.Array:
        """Returns `scores.encode_bias`, with both token axes padded to complete tiles."""
        padding = (0, -len(bias[0]) % WGMMA_ROWS)
        pairs = jnp.pad(scores.encode_bias(bias, self.windows), [(0, 0), padding, (0, 0)])
        return jnp.pad(pairs, [(0, 0), (0, 0), padding], constant_values=scores.MASKED_SCORE)

    def locate_qkv(self, ref: Ref) -> list[Source]:
        """Returns the queries, keys and values of this thread block's head."""
        return [(ref, index * self.head_count + lax.axis_index("head")) for index in range(3)]


def _get_tile_rows(tile: Any) -> Any:
    return pl.ds(tile * WGMMA_ROWS, WGMMA_ROWS)


def _slice_tile(source: Source, window: Any, tile: Any) -> Ref:
    ref, group = source
    return ref.at[window, _get_tile_rows(tile), pl.ds(group * HEAD_DIM, HEAD_DIM)]


class _TileLoader:
    """Prefetches a thread block's own tile of each window, and all tiles of other sources."""

    def __init__(
        self, tiling: _Tiling, scratch: Any, own: Sequence[Source], streamed: Sequence[Source]
    ) -> None:
        self._tile_count = tile_count = tiling.tile_count
        self._step_count, self._get_window_index = hopper.partition_work(
            tiling.window_count, tiling.grid["block"]
        )

        def get_own_tiles(step: Any) -> list[Ref]:
            window = self._get_window_index(step)
            return [_slice_tile(source, window, lax.axis_index("tile")) for source in own]

        def get_streamed_tiles(step: Any) -> list[Ref]:
            window = self._get_window_index(lax.div(step, tile_count))
            return [_slice_tile(source, window, lax.rem(step, tile_count)) for source in streamed]

        self._own = SmemPipeline(get_own_tiles, scratch[0], self._step_count)
        self._streamed = SmemPipeline(get_streamed_tiles, scratch[1], self._step_count * tile_count)

    @staticmethod
    def allocate_scratch(own_count: int, streamed_count: int) -> Any:
        return [
            SmemPipeline.allocate_scratch(_SLOT_COUNT, *[_TILE_SHAPE] * count, swizzle_elements=32)
            for count in (own_count, streamed_count)
        ]

    def reduce_windows(self, process_window: Callable[..., Any], initial: Any) -> Any:
        """Folds `process_window(window, own_tiles, reduce_tiles, carry)` over the windows.

        `reduce_tiles(process_tile, initial)` folds `process_tile(tile, streamed_tiles, carry)`.
        """

        def run_window_step(step: jax.Array, carry: Any) -> Any:
            def reduce_tiles(process_tile: Callable[..., Any], initial: Any) -> Any:
                def run_tile_step(tile: jax.Array, carry: Any) -> Any:
                    index = step * self._tile_count + tile
                    carry = process_tile(tile, self._streamed.acquire_slot(index), carry)
                    self._streamed.release_slot(index)
                    return carry

                return lax.fori_loop(0, self._tile_count, run_tile_step, initial)

            own_tiles = self._own.acquire_slot(step)
            carry = process_window(self._get_window_index(step), own_tiles, reduce_tiles, carry)
            self._own.release_slot(step)
            return carry

        return lax.fori_loop(0, self._step_count, run_window_step, initial)


def _load_bias_tile(bias: Ref, tile: Any) -> jax.Array:
    own_rows = _get_tile_rows(lax.axis_index("tile"))
    return hopper.load_registers(bias.at[lax.axis_index("head"), own_rows, _get_tile_rows(tile)])


def run_forward(
    x: jax.Array, qkv_layer: Any, operands: Operands, windows: Windows, training: bool
) -> tuple[jax.Array, Residuals | None]:
    """Computes `attention.run_forward` for tokens `x` that are also partitioned into windows."""
    tiling = _Tiling(windows, len(operands.drop_path_scale), len(operands.bias), blocks_per_sm=4)
    qkv = scores.apply_linear(x, qkv_layer).reshape(tiling.window_count, windows.size**2, -1)

    def large_attention_forward(
        qkv: Ref, bias: Ref, drop_path_scale: Ref, query_scale: Ref, log_sums: Ref, **refs: Ref
    ) -> None:
        head = lax.axis_index("head")
        own_tile = lax.axis_index("tile")
        queries, keys, values = tiling.locate_qkv(qkv)

        def process_window(window: Any, own_tiles: Any, reduce_tiles: Any, _: None) -> None:
            (q,) = own_tiles
            if query_scale is not None:
                scores.normalize_tile(q, query_scale[head])

            def process_tile(tile: Any, streamed_tiles: Any, carry: Any) -> Any:
                maxima, sums, context = carry
                k, v = streamed_tiles
                local_bias = _load_bias_tile(bias, tile)
                if query_scale is not None:
                    scores.normalize_tile(k)
                logits = scores.compute_scores(q, k, local_bias, windows, window)
                new_maxima = jnp.maximum(maxima, logits.max(axis=1))
                numerators = jnp.exp2(logits - broadcast_vector(new_maxima, _PAIRS_SHAPE, 0))
                correction = jnp.exp2(maxima - new_maxima)
                (context,) = run_matmuls(
                    (numerators.astype(v.dtype), v), accumulators=[scale_rows(context, correction)]
                )
                return new_maxima, sums * correction + numerators.sum(axis=1), context

            initial = (
                hopper.create_row_vector(scores.MASKED_SCORE),
                hopper.create_row_vector(0),
                hopper.create_zeros(_TILE_SHAPE),
            )
            maxima, sums, context = reduce_tiles(process_tile, initial)
            scale = drop_path_scale[scores.get_image_index(windows, window)]
            destination = _slice_tile((refs["out"], head), window, own_tile)
            hopper.store_to_gmem((scale_rows(context, scale / sums), refs["staging"], destination))
            if log_sums is not None:
                log_sums[window, head, _get_tile_rows(own_tile)] = maxima + jnp.log2(sums)

        loader = _TileLoader(tiling, refs["pipelines"], [queries], [keys, values])
        loader.reduce_windows(process_window, None)
        hopper.wait_for_stores()

    context, log_sums = hopper.launch_kernel(
        large_attention_forward,
        inputs=operands._asdict() | {"qkv": qkv, "bias": tiling.encode_bias(operands.bias)},
        outputs={
            "out": ShapeDtype((*qkv.shape[:2], qkv.shape[2] // 3), qkv.dtype),
            "log_sums": tiling.get_row_type(tiling.window_count) if training else None,
        },
        scratch={
            "staging": hopper.allocate_smem_tile(_TILE_SHAPE, 32),
            "pipelines": _TileLoader.allocate_scratch(1, 2),
        },
        grid=tiling.grid,
    )
    return context.reshape(len(x), -1), Residuals(qkv, context, log_sums) if training else None


def run_backward(
    residuals: Residuals, operands: Operands, windows: Windows, d_out: jax.Array
) -> Gradients:
    """Computes the gradients of `run_forward`, given its second result and `d_out`."""
    head_count, token_count, _ = operands.bias.shape
    tiling = _Tiling(windows, len(operands.drop_path_scale), head_count, blocks_per_sm=3)
    inputs = operands._asdict() | residuals._asdict()
    inputs["bias"] = tiling.encode_bias(operands.bias)
    inputs["d_out"] = d_out.reshape(residuals.context.shape)
    d_qkv, row_dots, partial_d_q = _compute_query_gradients(tiling, inputs)

    del inputs["context"]
    inputs |= {"bias": inputs["bias"].mT, "row_dots": row_dots}
    # From 5 tiles on, the bias gradient takes more than half of an SM's shared memory.
    tiling = dataclasses.replace(tiling, blocks_per_sm=2 if tiling.tile_count < 5 else 1)
    d_qkv, partial_d_bias, partial_d_norm = _compute_key_gradients(tiling, inputs, d_qkv)
    d_query_scale = None
    if operands.query_scale is not None:
        # Scaling the queries changes the scores as scaling the keys does.
        d_query_scale = partial_d_norm.sum(axis=(0, 2)) / operands.query_scale
    return Gradients(
        qkv=d_qkv.reshape(len(d_out), -1),
        bias=partial_d_bias.sum(axis=0)[:, :token_count, :token_count].mT,
        query_bias=partial_d_q.sum(axis=(0, 2)).reshape(-1),
        query_scale=d_query_scale,
    )


def _compute_query_gradients(tiling: _Tiling, inputs: dict[str, Any]) -> list[Any]:
    """Runs the backward kernel that owns queries.

    Returns:
        The gradient of qkv, of which only the queries' part is written; each query's dot product of
        its softmax weights and their gradient; and each thread block's sum of query gradients.
    """
    windows = tiling.windows

    def large_attention_query_backward(
        bias: Ref, drop_path_scale: Ref, query_scale: Ref, **refs: Ref
    ) -> None:
        head = lax.axis_index("head")
        own_tile = lax.axis_index("tile")
        own_rows = _get_tile_rows(own_tile)
        queries, keys, values = tiling.locate_qkv(refs["qkv"])

        def process_window(window: Any, own_tiles: Any, reduce_tiles: Any, d_q_sum: Any) -> Any:
            q, context, d_context = own_tiles
            scale = drop_path_scale[scores.get_image_index(windows, window)]
            log_sums = load_broadcast_vector(
                refs["log_sums"].at[window, head, own_rows], _PAIRS_SHAPE, 0
            )
            # This equals `row_dots` up to the rounding of the context, which is too coarse for the
            # gradient of the position bias.
            products = context[...].astype(jnp.float32) * d_context[...].astype(jnp.float32)
            estimated_dots = broadcast_vector(products.sum(axis=1), _PAIRS_SHAPE, 0)
            if query_scale is not None:
                q_factors = scores.normalize_tile(q, query_scale[head])

            def process_tile(tile: Any, streamed_tiles: Any, carry: Any) -> Any:
                d_q, row_dots = carry
                k, v = streamed_tiles
                local_bias = _load_bias_tile(bias, tile)
                if query_scale is not None:
                    scores.normalize_tile(k)
                logits = scores.compute_scores(q, k, local_bias, windows, window)
                weights = jnp.exp2(logits - log_sums)
                d_weights = run_matmuls((d_context, transpose_ref(v)))[0] * scale
                row_dots += (weights * d_weights).sum(axis=1)
                d_scores = (weights * (d_weights - estimated_dots)).astype(k.dtype)
                return run_matmuls((d_scores, k), accumulators=[d_q])[0], row_dots

            initial = (hopper.create_zeros(_TILE_SHAPE), hopper.create_row_vector(0))
            d_q, refs["row_dots"][window, head, own_rows] = reduce_tiles(process_tile, initial)
            d_q *= SCORE_SCALE
            if query_scale is not None:
                d_q, _ = scores.normalize_tile_backward(q, q_factors, d_q, query_scale[head])
            destination = _slice_tile((refs["d_qkv"], head), window, own_tile)
            hopper.store_to_gmem((d_q, refs["staging"], destination))
            return d_q_sum + d_q

        own_sources = [queries, (refs["context"], head), (refs["d_out"], head)]
        loader = _TileLoader(tiling, refs["pipelines"], own_sources, [keys, values])
        d_q_sum = loader.reduce_windows(process_window, hopper.create_zeros(_TILE_SHAPE))
        refs["partial_d_q"][lax.axis_index("block"), head, own_rows] = d_q_sum
        hopper.wait_for_stores()

    return hopper.launch_kernel(
        large_attention_query_backward,
        inputs=inputs,
        outputs={
            "d_qkv": ShapeDtype(inputs["qkv"].shape, inputs["qkv"].dtype),
            "row_dots": tiling.get_row_type(tiling.window_count),
            "partial_d_q": tiling.get_row_type(tiling.grid["block"], HEAD_DIM),
        },
        scratch={
            "staging": hopper.allocate_smem_tile(_TILE_SHAPE, 32),
            "pipelines": _TileLoader.allocate_scratch(3, 2),
        },
        grid=tiling.grid,
    )


def _compute_key_gradients(tiling: _Tiling, inputs: dict[str, Any], d_qkv: jax.Array) -> list[Any]:
    """Runs the backward kernel that owns keys, whose scores are (key, query).

    Returns:
        `d_qkv` with the gradients of the keys and values, and each thread block's sums of the
        gradients of the transposed position bias and of the keys' norm.
    """
    windows = tiling.windows
    d_qkv_ref = jax.new_ref(d_qkv)

    def large_attention_key_backward(
        bias: Ref, drop_path_scale: Ref, query_scale: Ref, d_bias_smem: Ref, **refs: Ref
    ) -> None:
        head = lax.axis_index("head")
        own_tile = lax.axis_index("tile")
        queries, keys, values = tiling.locate_qkv(refs["qkv"])

        def process_window(window: Any, own_tiles: Any, reduce_tiles: Any, d_norm_sum: Any) -> Any:
            k, v = own_tiles
            scale = drop_path_scale[scores.get_image_index(windows, window)]
            if query_scale is not None:
                k_factors = scores.normalize_tile(k)

            def process_tile(tile: Any, streamed_tiles: Any, carry: Any) -> Any:
                q, d_context = streamed_tiles
                local_bias = _load_bias_tile(bias, tile)
                query_index = (window, head, _get_tile_rows(tile))
                log_sums = load_broadcast_vector(refs["log_sums"].at[query_index], _PAIRS_SHAPE, 1)
                row_dots = load_broadcast_vector(refs["row_dots"].at[query_index], _PAIRS_SHAPE, 1)
                if query_scale is not None:
                    scores.normalize_tile(q, query_scale[head])
                logits = scores.compute_scores(k, q, local_bias, windows, window)
                weights = jnp.exp2(logits - log_sums)
                (d_weights,) = run_matmuls((v, transpose_ref(d_context)))
                d_scores = weights * (d_weights * scale - row_dots)
                d_bias_smem[tile] += d_scores
                products = [(d_scores.astype(q.dtype), q), (weights.astype(q.dtype), d_context)]
                return list(run_matmuls(*products, accumulators=carry))

            d_k, d_v = reduce_tiles(process_tile, [hopper.create_zeros(_TILE_SHAPE)] * 2)
            d_k *= SCORE_SCALE
            if query_scale is not None:
                d_k, d_norm = scores.normalize_tile_backward(k, k_factors, d_k)
                d_norm_sum += d_norm
            destinations = [
                _slice_tile(source, window, own_tile) for source in tiling.locate_qkv(d_qkv_ref)[1:]
            ]
            copies = zip((d_k, d_v * scale), refs["staging"], destinations, strict=True)
            hopper.store_to_gmem(*copies)
            return d_norm_sum

        streamed_sources = [queries, (refs["d_out"], head)]
        loader = _TileLoader(tiling, refs["pipelines"], [keys, values], streamed_sources)

        @pl.loop(0, tiling.tile_count)
        def _(tile: jax.Array) -> None:
            d_bias_smem[tile] = hopper.create_zeros(_PAIRS_SHAPE)

        d_norm_sum = loader.reduce_windows(process_window, hopper.create_row_vector(0))
        sum_index = (lax.axis_index("block"), head, _get_tile_rows(own_tile))
        if query_scale is not None:
            refs["partial_d_norm"][sum_index] = d_norm_sum

        @pl.loop(0, tiling.tile_count)
        def _(tile: jax.Array) -> None:
            d_bias = hopper.load_registers(d_bias_smem.at[tile])
            refs["partial_d_bias"][*sum_index, _get_tile_rows(tile)] = d_bias

        hopper.wait_for_stores()

    block_count = tiling.grid["block"]
    is_cosine = inputs["query_scale"] is not None
    partial_sums = hopper.launch_kernel(
        large_attention_key_backward,
        inputs=inputs,
        outputs={
            "partial_d_bias": tiling.get_row_type(block_count, tiling.tile_count * WGMMA_ROWS),
            "partial_d_norm": tiling.get_row_type(block_count) if is_cosine else None,
        },
        scratch={
            "d_bias_smem": hopper.allocate_smem_tile(
                (tiling.tile_count, *_PAIRS_SHAPE), 32, dtype=jnp.float32
            ),
            "staging": [hopper.allocate_smem_tile(_TILE_SHAPE, 32)] * 2,
            "pipelines": _TileLoader.allocate_scratch(2, 2),
        },
        grid=tiling.grid,
    )
    return [jax.freeze(d_qkv_ref), *partial_sums]
