"""Fused MLP kernels for inputs of shape (tokens, channels).

Narrow stages use `run_forward` and `run_backward`, which recompute the hidden activations instead
of saving them. Wide stages use `compute_hidden` and `compute_hidden_gradients`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from swin_jax.models.kernels import hopper, norm
from swin_jax.models.kernels.hopper import (
    WGMMA_ROWS,
    Ref,
    ShapeDtype,
    SmemPipeline,
    broadcast_vector,
    load_broadcast_vector,
    pad_rows,
    run_matmuls,
    transpose_ref,
)
from swin_jax.models.kernels.matmul import matmul

# The largest widths whose accumulators fit in registers. Tiles are sized for two thread blocks
# per SM.
MAX_FORWARD_WIDTH = 256
MAX_BACKWARD_WIDTH = 192


def compute_scaled_gelu(x: jax.Array, scale: Any) -> tuple[jax.Array, jax.Array]:
    """Returns `scale * gelu(x)` and its derivative with respect to `x`, for use in a kernel.

    erf is approximated with the hardware tanh instruction. The error is below 4e-5, which is 15
    times smaller than that of the standard tanh approximation.
    """
    x_squared = jnp.minimum(x * x, 49.0)
    erf = jnp.tanh(x * (0.7976276 + x_squared * (0.03692554 - x_squared * 3.411743e-4)))
    half_scale = 0.5 * scale
    scaled_cdf = erf * half_scale + half_scale
    twice_pdf = jnp.exp2(x_squared * (-0.5 * math.log2(math.e)) + 0.5 * math.log2(2 / math.pi))
    return x * scaled_cdf, scaled_cdf + x * half_scale * twice_pdf


@functools.partial(jax.jit, static_argnames="save_derivative")
def compute_hidden(
    normalized: jax.Array, drop_path_scale: jax.Array, fc1: Any, save_derivative: bool
) -> list[jax.Array]:
    """Computes the hidden activations of a wide stage, `drop_path_scale * gelu(fc1(normalized))`.

    Args:
        normalized: (tokens, channels).
        drop_path_scale: (tokens,).
        fc1: The "kernel" and "bias" of the first layer.
        save_derivative: Whether to also return the derivative with respect to the preactivation.

    Returns:
        The activations, followed by the derivative if `save_derivative`. Each is (tokens, hidden).
    """

    def apply_activation(
        accumulator: jax.Array, row_scale: jax.Array, bias: jax.Array
    ) -> list[jax.Array]:
        hidden, derivative = compute_scaled_gelu(accumulator + bias, row_scale)
        return [hidden, derivative] if save_derivative else [hidden]

    return matmul(
        normalized,
        fc1["kernel"].astype(normalized.dtype),
        apply_activation,
        output_count=2 if save_derivative else 1,
        row_scale=drop_path_scale,
        bias=fc1["bias"],
    )


@jax.jit
def compute_hidden_gradients(
    d_out: jax.Array, fc2_kernel: jax.Array, gelu_derivative: jax.Array
) -> list[jax.Array]:
    """Computes the gradients of a wide stage's hidden layer.

    Args:
        d_out: The gradient of the output, (tokens, channels).
        fc2_kernel: (hidden, channels).
        gelu_derivative: (tokens, hidden), as returned by `compute_hidden`.

    Returns:
        The gradients of the preactivation, (tokens, hidden), and of the fc1 bias, (hidden,).
    """

    def multiply_by_derivative(d_hidden: jax.Array, auxiliary: jax.Array) -> list[jax.Array]:
        return [d_hidden * auxiliary]

    return matmul(
        d_out,
        fc2_kernel,
        multiply_by_derivative,
        auxiliary=gelu_derivative,
        transpose_weights=True,
        return_column_sums=True,
    )


@functools.partial(jax.jit, static_argnames=("post_norm", "training"))
def run_forward(
    x: jax.Array, drop_path_scale: jax.Array, weights: Any, post_norm: bool, training: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Computes `x + drop_path_scale * mlp(norm(x))` in one kernel.

    Args:
        x: (tokens, channels), with at most `MAX_FORWARD_WIDTH` channels.
        drop_path_scale: (tokens,).
        weights: The parameters of "norm", "fc1" and "fc2".
        post_norm: Whether the branch is `norm(mlp(x))` instead.
        training: Whether to save the intermediate result for the backward pass.

    Returns:
        The output, and `norm(x)` or with `post_norm` `mlp(x)`, or None unless `training`.
    """
    token_count, width = x.shape
    fc1 = weights["fc1"]
    fc2 = weights["fc2"]
    tile_rows = 2 * WGMMA_ROWS if width <= (96 if post_norm else 128) else WGMMA_ROWS
    swizzle_elements = hopper.get_swizzle_elements(width)
    chunk_count = len(fc1["bias"]) // WGMMA_ROWS
    slot_count = 3 if width <= 192 else 2

    def mlp_forward(
        x: Ref, drop_path_scale: Ref, out: Ref, saved: Ref, tile_smem: Ref, **refs: Ref
    ) -> None:
        local_rows = pl.ds(lax.axis_index("tile") * tile_rows, tile_rows)
        shape = (tile_rows, width)
        hopper.copy_to_smem(refs["load_barrier"], (x.at[local_rows], tile_smem))
        pipeline = SmemPipeline(
            lambda step: [refs["kernel_chunks"].at[step]], refs["pipeline"], 2 * chunk_count
        )
        scale = hopper.load_registers(drop_path_scale.at[local_rows], hopper.WGMMA_LAYOUT.reduce(1))
        plgpu.barrier_wait(refs["load_barrier"])

        def apply_norm(values: jax.Array) -> jax.Array:
            y = norm.standardize_rows(values)[0]
            y *= load_broadcast_vector(refs["norm_scale"], shape, 1)
            return y + load_broadcast_vector(refs["norm_bias"], shape, 1)

        if not post_norm:
            inputs = tile_smem[...].astype(jnp.float32)
            tile_smem[...] = apply_norm(inputs).astype(tile_smem.dtype)
            plgpu.commit_smem()
            if saved is not None:
                plgpu.copy_smem_to_gmem(tile_smem, saved.at[local_rows])

        def accumulate_chunk(chunk: jax.Array, accumulator: jax.Array) -> jax.Array:
            hidden_units = pl.ds(chunk * WGMMA_ROWS, WGMMA_ROWS)
            bias = load_broadcast_vector(
                refs["fc1_bias"].at[hidden_units], (tile_rows, WGMMA_ROWS), 1
            )
            (fc1_chunk,) = pipeline.acquire_slot(2 * chunk)
            (hidden,) = run_matmuls((tile_smem, transpose_ref(fc1_chunk)), accumulators=[bias])
            pipeline.release_slot(2 * chunk)
            hidden_scale = 1.0 if post_norm else broadcast_vector(scale, hidden.shape, 0)
            hidden, _ = compute_scaled_gelu(hidden, hidden_scale)
            hidden = hidden.astype(x.dtype)
            (fc2_chunk,) = pipeline.acquire_slot(2 * chunk + 1)
            (accumulator,) = run_matmuls((hidden, fc2_chunk), accumulators=[accumulator])
            pipeline.release_slot(2 * chunk + 1)
            return accumulator

        row_scale = broadcast_vector(scale, shape, 0)
        accumulator = load_broadcast_vector(refs["fc2_bias"], shape, 1)
        if not post_norm:
            accumulator = inputs + row_scale * accumulator
        accumulator = lax.fori_loop(0, chunk_count, accumulate_chunk, accumulator)
        if post_norm:
            inputs = tile_smem[...]
            if saved is not None:
                hopper.store_to_gmem((accumulator, tile_smem, saved.at[local_rows]))
            accumulator = inputs.astype(jnp.float32) + row_scale * apply_norm(accumulator)
        hopper.store_to_gmem((accumulator, tile_smem, out.at[local_rows]))
        hopper.wait_for_stores()

    # Interleave the chunks of fc1 and fc2, so that one pipeline loads both.
    kernels = (fc1["kernel"].T, fc2["kernel"])
    kernel_chunks = jnp.stack(
        [kernel.reshape(chunk_count, WGMMA_ROWS, width) for kernel in kernels], axis=1
    )
    x = pad_rows(x, 8)
    out, saved = hopper.launch_kernel(
        mlp_forward,
        inputs={
            "x": x,
            "drop_path_scale": pad_rows(drop_path_scale, tile_rows),
            "kernel_chunks": kernel_chunks.reshape(-1, WGMMA_ROWS, width).astype(x.dtype),
            "norm_scale": weights["norm"]["scale"],
            "norm_bias": weights["norm"]["bias"],
            "fc1_bias": fc1["bias"],
            "fc2_bias": fc2["bias"],
        },
        outputs={
            "out": ShapeDtype(x.shape, x.dtype),
            "saved": ShapeDtype(x.shape, x.dtype) if training else None,
        },
        scratch={
            "load_barrier": plgpu.Barrier(),
            "pipeline": SmemPipeline.allocate_scratch(
                slot_count, (WGMMA_ROWS, width), swizzle_elements=swizzle_elements
            ),
            "tile_smem": hopper.allocate_smem_tile((tile_rows, width), swizzle_elements),
        },
        grid={"tile": pl.cdiv(token_count, tile_rows)},
    )
    return out[:token_count], saved[:token_count] if training else None


@jax.jit
def run_backward(
    normalized: jax.Array, drop_path_scale: jax.Array, weights: Any, d_out: jax.Array
) -> tuple[jax.Array, ...]:
    """Computes the gradients of `drop_path_scale * mlp(normalized)`.

    A thread block owns 64 hidden units, and accumulates their weight gradients over token tiles.

    Args:
        normalized: (tokens, channels), with at most `MAX_BACKWARD_WIDTH` channels.
        drop_path_scale: (tokens,).
        weights: The parameters of "fc1" and "fc2".
        d_out: The gradient of the output, (tokens, channels).

    Returns:
        The gradients of `normalized`, the fc1 kernel, the fc1 bias and the fc2 kernel.
    """
    token_count, width = normalized.shape
    hidden_width = len(weights["fc1"]["bias"])
    chunk_count = hidden_width // WGMMA_ROWS
    tile_tokens = 64 if width <= 128 else 32
    tile_shape = (tile_tokens, width)
    tile_count = pl.cdiv(token_count, tile_tokens)
    slot_count = 3 if tile_tokens * width <= 6144 else 2
    swizzle_elements = hopper.get_swizzle_elements(width, tile_tokens)
    block_count = min(tile_count, max(1, 2 * hopper.SM_COUNT // chunk_count))

    def mlp_backward(
        normalized: Ref,
        d_out: Ref,
        drop_path_scale: Ref,
        kernels: Ref,
        kernel_smem: Ref,
        **refs: Ref,
    ) -> None:
        hidden_units = pl.ds(lax.axis_index("chunk") * WGMMA_ROWS, WGMMA_ROWS)
        shape = (WGMMA_ROWS, tile_tokens)
        step_count, get_tile_index = hopper.partition_work(tile_count, block_count)

        def get_token_slice(step: Any) -> Any:
            return pl.ds(get_tile_index(step) * tile_tokens, tile_tokens)

        def get_sources(step: Any) -> tuple[Ref, Ref]:
            return normalized.at[get_token_slice(step)], d_out.at[get_token_slice(step)]

        copies = [(kernels.at[layer, hidden_units], kernel_smem[layer]) for layer in range(2)]
        hopper.copy_to_smem(refs["load_barrier"], *copies)
        pipeline = SmemPipeline(get_sources, refs["pipeline"], step_count)
        bias = hopper.load_registers(refs["bias"].at[hidden_units], hopper.WGMMA_LAYOUT.reduce(1))
        plgpu.barrier_wait(refs["load_barrier"])

        def process_tile(step: jax.Array, carry: Any) -> Any:
            d_kernels, d_bias = carry
            scale = load_broadcast_vector(drop_path_scale.at[get_token_slice(step)], shape, 1)
            x, d_y = pipeline.acquire_slot(step)
            preactivation, d_hidden = run_matmuls(
                (kernel_smem[0], transpose_ref(x)),
                (kernel_smem[1], transpose_ref(d_y)),
                accumulators=[broadcast_vector(bias, shape, 0), hopper.create_zeros(shape)],
            )
            hidden, derivative = compute_scaled_gelu(preactivation, scale)
            d_preactivation = d_hidden * derivative
            d_bias += d_preactivation.sum(axis=1)
            hidden = hidden.astype(x.dtype)
            d_preactivation = d_preactivation.astype(x.dtype)
            destination = refs["d_preactivation"].at[hidden_units, get_token_slice(step)]
            hopper.store_to_gmem((d_preactivation, refs["output_smem"], destination))
            d_kernels = run_matmuls((d_preactivation, x), (hidden, d_y), accumulators=d_kernels)
            pipeline.release_slot(step)
            return d_kernels, d_bias

        initial_sums = (
            [hopper.create_zeros((WGMMA_ROWS, width))] * 2,
            hopper.create_row_vector(0),
        )
        d_kernels, d_bias = lax.fori_loop(0, step_count, process_tile, initial_sums)
        for layer, d_kernel in enumerate(d_kernels):
            refs["partial_d_kernels"][lax.axis_index("block"), layer, hidden_units] = d_kernel
        refs["partial_d_bias"][lax.axis_index("block"), hidden_units] = d_bias
        hopper.wait_for_stores()

    kernels = jnp.stack([weights["fc1"]["kernel"].T, weights["fc2"]["kernel"]])
    kernels = kernels.astype(normalized.dtype)
    d_preactivation, partial_d_kernels, partial_d_bias = hopper.launch_kernel(
        mlp_backward,
        inputs={
            "normalized": pad_rows(normalized, 8),
            "d_out": pad_rows(d_out, 8),
            "drop_path_scale": pad_rows(drop_path_scale, tile_tokens),
            "kernels": kernels,
            "bias": weights["fc1"]["bias"],
        },
        outputs={
            "d_preactivation": ShapeDtype(
                (hidden_width, tile_count * tile_tokens), normalized.dtype
            ),
            "partial_d_kernels": ShapeDtype((block_count, *kernels.shape), jnp.float32),
            "partial_d_bias": ShapeDtype((block_count, hidden_width), jnp.float32),
        },
        scratch={
            "load_barrier": plgpu.Barrier(num_arrivals=2),
            "output_smem": hopper.allocate_smem_tile(
                (WGMMA_ROWS, tile_tokens), hopper.get_swizzle_elements(tile_tokens)
            ),
            "kernel_smem": [hopper.allocate_smem_tile((WGMMA_ROWS, width), swizzle_elements)] * 2,
            "pipeline": SmemPipeline.allocate_scratch(
                slot_count, tile_shape, tile_shape, swizzle_elements=swizzle_elements
            ),
        },
        grid={"block": block_count, "chunk": chunk_count},
    )
    d_fc1_kernel, d_fc2_kernel = partial_d_kernels.sum(axis=0)
    d_normalized = jnp.einsum("ht,hc->tc", d_preactivation, kernels[0])[:token_count]
    return d_normalized, d_fc1_kernel.T, partial_d_bias.sum(axis=0), d_fc2_kernel
