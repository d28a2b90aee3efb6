"""Utilities for the Hopper kernels: launching, shared memory (SMEM) tiles and copy pipelines.

A thread block is one warpgroup: 128 CUDA threads, whose WGMMA instruction multiplies 64 rows at a
time. Kernels are slow to lower, so a function that launches one is jitted if blocks can reuse it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any  # a reference to global memory (GMEM) or SMEM; Pallas has no common type for them
ShapeDtype = jax.ShapeDtypeStruct

# Streaming multiprocessors (SMs) of an H100 SXM. A constant keeps the order of reductions the same
# on every GPU.
SM_COUNT = 132
WGMMA_ROWS = 64
WGMMA_LAYOUT = plgpu.Layout.WGMMA


def launch_kernel(
    kernel: Callable[..., None],
    inputs: dict[str, Any],
    outputs: dict[str, ShapeDtype | None],
    scratch: dict[str, Any],
    grid: dict[str, int],
    **compiler_options: Any,
) -> list[Any]:
    """Launches `kernel` with one keyword argument per entry of `inputs`, `outputs` and `scratch`.

    An entry that is None is passed to `kernel` as None.

    Args:
        kernel: The kernel body. Its `__name__` is the launch name.
        inputs: The input arrays.
        outputs: The shape and dtype of each output.
        scratch: The SMEM buffers and barriers, in allocation order.
        grid: The size of each named grid axis. The last axis varies fastest.
        **compiler_options: Arguments for `plgpu.CompilerParams`.

    Returns:
        One array per entry of `outputs`, or None where the entry is None.
    """
    input_arrays = {name: x for name, x in inputs.items() if x is not None}
    output_types = {name: x for name, x in outputs.items() if x is not None}
    scratch_types = {name: x for name, x in scratch.items() if x is not None}

    def body(*refs: Ref) -> None:
        named_refs = dict(zip([*input_arrays, *output_types, *scratch_types], refs, strict=True))
        kernel(**dict.fromkeys(inputs | outputs | scratch) | named_refs)

    results = plgpu.kernel(
        body,
        out_type=list(output_types.values()),
        scratch_types=list(scratch_types.values()),
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=1,
        thread_name="warpgroup",
        kernel_name=kernel.__name__,
        compiler_params=plgpu.CompilerParams(approx_math=True, **compiler_options),
    )(*input_arrays.values())
    named_results = dict(zip(output_types, results, strict=True))
    return [named_results.get(name) for name in outputs]


def get_swizzle_elements(*sizes: int) -> int:
    """Returns the swizzle width in elements: 64 if that divides all `sizes`, otherwise 32.

    Both operands of a WGMMA must have the same swizzle.
    """
    return 32 if any(size % 64 for size in sizes) else 64


def allocate_smem_tile(
    shape: Sequence[int], swizzle_elements: int, is_window: bool = False, dtype: Any = jnp.bfloat16
) -> Any:
    """Returns the scratch type of a tiled, swizzled SMEM buffer, which WGMMA can read in bfloat16.

    With `is_window`, `shape` has two token axes before the channel axis instead of one.
    """
    tile_shape = (1, 8, swizzle_elements) if is_window else (8, swizzle_elements)
    swizzle_bytes = jnp.dtype(dtype).itemsize * swizzle_elements
    tiling = plgpu.TilingTransform(tile_shape)  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(swizzle_bytes)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def pad_rows(x: Any, multiple: int) -> Any:
    """Zero-pads axis 0 of `x` to a multiple of `multiple`. Returns None if `x` is None.

    This is a no-op at typical batch sizes, where the row count is already a multiple.
    """
    return x if x is None else jnp.pad(x, [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1))


def load_registers(ref: Ref, layout: Any = WGMMA_LAYOUT) -> jax.Array:
    """Loads `ref` into registers with the given `layout`."""
    return plgpu.load(ref, layout=layout, optimized=False)


def broadcast_vector(
    vector: jax.Array, shape: Sequence[int], axis: int, layout: Any = WGMMA_LAYOUT
) -> jax.Array:
    """Broadcasts `vector`, of length `shape[axis]`, to a matrix of `shape`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), layout)


def load_broadcast_vector(
    ref: Ref, shape: Sequence[int], axis: int, layout: Any = WGMMA_LAYOUT
) -> jax.Array:
    """Loads the vector `ref`, of length `shape[axis]`, and broadcasts it to `shape`."""
    return broadcast_vector(load_registers(ref, layout.reduce(1 - axis)), shape, axis, layout)


def create_zeros(shape: Sequence[int], layout: Any = WGMMA_LAYOUT) -> jax.Array:
    """Returns float32 zeros in registers with the given `layout`."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def create_row_vector(value: float) -> jax.Array:
    """Returns `value` in float32 for each row of a WGMMA result."""
    return plgpu.layout_cast(jnp.full(WGMMA_ROWS, value, jnp.float32), WGMMA_LAYOUT.reduce(1))


def transpose_ref(ref: Ref) -> Ref:
    """Returns a transposed view of the matrix `ref`."""
    return ref.transpose((1, 0))


def run_matmuls(
    *operand_pairs: tuple[Any, Ref], accumulators: Sequence[jax.Array] = ()
) -> Sequence[jax.Array]:
    """Returns `accumulator + lhs @ rhs` in float32 for each `(lhs, rhs)` in `operand_pairs`.

    All WGMMAs are issued before any is awaited. `accumulators` default to zeros.
    """
    accumulators = accumulators or [
        create_zeros((lhs.shape[0], rhs.shape[1])) for lhs, rhs in operand_pairs
    ]

    def issue_wgmmas(accumulator_refs: Sequence[Ref]) -> None:
        for accumulator_ref, (lhs, rhs) in zip(accumulator_refs, operand_pairs, strict=True):
            plgpu.wgmma(accumulator_ref, lhs, rhs)

    return pl.run_state(issue_wgmmas)([plgpu.ACC.init(value) for value in accumulators])


def store_to_gmem(*copies: tuple[jax.Array, Ref, Ref]) -> None:
    """Starts an asynchronous store for each `(value, staging_smem, destination)` in `copies`.

    First waits until earlier stores have finished reading SMEM, so staging buffers can be reused.
    """
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    for value, staging_smem, _ in copies:
        reshape_to_matrix(staging_smem)[...] = value.astype(staging_smem.dtype)
    plgpu.commit_smem()
    for _, staging_smem, destination in copies:
        plgpu.copy_smem_to_gmem(staging_smem, destination)


def wait_for_stores() -> None:
    """Waits until pending stores have read their SMEM, which must precede its deallocation."""
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def reshape_to_matrix(ref: Ref) -> Ref:
    """Merges the first two axes of a 3-D `ref`. Returns any other `ref` unchanged."""
    return ref.reshape(ref.shape[0] * ref.shape[1], ref.shape[2]) if len(ref.shape) == 3 else ref


def copy_to_smem(barrier: Ref, *copies: tuple[Ref, Ref]) -> None:
    """Starts an asynchronous copy for each `(source, destination)`. Each arrives at `barrier`."""
    for source, destination in copies:
        plgpu.copy_gmem_to_smem(source, destination, barrier)


def partition_work(
    item_count: int, block_count: int
) -> tuple[jax.Array, Callable[[Any], jax.Array]]:
    """Assigns `item_count` items round-robin to the thread blocks on the grid axis "block".

    Returns:
        This thread block's step count, and a function that maps a step to its item index.
    """
    block_index = lax.axis_index("block")
    step_count = lax.div(item_count - block_index + block_count - 1, block_count)
    return step_count, lambda step: block_index + step * block_count


class SmemPipeline:
    """A circular buffer of SMEM slots, each prefetched from GMEM several steps before its use."""

    def __init__(
        self, get_sources: Callable[[Any], Sequence[Ref]], scratch: Any, step_count: Any
    ) -> None:
        """Starts the copies that fill every slot.

        Args:
            get_sources: Maps a step to its GMEM slices, one per buffer.
            scratch: The kernel's references for the result of `allocate_scratch`.
            step_count: The number of steps to load.
        """
        self._get_sources = get_sources
        self._buffers, self._load_barriers = scratch
        self._step_count = step_count
        self._slot_count = self._buffers[0].shape[0]
        pl.loop(0, self._slot_count)(self._prefetch_step)

    @staticmethod
    def allocate_scratch(
        slot_count: int, *shapes: Sequence[int], swizzle_elements: int, is_window: bool = False
    ) -> Any:
        """Returns scratch types: a buffer of `slot_count` tiles per shape, and their barriers."""
        buffers = [
            allocate_smem_tile((slot_count, *shape), swizzle_elements, is_window)
            for shape in shapes
        ]
        return buffers, plgpu.Barrier(num_arrivals=len(shapes), num_barriers=slot_count)

    def acquire_slot(self, step: Any) -> list[Ref]:
        """Waits for the copies of `step` and returns its tiles as matrices, one per buffer."""
        slot = lax.rem(step, self._slot_count)
        plgpu.barrier_wait(self._load_barriers.at[slot])
        return [reshape_to_matrix(buffer.at[slot]) for buffer in self._buffers]

    def release_slot(self, step: Any) -> None:
        """Starts refilling the slot of `step`. It must have no pending reads."""
        self._prefetch_step(step + self._slot_count)

    def _prefetch_step(self, step: Any) -> None:
        @pl.when(step < self._step_count)
        def _() -> None:
            slot = lax.rem(step, self._slot_count)
            destinations = (buffer.at[slot] for buffer in self._buffers)
            barrier = self._load_barriers.at[slot]
            copy_to_smem(barrier, *zip(self._get_sources(step), destinations, strict=True))
