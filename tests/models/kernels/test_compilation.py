"""Compiles steps and fused kernels ahead of time for H100s. Requires jax[cuda13], but no GPU."""

import re
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from helpers import REPOSITORY_ROOT
from swin_jax.models import Architecture
from swin_jax.models.kernels import attention, dispatch, large_attention, trial
from swin_jax.models.kernels.scores import Operands
from swin_jax.models.windows import Windows
from swin_jax.training import accumulation
from swin_jax.training.mesh import bind_mesh, get_batch_sharding, get_replicated_sharding

sys.path.insert(0, str(REPOSITORY_ROOT / "benchmarks"))
import h100_cost
from benchmark_step import BenchmarkStep, create_benchmark_config

KERNEL_NAMES = {"fused_matmul"} | {
    f"{layer}_{direction}"
    for layer in ("norm", "attention", "mlp")
    for direction in ("forward", "backward")
}


def get_launch_names(module):
    return {name for name, _ in h100_cost.iterate_kernel_launches(module)}


def find_collectives(hlo_text):
    """Returns (HLO operation, JAX `op_name`) for each collective in `hlo_text`."""
    pattern = r" (all-[a-z]+|collective-[a-z]+|reduce-scatter)[\w-]*\((?:.*op_name=\"(.*?)\")?"
    return re.findall(pattern, hlo_text)


def test_train_step_compiles_all_kernels_and_all_reduces_only_gradients():
    overrides = {"model.width": 192, "model.depths": (1, 2), "model.heads": (6, 12)}
    config = create_benchmark_config(
        "swin_t", 64, dtype="bfloat16", image_size=96, remat=True, **overrides
    )
    step = BenchmarkStep(config, "train", "fused", h100_cost.create_h100_mesh(4))
    hlo_text = step.compile_step().as_text()
    module = h100_cost.parse_hlo(hlo_text)

    assert get_launch_names(module) >= KERNEL_NAMES
    collectives = re.findall(r" (all-[a-z]+|collective|reduce-scatter)[\w-]*\(", hlo_text)
    assert set(collectives) == {"all-reduce"}
    reduced_bytes = sum(
        module["ENTRY"][operand].size
        for instruction in module["ENTRY"].values()
        if instruction.operation in ("all-reduce", "all-reduce-start")
        for operand in instruction.operands
    )
    parameter_count = sum(array.size for array in step.task.abstract_params.values())
    assert reduced_bytes < 1.01 * 4 * parameter_count


@pytest.mark.parametrize(
    ("window_size", "is_cosine"), [(8, True), (12, False), (16, True), (24, True)]
)
def test_attention_compiles_without_register_spills(window_size, is_cosine, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    windows = Windows.fit(48, 48, window_size, shifted=True)
    kernels = attention if window_size == 8 else large_attention
    sharding = jax.NamedSharding(h100_cost.create_h100_mesh(), jax.P())

    def create_abstract_array(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def run_forward_and_backward(x, layer, operands):
        out, residuals = kernels.run_forward(x, layer, operands, windows, training=True)
        return kernels.run_backward(residuals, operands, windows, out)

    x = create_abstract_array(8 * 48**2, 128, dtype="bfloat16")
    layer = {"kernel": create_abstract_array(128, 384), "bias": create_abstract_array(384)}
    operands = Operands(
        bias=create_abstract_array(4, window_size**2, window_size**2),
        drop_path_scale=create_abstract_array(8),
        query_scale=create_abstract_array(4) if is_cosine else None,
    )
    jax.jit(run_forward_and_backward).lower(x, layer, operands).compile()
    spilled_bytes = re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))
    assert spilled_bytes == ["0"] * (2 if window_size == 8 else 3)


def test_post_norm_block_compiles_with_fused_layers_on_two_devices():
    architecture = Architecture(96, (1,), (3,), window=12, mixer="cosine", post_norm=True)
    graph, weights = trial._create_block(architecture, 0, True, "bfloat16", "fused")
    mesh = h100_cost.create_h100_mesh(2)

    def compute_loss(weights, x):
        return jnp.square(nnx.merge(graph, weights)(x)).sum()

    gradient_fn = jax.jit(
        bind_mesh(mesh, jax.grad(compute_loss, (0, 1))),
        in_shardings=(get_replicated_sharding(mesh), get_batch_sharding(mesh)),
        compiler_options=dispatch.get_backend_options("fused"),
    )
    arguments = jax.eval_shape(lambda: (weights, jnp.zeros((4, 24, 24, 96), jnp.bfloat16)))
    module = h100_cost.parse_hlo(gradient_fn.lower(*arguments).compile().as_text())
    assert get_launch_names(module) >= {
        *(f"large_attention_{name}" for name in ("forward", "query_backward", "key_backward")),
        *("norm_forward", "norm_backward", "mlp_forward", "mlp_backward"),
    }


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_detector_has_no_collectives_in_proposals_sampling_or_nms(mode):
    overrides = {"model.width": 32, "model.depths": (1,) * 4, "model.heads": (1,) * 4}
    overrides |= {"detection.width": 16, "detection.proposals": 100, "detection.samples": 32}
    config = create_benchmark_config(
        "mask_rcnn_swin_t", 8, dtype="bfloat16", image_size=64, **overrides
    )
    step = BenchmarkStep(config, mode, "plain", h100_cost.create_h100_mesh(4))
    hlo_text = step.compile_step().as_text()
    collectives = find_collectives(hlo_text)
    assert "top_k" in hlo_text
    assert "while/body" in hlo_text
    expected_operations = {"all-reduce"} if mode == "train" else set()
    assert {operation for operation, _ in collectives} == expected_operations
    assert not [name for _, name in collectives if re.search("top_k|while|shard_map", name)]


@pytest.mark.parametrize(
    ("batch_size", "overrides"),
    [
        (8192, {"model.depths": (1,), "model.heads": (4,)}),
        pytest.param(1024, {}, marks=pytest.mark.long),
    ],
    ids=["one block", "recipe"],
)
def test_select_accumulation_fits_swin_b_on_one_h100(batch_size, overrides):
    required_bytes = {}

    def compile_step(microbatch_count):
        config = create_benchmark_config(
            "swin_b", batch_size, dtype="bfloat16", accumulation=microbatch_count, **overrides
        )
        step = BenchmarkStep(config, "train", "fused", h100_cost.create_h100_mesh()).compile_step()
        required_bytes[microbatch_count] = sum(accumulation.get_required_bytes(step))
        return step

    memory_limit = int(0.75 * 84_942_979_072)  # the fraction that JAX allocates by default
    candidates = accumulation.list_candidates(batch_size, 1, mixes_pairs=True)
    selected = accumulation.select_accumulation(compile_step, candidates, memory_limit)
    print(required_bytes)
    assert selected.accumulation == 2
    assert required_bytes[2] < memory_limit < 80e9 < required_bytes[1]
