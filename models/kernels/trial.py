"""Validates a back end against the plain model, and times it, on this process's first device."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from swin_jax.models.kernels.dispatch import get_backend_options
from swin_jax.models.numerics import upcast_to_float32
from swin_jax.models.swin import Block
from swin_jax.models.variants import Architecture

# Twice a correct kernel's relative error in bfloat16. A wrong index or mask gives ten times more.
_TOLERANCE = 0.02
_VALIDATION_ELEMENT_COUNT = 4_000_000  # large enough that every kernel reuses its buffers
_FAST_COMPILE_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
# Enough to saturate a GPU, in the memory that JAX leaves unallocated by default.
_MAX_TIMED_PIXELS = 32 * 224**2
_ROUND_COUNT = 5
_CALLS_PER_ROUND = 10


class Workload(NamedTuple):
    """What the back ends are timed on: each device's images, and whether there is a gradient."""

    batch_size: int = 128
    is_training: bool = True


class TrialResult(NamedTuple):
    """Why a back end is unusable, or else its seconds per image if it was timed."""

    error_message: str = ""
    seconds: float | None = None


def run_trial(kernels: str, architecture: Architecture, workload: Workload | None) -> TrialResult:
    """Validates `kernels` in bfloat16, and times them if there is a `workload`."""
    if kernels != "plain" and (error_message := _validate_kernels(kernels, architecture)):
        return TrialResult(error_message)
    if workload is None:
        return TrialResult()
    seconds = (_time_stage(kernels, architecture, stage, workload) for stage in architecture.stages)
    return TrialResult(seconds=sum(seconds))


def _time_stage(kernels: str, architecture: Architecture, stage: int, workload: Workload) -> float:
    """Returns the seconds per image of a stage's blocks, from the time of its first two."""
    depth = architecture.depths[stage]
    shifts = [False, architecture.shift][:depth]
    blocks = [
        _create_block(architecture, stage, shifted, "bfloat16", kernels) for shifted in shifts
    ]
    graphs, weights = zip(*blocks, strict=True)
    batch_size = min(workload.batch_size, math.ceil(_MAX_TIMED_PIXELS / architecture.image_size**2))
    resolution = architecture.get_stage_resolution(stage)
    shape = (batch_size, resolution, resolution, architecture.stage_width(stage))

    def apply_blocks(weights: Any, x: jax.Array) -> jax.Array:
        for graph, block_weights in zip(graphs, weights, strict=True):
            x = nnx.merge(graph, block_weights)(x)
        return x

    def differentiate_blocks(weights: Any, x: jax.Array) -> Any:
        output, vjp_fn = jax.vjp(apply_blocks, weights, x)
        return vjp_fn(output)

    function = differentiate_blocks if workload.is_training else apply_blocks
    # With sharded autotuning, this host would wait for hosts that have cached their timings.
    options = get_backend_options(kernels) | {"xla_gpu_shard_autotuning": False}
    step = jax.jit(function, compiler_options=options)
    x = np.random.default_rng(0).standard_normal(shape, np.float32).astype(jnp.bfloat16)
    arguments = jax.device_put((weights, x))

    def time_round() -> float:
        start_time = time.perf_counter()
        for _ in range(_CALLS_PER_ROUND):
            result = step(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start_time) / _CALLS_PER_ROUND

    seconds = min(time_round() for _ in range(_ROUND_COUNT))  # the first round compiles
    return seconds / batch_size * depth / len(blocks)


def _create_block(
    architecture: Architecture, stage: int, shifted: bool, dtype: str, kernels: str
) -> tuple[Any, Any]:
    """Returns a block's graph, and random weights that do not depend on `dtype` or `kernels`."""
    rng = np.random.default_rng(0)

    def create_block() -> Block:
        options: dict[str, Any] = {"dtype": jnp.dtype(dtype), "kernels": kernels}
        return Block(architecture, stage, shifted, rngs=nnx.Rngs(0), **options)

    def sample_weight(path: Any, abstract_weight: Any) -> np.ndarray:
        stddev = len(abstract_weight) ** -0.5 if path[-1].key == "kernel" else 0.5
        mean = 1 if path[-1].key == "scale" else 0
        return rng.standard_normal(abstract_weight.shape, np.float32) * stddev + mean

    graph, abstract_weights = nnx.split(nnx.eval_shape(create_block))
    return graph, jax.tree.map_with_path(sample_weight, nnx.to_pure_dict(abstract_weights))


def _validate_kernels(kernels: str, architecture: Architecture) -> str:
    """Tests a block of each stage, and returns a description of the first failure, or "".

    The test's feature map is smaller than the stage's, but needs the same window padding.
    """
    shifted_cases = [(stage, True) for stage in architecture.stages]
    for stage, shifted in [(0, False), *shifted_cases]:
        window = architecture.stage_window(stage)
        resolution = architecture.get_stage_resolution(stage)
        resolution = min(resolution, 2 * window + resolution % window)
        example_size = resolution**2 * architecture.stage_width(stage)
        batch_size = 8 * math.ceil(_VALIDATION_ELEMENT_COUNT / (8 * example_size))
        shape = batch_size, resolution, resolution
        relative_errors = compute_relative_errors(kernels, architecture, stage, shape, shifted)
        for name, relative_error in relative_errors.items():
            # The gradient of V2's logit scale is a few sums whose terms can nearly cancel. The
            # gradient of qkv already validates those terms.
            if not (relative_error < _TOLERANCE or name.endswith("logit_scale")):
                return f"has a relative error of {relative_error:.1%} in stage {stage}'s {name}"
    return ""


def compute_relative_errors(
    kernels: str,
    architecture: Architecture,
    stage: int,
    shape: tuple[int, int, int],
    shifted: bool = True,
) -> dict[str, float]:
    """Compares a random block in bfloat16 with the plain block in float32.

    Args:
        kernels: The back end of the bfloat16 block.
        architecture: The backbone that the block belongs to.
        stage: The block's stage.
        shape: The input's (batch, height, width).
        shifted: Whether the block shifts its windows.

    Returns:
        The relative L2 error of each output and gradient of the block and of its first norm.
    """

    def run_block(graph: Any, weights: Any, inputs: jax.Array) -> dict[str, Any]:
        x, d_output = inputs

        def run_forward_and_backward(
            layer_fn: Callable[[Block, jax.Array], jax.Array],
        ) -> dict[str, Any]:
            def apply_layer(weights: Any, x: jax.Array) -> jax.Array:
                return layer_fn(nnx.merge(graph, weights), x)

            training_output, vjp_fn = jax.vjp(apply_layer, weights, x)
            d_weights, d_x = vjp_fn(d_output)
            return {
                "output": apply_layer(weights, x),
                "training output": training_output,
                "gradient": d_weights | {"input": d_x},
            }

        norm = run_forward_and_backward(lambda block, x: block.norm1(x))
        norm["gradient"] = {name: norm["gradient"][name] for name in ("norm1", "input")}
        block = run_forward_and_backward(lambda block, x: block(x, jnp.asarray(drop_path_scales)))
        return {"block": block, "norm": norm}

    def compute_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
        return jnp.linalg.norm((actual - expected).ravel()) / jnp.linalg.norm(expected.ravel())

    def compare_blocks(weights: Any, inputs: jax.Array) -> Any:
        actual = run_block(bfloat16_graph, weights, inputs)
        expected = run_block(reference_graph, weights, upcast_to_float32(inputs))
        return jax.tree.map(compute_error, actual, expected)

    bfloat16_graph, weights = _create_block(architecture, stage, shifted, "bfloat16", kernels)
    reference_graph, _ = _create_block(architecture, stage, shifted, "float32", "plain")
    rng = np.random.default_rng(1)
    inputs = rng.standard_normal((2, *shape, architecture.stage_width(stage)), np.float32)
    drop_path_scales = rng.uniform(0.5, 1.5, (2, shape[0])).astype(np.float32)
    drop_path_scales[0, 1:2] = 0
    drop_path_scales[1, 2:3] = 0
    compare_fn = jax.jit(compare_blocks, compiler_options=_FAST_COMPILE_OPTIONS)
    relative_errors = compare_fn(weights, inputs.astype(jnp.bfloat16))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): float(value)
        for path, value in jax.tree.leaves_with_path(relative_errors)
    }
