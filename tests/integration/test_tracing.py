"""Traces every config's train step, and lowers the largest for TPUs on an abstract mesh."""

import re
import sys

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType

from helpers import REPOSITORY_ROOT
from swin_jax import configs

sys.path.insert(0, str(REPOSITORY_ROOT / "benchmarks"))
from benchmark_step import BenchmarkStep, create_benchmark_config


def create_step(name, device_count, mode="train", **overrides):
    config = create_benchmark_config(name, 4 * device_count, dtype="bfloat16", **overrides)
    mesh = AbstractMesh((device_count,), ("data",), axis_types=(AxisType.Auto,))
    return BenchmarkStep(config, mode, "plain", mesh)


@pytest.mark.parametrize("name", configs.list_builtin_configs())
def test_traced_step_preserves_state_shapes_and_dtypes(name):
    step = create_step(name, 8)
    actual = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(step.trace_step().out_info)]
    expected = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(step.abstract_state)]
    assert actual == expected


@pytest.mark.parametrize(
    ("name", "device_count", "mode", "overrides"),
    [
        ("swin_b", 256, "train", {}),
        ("swin_b", 256, "train", {"fsdp": True, "accumulation": 2, "remat": True}),
        ("upernet_swin_t", 8, "train", {}),
        ("mask_rcnn_swin_t", 8, "train", {}),
        ("cascade_mask_rcnn_swin_t", 8, "train", {}),
        ("cascade_mask_rcnn_swin_t", 8, "infer", {}),
    ],
    ids=str,
)
def test_full_recipe_lowers_for_tpu(name, device_count, mode, overrides):
    lowered = (
        create_step(name, device_count, mode, **overrides)
        .trace_step()
        .lower(lowering_platforms=("tpu",))
    )
    program = lowered.as_text()
    assert f"mhlo.num_partitions = {device_count} " in program
    assert re.search(r"dot_general.*xbf16>", program)
    assert "callback" not in program
    assert not re.search(r"tensor<[^>]*\?", program)  # a dynamic shape
