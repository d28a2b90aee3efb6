"""Matmuls with an elementwise epilogue that runs before the result is written to global memory."""

from collections.abc import Callable, Sequence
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
    SmemPipeline,
    load_broadcast_vector,
    pad_rows,
)

# Elements of the contraction axis that the pipeline buffers. They take 96 KB of SMEM, so that two
# thread blocks are resident per SM and overlap their work.
_MAX_BUFFERED_K = 192


def matmul(
    x: jax.Array,
    weights: jax.Array,
    epilogue: Callable[..., Sequence[jax.Array]],
    *,
    output_count: int = 1,
    transpose_weights: bool = False,
    return_column_sums: bool = False,
    **operands: jax.Array,
) -> list[jax.Array]:
    """Computes `epilogue(x @ weights, **operands)` in one kernel.

    Args:
        x: (m, k).
        weights: (k, n), or (n, k) if `transpose_weights`.
        epilogue: An elementwise function of float32 tiles that returns `output_count` tiles.
        output_count: The number of outputs of `epilogue`.
        transpose_weights: Whether to multiply by `weights.T`.
        return_column_sums: Whether to also return the first output summed over its rows.
        **operands: Any of `row_scale`, (m,), `bias`, (n,), and `auxiliary`, (m, n).

    Returns:
        `output_count` arrays of shape (m, n), followed by the column sums, (n,), if requested.
    """
    m, k = x.shape
    n = weights.shape[0 if transpose_weights else 1]
    tile_m = 128
    tile_n = next(size for size in (128, 96, 64, 32) if n % size == 0)
    # One swizzle width is both the K extent of a pipeline step and the width of an epilogue tile.
    swizzle_elements = hopper.get_swizzle_elements(k, tile_n)
    step_count = k // swizzle_elements
    subtile_count = tile_n // swizzle_elements
    slot_count = min(_MAX_BUFFERED_K // swizzle_elements, step_count)
    row_tile_count = pl.cdiv(m, tile_m)
    column_tile_count = n // tile_n
    x = pad_rows(x, 8)
    auxiliary = pad_rows(operands.get("auxiliary"), 8)

    def fused_matmul(x: Ref, weights: Ref, auxiliary: Ref, partial_sums: Ref, **refs: Ref) -> None:
        tile_index = lax.axis_index("tile")  # a second grid axis would be limited to 65,535
        row_tile_index = lax.div(tile_index, column_tile_count)
        column_start = lax.rem(tile_index, column_tile_count) * tile_n
        local_rows = pl.ds(row_tile_index * tile_m, tile_m)
        local_columns = pl.ds(column_start, tile_n)

        def get_sources(step: Any) -> tuple[Ref, Ref]:
            k_slice = pl.ds(step * swizzle_elements, swizzle_elements)
            index = (local_columns, k_slice) if transpose_weights else (k_slice, local_columns)
            return x.at[local_rows, k_slice], weights.at[index]

        def run_mainloop(pipeline_scratch: Any) -> jax.Array:
            pipeline = SmemPipeline(get_sources, pipeline_scratch, step_count)
            if auxiliary is not None:
                plgpu.async_prefetch(auxiliary.at[local_rows, local_columns])

            def accumulate_steps(accumulator_ref: Ref) -> jax.Array:
                @pl.loop(0, step_count)
                def _(step: jax.Array) -> None:
                    lhs, rhs = pipeline.acquire_slot(step)
                    if transpose_weights:
                        rhs = hopper.transpose_ref(rhs)
                    plgpu.wgmma(accumulator_ref, lhs, rhs)
                    # Wait only for the previous step, so that the tensor cores are never idle.
                    plgpu.wgmma_wait(1)
                    pl.when(step > 0)(lambda: pipeline.release_slot(step - 1))

                return accumulator_ref[...]

            return pl.run_scoped(accumulate_steps, plgpu.ACC((tile_m, tile_n)))

        lhs_shape = (tile_m, swizzle_elements)
        rhs_shape = (tile_n, swizzle_elements) if transpose_weights else (swizzle_elements, tile_n)
        pipeline_scratch = SmemPipeline.allocate_scratch(
            slot_count, lhs_shape, rhs_shape, swizzle_elements=swizzle_elements
        )
        accumulator = pl.run_scoped(run_mainloop, pipeline_scratch, collective_axes="warpgroup")

        def run_epilogue(output_smem: Ref, load_barriers: Ref) -> None:
            shape = (tile_m, swizzle_elements)
            offsets = range(0, tile_n, swizzle_elements)
            column_slices = [pl.ds(column_start + offset, swizzle_elements) for offset in offsets]
            if auxiliary is not None:
                for subtile, columns in enumerate(column_slices):
                    hopper.copy_to_smem(
                        load_barriers.at[subtile],
                        (auxiliary.at[local_rows, columns], output_smem.at[0, subtile]),
                    )
            for subtile, (offset, columns) in enumerate(zip(offsets, column_slices, strict=True)):
                values = {}
                if "row_scale" in operands:
                    row_scale = refs["row_scale"].at[local_rows]
                    values["row_scale"] = load_broadcast_vector(row_scale, shape, 0)
                if "bias" in operands:
                    values["bias"] = load_broadcast_vector(refs["bias"].at[columns], shape, 1)
                if auxiliary is not None:
                    plgpu.barrier_wait(load_barriers.at[subtile])
                    values["auxiliary"] = output_smem[0, subtile].astype(jnp.float32)
                results = epilogue(accumulator[:, offset : offset + swizzle_elements], **values)
                for index, result in enumerate(results):
                    output_smem[index, subtile] = result.astype(output_smem.dtype)
                plgpu.commit_smem()
                for index in range(output_count):
                    destination = refs[f"out{index}"].at[local_rows, columns]
                    plgpu.copy_smem_to_gmem(output_smem.at[index, subtile], destination)
                if partial_sums is not None:
                    partial_sums[row_tile_index, columns] = results[0].sum(axis=0)
            hopper.wait_for_stores()

        # This buffer reuses the pipeline's SMEM, so that a second thread block fits on the SM.
        output_smem = hopper.allocate_smem_tile(
            (output_count, subtile_count, tile_m, swizzle_elements), swizzle_elements
        )
        load_barriers = plgpu.Barrier(num_barriers=subtile_count)
        pl.run_scoped(run_epilogue, output_smem, load_barriers, collective_axes="warpgroup")

    output_types = {f"out{i}": ShapeDtype((len(x), n), x.dtype) for i in range(output_count)}
    sums_type = ShapeDtype((row_tile_count, n), jnp.float32) if return_column_sums else None
    *padded_outputs, partial_sums = hopper.launch_kernel(
        fused_matmul,
        inputs={
            "x": x,
            "weights": weights,
            "auxiliary": auxiliary,
            "row_scale": pad_rows(operands.get("row_scale"), tile_m),
            "bias": operands.get("bias"),
        },
        outputs={**output_types, "partial_sums": sums_type},
        scratch={},
        grid={"tile": row_tile_count * column_tile_count},
        reduction_scratch_bytes=8192,
    )
    outputs = [output[:m] for output in padded_outputs]
    if return_column_sums:
        outputs.append(partial_sums.sum(axis=0))
    return outputs


@jax.jit
def add_projection(
    x: jax.Array,
    scaled_branch: jax.Array,
    weights: jax.Array,
    bias: jax.Array,
    drop_path_scale: jax.Array,
) -> jax.Array:
    """Returns `x + drop_path_scale * (branch @ weights + bias)`.

    Args:
        x: The residual input, (tokens, n).
        scaled_branch: `drop_path_scale * branch`, (tokens, k).
        weights: (k, n).
        bias: (n,).
        drop_path_scale: (tokens,).
    """

    def add_residual(
        accumulator: jax.Array, auxiliary: jax.Array, row_scale: jax.Array, bias: jax.Array
    ) -> list[jax.Array]:
        return [auxiliary + (accumulator + row_scale * bias)]

    (out,) = matmul(
        scaled_branch, weights, add_residual, auxiliary=x, row_scale=drop_path_scale, bias=bias
    )
    return out
