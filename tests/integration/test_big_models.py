"""FSDP, gradient accumulation and remat, compared with the baseline step of the full recipe."""

import functools
import re

import jax
import numpy as np
import pytest

from helpers import (
    compute_relative_error,
    create_loader,
    create_random_params,
    create_task,
    create_tiny_config,
    open_training_splits,
)
from swin_jax import input_pipeline
from swin_jax.training.mesh import create_mesh, put_on_devices
from swin_jax.training.step import create_step_inputs_fn
from swin_jax.training_setup import StepBuilder

pytestmark = pytest.mark.usefixtures("fast_compile")

STEP_OPTIONS = {"fsdp": True, "accumulation": 4, "remat": True, "deterministic": True}


@functools.cache
def run_two_steps(**overrides):
    """Returns the train state after two steps, and the compiled step function."""
    config = create_tiny_config(
        "digits", batch_size=64, ema_decay=0.5, **{"model.width": 16}, **overrides
    )
    mesh = create_mesh()
    dataset, _ = open_training_splits(config)
    task = create_task(config, dataset.class_names)
    builder = StepBuilder(task, mesh, total_steps=2)
    compute_step_inputs = create_step_inputs_fn(lambda _: 1e-3, mesh)
    state = builder.create_state(create_random_params(task.abstract_params))
    state = put_on_devices(state, mesh, config.fsdp)
    loader = create_loader(config, dataset)
    batches = list(input_pipeline.create_train_iterator(loader, mesh, range(2)))
    step = builder.create_step().lower(state, batches[0], compute_step_inputs(state.step)).compile()
    for batch in batches:
        state = step(state, batch, compute_step_inputs(state.step))
    return state, step


def compute_max_state_error(actual, expected):
    """Returns the maximum relative error of the loss, gradient norm, params, EMA and moments."""
    actual, expected = jax.device_get((actual, expected))
    for state in (actual, expected):
        del state.totals["skipped"], state.totals["most_unreadable"]
        # Softmax is invariant to the key bias, so its gradient is rounding noise, which Adam
        # normalizes to a full-size update. Compare only the query and value biases.
        for params in (state.params, state.ema):
            for name in [name for name in params if name.endswith("qkv.bias")]:
                params[name] = params[name].reshape(3, -1)[::2]
    states = (
        state._replace(skipped_in_a_row=None, unreadable=None) for state in (actual, expected)
    )
    return np.max(jax.tree.leaves(jax.tree.map(compute_relative_error, *states)))


@pytest.mark.parametrize(
    "names", [["fsdp"], ["accumulation"], ["remat"], list(STEP_OPTIONS)], ids=str
)
def test_train_step_with_options_matches_baseline(names):
    state, _ = run_two_steps(**{name: STEP_OPTIONS[name] for name in names})
    error = compute_max_state_error(state, run_two_steps()[0])
    print(f"{names}: {error:.1e}")
    assert error < 1e-5


def test_fsdp_stores_at_most_20_percent_of_state_on_each_of_eight_devices():
    arrays = jax.tree.leaves(run_two_steps(fsdp=True)[0])
    bytes_per_device = sum(
        np.array([shard.data.nbytes for shard in array.addressable_shards]) for array in arrays
    )
    fractions = bytes_per_device / sum(array.nbytes for array in arrays)
    print(fractions)
    assert len(fractions) == 8
    assert fractions.max() <= 0.2


@pytest.mark.parametrize(("name", "max_fraction"), [("accumulation", 0.5), ("remat", 0.9)])
def test_option_reduces_temporary_memory_without_resharding_examples(name, max_fraction):
    _, baseline_step = run_two_steps()
    _, step = run_two_steps(**{name: STEP_OPTIONS[name]})
    baseline_bytes = baseline_step.memory_analysis().temp_size_in_bytes
    assert step.memory_analysis().temp_size_in_bytes < max_fraction * baseline_bytes
    collectives = re.findall(r" (all-\w+|collective-\w+)[\w-]*\(", step.as_text())
    assert set(collectives) == {"all-reduce"}
