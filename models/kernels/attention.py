"""Fused attention for windows of up to 8x8, whose scores are never written to global memory.

A thread block keeps one head's position bias in registers and iterates over windows. The Tensor
Memory Accelerator (TMA) copies each window directly from the feature map, and zero-pads 7x7 windows
to 8x8 during the copy.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from swin_jax.models.kernels import hopper, scores
from swin_jax.models.kernels.hopper import (
    WGMMA_ROWS,
    Ref,
    ShapeDtype,
    SmemPipeline,
    broadcast_vector,
    run_matmuls,
    transpose_ref,
)
from swin_jax.models.kernels.scores import HEAD_DIM, SCORE_SCALE, Gradients, Operands, scale_rows
from swin_jax.models.windows import Windows

WINDOW_SIZES = range(2, 9)
# Up to this width, one head's slice of the qkv kernel fits in SMEM together with the windows.
_MAX_FUSED_QKV_WIDTH = 256
_TILE_SHAPE = (8, 8, HEAD_DIM)


@dataclasses.dataclass(frozen=True)
class _WindowLayout:
    """The layout of each window's tokens in GMEM, and in a zero-padded 8x8 SMEM tile."""

    windows: Windows
    batch_size: int
    head_count: int

    @property
    def window_count(self) -> int:
        return self.batch_size * math.prod(self.windows.grid_shape)

    def get_block_count(self, blocks_per_sm: int) -> int:
        """Returns the thread blocks per head such that the entire grid is resident at once."""
        return min(self.window_count, max(1, blocks_per_sm * hopper.SM_COUNT // self.head_count))

    def get_gmem_type(self, *channel_shape: int) -> ShapeDtype:
        """Returns the shape and dtype of a feature map in the layout that `slice_window` reads."""
        size = self.windows.size
        rows, columns = self.windows.grid_shape
        return ShapeDtype((self.batch_size * rows, size, columns, size, *channel_shape), "bfloat16")

    def reshape_tokens(self, tokens: jax.Array, *channel_shape: int) -> jax.Array:
        return tokens.reshape(self.get_gmem_type(*channel_shape).shape)

    def slice_window(self, ref: Ref, window: Any, *channel_indices: Any) -> Ref:
        """Returns the tile of window index `window` in `ref`."""
        side = pl.ds(window * 0, 8)  # Pallas rejects an out-of-bounds slice with a constant start
        window_row = lax.div(window, self.windows.grid_shape[1])
        window_column = lax.rem(window, self.windows.grid_shape[1])
        return ref.at[window_row, side, window_column, side, *channel_indices]

    def slice_qkv(self, ref: Ref, window: Any, head: Any) -> list[Ref]:
        """Returns the query, key and value tiles of one window and head."""
        return [self.slice_window(ref, window, i * self.head_count + head) for i in range(3)]

    def encode_bias(self, bias: jax.Array) -> jax.Array:
        """Returns `scores.encode_bias`, with both token axes padded to the SMEM tile's layout."""
        size = self.windows.size
        pairs = scores.encode_bias(bias, self.windows).reshape(-1, size, size, size, size)
        padding = [(0, 8 - size)] * 2
        no_padding = [(0, 0)] * 2
        pairs = jnp.pad(pairs, [(0, 0), *padding, *no_padding])
        pairs = jnp.pad(pairs, [(0, 0), *no_padding, *padding], constant_values=scores.MASKED_SCORE)
        return pairs.reshape(-1, WGMMA_ROWS, WGMMA_ROWS)

    def crop_pairs(self, pairs: jax.Array) -> jax.Array:
        """Removes the padding of `encode_bias`."""
        size = self.windows.size
        pairs = pairs.reshape(-1, 8, 8, 8, 8)[:, :size, :size, :size, :size]
        return pairs.reshape(-1, size**2, size**2)

    def compute_softmax_terms(
        self, q: Any, k: Ref, encoded_bias: jax.Array, window: Any
    ) -> tuple[Any, Any]:
        """Returns the softmax numerators, (query, key), and the reciprocal of each row's sum."""
        logits = scores.compute_scores(q, k, encoded_bias, self.windows, window)
        numerators = jnp.exp2(logits - broadcast_vector(logits.max(axis=1), logits.shape, 0))
        return numerators, 1 / numerators.sum(axis=1)


def run_forward(
    x: jax.Array, qkv_layer: Any, operands: Operands, windows: Windows, training: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Computes `drop_path_scale * attention(qkv_layer(x))`.

    Args:
        x: (tokens, channels), padded and shifted.
        qkv_layer: The "kernel" and "bias" of the qkv projection, or None if `x` is already qkv.
        operands: The position bias and the scales.
        windows: The window geometry.
        training: Whether to save qkv for the backward pass.

    Returns:
        The output, (tokens, width), and qkv, (tokens, 3 * width), or None unless `training`.
    """
    token_count = len(x)
    head_count = len(operands.bias)
    width = head_count * HEAD_DIM
    layout = _WindowLayout(windows, len(operands.drop_path_scale), head_count)
    is_cosine = operands.query_scale is not None
    fuse_qkv = qkv_layer is not None and width <= _MAX_FUSED_QKV_WIDTH
    if not fuse_qkv:
        blocks_per_sm = 4
    elif width <= 128:
        blocks_per_sm = 3
    else:
        blocks_per_sm = 2
    slot_count = 1 if fuse_qkv and width > 192 else 2
    block_count = layout.get_block_count(blocks_per_sm)

    def attention_forward(
        x: Ref, bias: Ref, drop_path_scale: Ref, query_scale: Ref, out: Ref, qkv: Ref, **refs: Ref
    ) -> None:
        head = lax.axis_index("head")
        step_count, get_window_index = hopper.partition_work(layout.window_count, block_count)

        def get_sources(step: Any) -> list[Ref]:
            if fuse_qkv:
                return [layout.slice_window(x, get_window_index(step))]
            return layout.slice_qkv(x, get_window_index(step), head)

        pipeline = SmemPipeline(get_sources, refs["pipeline"], step_count)
        if fuse_qkv:
            hopper.copy_to_smem(
                refs["load_barrier"], (refs["qkv_kernel"].at[head], refs["kernel_smem"])
            )
            qkv_bias = hopper.load_registers(
                refs["qkv_bias"].at[head], hopper.WGMMA_LAYOUT.reduce(0)
            )
            plgpu.barrier_wait(refs["load_barrier"])
        local_bias = hopper.load_registers(bias.at[head])

        def project_qkv(step: jax.Array) -> list[Any]:
            """Returns the queries in registers, and the keys and values in SMEM."""
            accumulator = broadcast_vector(qkv_bias, (WGMMA_ROWS, 3 * HEAD_DIM), 1)
            (projected,) = run_matmuls(
                (pipeline.acquire_slot(step)[0], refs["kernel_smem"]), accumulators=[accumulator]
            )
            pipeline.release_slot(step)
            projected = projected.astype(x.dtype)
            q, k, v = (projected[:, i * HEAD_DIM : (i + 1) * HEAD_DIM] for i in range(3))
            tiles = refs["qkv_smem"]
            # The saved keys are not normalized, so the normalized ones have a fourth tile.
            k_tile = hopper.reshape_to_matrix(tiles[3 if is_cosine else 1])
            v_tile = hopper.reshape_to_matrix(tiles[2])
            if is_cosine:
                k_tile[...] = scores.normalize_rows(k)[0]
            if qkv is not None:
                destinations = layout.slice_qkv(qkv, get_window_index(step), head)
                hopper.store_to_gmem(*zip((q, k, v), tiles[:3], destinations, strict=True))
            else:
                if not is_cosine:
                    k_tile[...] = k
                v_tile[...] = v
                plgpu.commit_smem()
            return [q, k_tile, v_tile]

        @pl.loop(0, step_count)
        def _(step: jax.Array) -> None:
            window = get_window_index(step)
            scale = drop_path_scale[scores.get_image_index(windows, window)]
            q, k, v = project_qkv(step) if fuse_qkv else pipeline.acquire_slot(step)
            if is_cosine:
                q, _ = scores.normalize_rows(q if fuse_qkv else q[...], query_scale[head])
                if not fuse_qkv:
                    scores.normalize_tile(k)
            numerators, inverse_sums = layout.compute_softmax_terms(q, k, local_bias, window)
            (context,) = run_matmuls((numerators.astype(v.dtype), v))
            if not fuse_qkv:
                pipeline.release_slot(step)
            context = scale_rows(context, inverse_sums * scale)
            destination = layout.slice_window(out, window, head)
            hopper.store_to_gmem((context, refs["output_smem"], destination))

        hopper.wait_for_stores()

    inputs = operands._asdict() | {"bias": layout.encode_bias(operands.bias)}
    qkv_shape = (3 * head_count, HEAD_DIM)
    if fuse_qkv:
        kernel = qkv_layer["kernel"].astype(x.dtype)
        head_kernels = kernel.reshape(width, 3, head_count, HEAD_DIM).transpose(2, 0, 1, 3)
        head_biases = qkv_layer["bias"].reshape(3, head_count, HEAD_DIM).swapaxes(0, 1)
        inputs["x"] = layout.reshape_tokens(x, width)
        inputs["qkv_kernel"] = head_kernels.reshape(head_count, width, -1)
        inputs["qkv_bias"] = head_biases.reshape(head_count, -1)
        slot_shapes = [(8, 8, width)]
    else:
        inputs["x"] = layout.reshape_tokens(scores.apply_linear(x, qkv_layer), *qkv_shape)
        slot_shapes = [_TILE_SHAPE] * 3
    kernel_smem = hopper.allocate_smem_tile((width, 3 * HEAD_DIM), 32)
    tile_smem = hopper.allocate_smem_tile(_TILE_SHAPE, 32, is_window=True)
    out, qkv = hopper.launch_kernel(
        attention_forward,
        inputs=inputs,
        outputs={
            "out": layout.get_gmem_type(head_count, HEAD_DIM),
            "qkv": layout.get_gmem_type(*qkv_shape) if fuse_qkv and training else None,
        },
        scratch={
            "load_barrier": plgpu.Barrier() if fuse_qkv else None,
            "kernel_smem": kernel_smem if fuse_qkv else None,
            "output_smem": tile_smem,
            "qkv_smem": [tile_smem] * (4 if is_cosine else 3) if fuse_qkv else None,
            "pipeline": SmemPipeline.allocate_scratch(
                slot_count, *slot_shapes, swizzle_elements=32, is_window=True
            ),
        },
        grid={"block": block_count, "head": head_count},
    )
    if not fuse_qkv:
        qkv = inputs["x"]
    return out.reshape(token_count, width), qkv.reshape(token_count, -1) if training else None


def run_backward(
    qkv: jax.Array, operands: Operands, windows: Windows, d_out: jax.Array
) -> Gradients:
    """Computes the gradients of `run_forward`, given its second result and `d_out`."""
    head_count = len(operands.bias)
    layout = _WindowLayout(windows, len(operands.drop_path_scale), head_count)
    is_cosine = operands.query_scale is not None
    block_count = layout.get_block_count(blocks_per_sm=2)

    def attention_backward(
        qkv: Ref, d_out: Ref, bias: Ref, drop_path_scale: Ref, query_scale: Ref, **refs: Ref
    ) -> None:
        head = lax.axis_index("head")
        step_count, get_window_index = hopper.partition_work(layout.window_count, block_count)

        def get_sources(step: Any) -> list[Ref]:
            return [
                *layout.slice_qkv(qkv, get_window_index(step), head),
                layout.slice_window(d_out, get_window_index(step), head),
            ]

        def transpose_pairs(pairs: jax.Array) -> Ref:
            refs["transpose_smem"][...] = pairs
            plgpu.commit_smem()
            return transpose_ref(refs["transpose_smem"])

        pipeline = SmemPipeline(get_sources, refs["pipeline"], step_count)
        local_bias = hopper.load_registers(bias.at[head])

        def process_window(step: jax.Array, carry: Any) -> Any:
            d_bias, d_q_sum, d_norm_sum = carry
            window = get_window_index(step)
            scale = drop_path_scale[scores.get_image_index(windows, window)]
            q, k, v, d_context = pipeline.acquire_slot(step)
            if is_cosine:
                q_factors = scores.normalize_tile(q, query_scale[head])
                k_factors = scores.normalize_tile(k)
            weights = scale_rows(*layout.compute_softmax_terms(q, k, local_bias, window))
            d_weights, d_v = run_matmuls(
                (d_context, transpose_ref(v)), (transpose_pairs(weights.astype(v.dtype)), d_context)
            )
            d_v = (d_v * scale).astype(v.dtype)
            weighted_mean = broadcast_vector((weights * d_weights).sum(axis=1), weights.shape, 0)
            d_scores = weights * (d_weights - weighted_mean)
            d_bias += d_scores * scale
            d_scores = d_scores.astype(v.dtype)
            d_q, d_k = run_matmuls((d_scores, k), (transpose_pairs(d_scores), q))
            d_q *= scale * SCORE_SCALE
            d_k *= scale * SCORE_SCALE
            if is_cosine:
                d_q, d_norm = scores.normalize_tile_backward(q, q_factors, d_q, query_scale[head])
                d_k, _ = scores.normalize_tile_backward(k, k_factors, d_k)
                d_norm_sum += d_norm
            pipeline.release_slot(step)
            destinations = layout.slice_qkv(refs["d_qkv"], window, head)
            copies = zip((d_q, d_k, d_v), refs["output_smem"], destinations, strict=True)
            hopper.store_to_gmem(*copies)
            return d_bias, d_q_sum + d_q, d_norm_sum

        initial_sums = (
            hopper.create_zeros((WGMMA_ROWS, WGMMA_ROWS)),
            hopper.create_zeros((WGMMA_ROWS, HEAD_DIM)),
            hopper.create_row_vector(0),
        )
        *sums, d_norm_sum = lax.fori_loop(0, step_count, process_window, initial_sums)
        refs["partial_sums"][lax.axis_index("block"), head] = jnp.concatenate(sums, axis=1)
        if is_cosine:
            refs["partial_d_norm"][lax.axis_index("block"), head] = d_norm_sum
        hopper.wait_for_stores()

    sums_shape = (block_count, head_count, WGMMA_ROWS)
    d_qkv, partial_sums, partial_d_norm = hopper.launch_kernel(
        attention_backward,
        inputs=operands._asdict()
        | {
            "qkv": layout.reshape_tokens(qkv, 3 * head_count, HEAD_DIM),
            "d_out": layout.reshape_tokens(d_out, head_count, HEAD_DIM),
            "bias": layout.encode_bias(operands.bias),
        },
        outputs={
            "d_qkv": layout.get_gmem_type(3 * head_count, HEAD_DIM),
            "partial_sums": ShapeDtype((*sums_shape, WGMMA_ROWS + HEAD_DIM), jnp.float32),
            "partial_d_norm": ShapeDtype(sums_shape, jnp.float32) if is_cosine else None,
        },
        scratch={
            "output_smem": [hopper.allocate_smem_tile(_TILE_SHAPE, 32, is_window=True)] * 3,
            "transpose_smem": hopper.allocate_smem_tile((WGMMA_ROWS, WGMMA_ROWS), 32),
            "pipeline": SmemPipeline.allocate_scratch(
                3, *[_TILE_SHAPE] * 4, swizzle_elements=32, is_window=True
            ),
        },
        grid={"block": block_count, "head": head_count},
    )
    sums = partial_sums.sum(axis=0)
    return Gradients(
        qkv=d_qkv.reshape(qkv.shape),
        bias=layout.crop_pairs(sums[..., :WGMMA_ROWS]),
        query_bias=sums[..., WGMMA_ROWS:].sum(axis=1).reshape(-1),
        query_scale=partial_d_norm.sum(axis=(0, 2)) if is_cosine else None,
    )
