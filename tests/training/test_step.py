"""Tests for the training step: EMA, non-finite gradients, RNG keys and collectives."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import (
    create_loader,
    create_random_params,
    create_task,
    create_tiny_config,
    open_training_splits,
)
from swin_jax import input_pipeline
from swin_jax.models.parameters import ParameterInfo
from swin_jax.training.mesh import create_mesh, get_replicated_sharding
from swin_jax.training.optimizers import create_optimizer
from swin_jax.training.step import (
    LossOutput,
    StepOptions,
    create_step_inputs_fn,
    create_train_state,
    make_train_step,
)
from swin_jax.training_setup import StepBuilder


def create_constant_rate_optimizer(params, learning_rate):
    """Returns the default optimizer for `params`, with a constant `learning_rate`."""
    infos = {
        name: ParameterInfo(
            array.shape, layers_from_head=0, stage=None, is_head=False, no_weight_decay=False
        )
        for name, array in params.items()
    }
    optimizer = create_optimizer(create_tiny_config(), infos, total_steps=100)
    return optimizer._replace(schedule=lambda _: learning_rate)


def create_step_fn(compute_loss, optimizer, seed=0, **options):
    """Returns `step(state, batch)`, which computes its own `StepInputs`."""
    mesh = create_mesh(8)
    step = make_train_step(compute_loss, optimizer, mesh, StepOptions(**options))
    compute_step_inputs = create_step_inputs_fn(optimizer.schedule, mesh, seed)
    return lambda state, batch: step(state, batch, compute_step_inputs(state.step))


@pytest.fixture
def linear_problem():
    """Returns `step(state, x)` for the loss `w @ x`, and the initial state."""

    def compute_loss(params, batch, keys):
        return LossOutput((params["w"] * batch["x"]).sum())

    mesh = create_mesh(8)
    params = {"w": jnp.ones(8)}
    optimizer = create_constant_rate_optimizer(params, 0.1)
    step = create_step_fn(compute_loss, optimizer, ema_decay=0.9)
    initial_state = jax.device_put(
        create_train_state(params, optimizer, has_ema=True), get_replicated_sharding(mesh)
    )
    return lambda state, x: step(state, {"x": x}), initial_state


def test_ema_averages_updated_params(linear_problem):
    step, state = linear_problem
    # With a constant gradient, each Adam update equals the learning rate: 1, 0.9, 0.8.
    for _ in range(2):
        state = step(state, np.ones(8, np.float32))
    np.testing.assert_allclose(state.params["w"], 0.8, rtol=1e-5)
    np.testing.assert_allclose(state.ema["w"], 0.9 * (0.9 * 1 + 0.1 * 0.9) + 0.1 * 0.8, rtol=1e-5)


@pytest.mark.parametrize("non_finite_value", [np.nan, np.inf])
def test_non_finite_step_preserves_params_optimizer_and_ema(linear_problem, non_finite_value):
    step, state = linear_problem
    state = step(state, np.ones(8, np.float32))
    before = jax.tree.map(np.array, state)
    after = jax.device_get(step(state, np.float32([1] * 7 + [non_finite_value])))
    for field in ("params", "optimizer", "ema"):
        jax.tree.map(np.testing.assert_array_equal, getattr(after, field), getattr(before, field))
    assert after.step == 2
    assert after.totals == before.totals | {"skipped": 1}


def test_consecutive_skip_count_resets_below_limit_and_persists_at_limit(linear_problem):
    step, state = linear_problem
    skip_counts = []
    for value in [np.nan] * 19 + [1] + [np.nan] * 20 + [1]:
        state = step(state, np.full(8, value, np.float32))
        skip_counts.append(int(state.skipped_in_a_row))
    assert skip_counts == [*range(1, 20), 0, *range(1, 21), 20]


def test_grad_norm_covers_arrays_of_equal_and_different_shapes():
    rng = np.random.default_rng(0)
    shapes = [(), (3,), (3,), (2, 3), (3, 2), (2, 3), (1, 3)]
    params = {str(i): rng.standard_normal(shape, np.float32) for i, shape in enumerate(shapes)}

    def compute_loss(params, batch, keys):  # the gradient equals `params`
        return LossOutput(sum((array**2).sum() for array in params.values()) / 2)

    optimizer = create_constant_rate_optimizer(params, 0.0)
    step = create_step_fn(compute_loss, optimizer)
    totals = step(create_train_state(params, optimizer), {"x": np.ones(8)}).totals
    expected = np.linalg.norm(np.concatenate([array.ravel() for array in params.values()]))
    assert totals["grad_norm"] == pytest.approx(expected, rel=1e-6)


def test_rng_key_differs_per_step_and_seed():
    def compute_loss(params, batch, keys):
        return LossOutput(jax.random.uniform(keys[0]) + params["w"])

    optimizer = create_constant_rate_optimizer({"w": jnp.zeros(())}, 0.0)
    random_losses = set()
    for seed in (0, 1):
        step = create_step_fn(compute_loss, optimizer, seed)
        for step_index in range(3):
            state = create_train_state({"w": jnp.zeros(())}, optimizer)
            state = state._replace(step=jnp.int32(step_index))
            random_losses.add(float(step(state, {"x": np.ones(8)}).totals["loss"]))
    assert len(random_losses) == 6


@pytest.mark.parametrize("drop_path", [0.0, 0.5])
def test_loss_is_stochastic_only_with_drop_path(drop_path):
    task = create_task(create_tiny_config(**{"model.drop_path": drop_path}), "ab")
    pixels = np.random.default_rng(0).integers(256, size=(8, 16, 16, 3), dtype=np.uint8)
    batch = {"image": pixels, "label": np.zeros(8, int)}
    compute_loss = jax.jit(task.compute_loss)
    first_loss, second_loss = (
        compute_loss(create_random_params(task.abstract_params), batch, keys).loss
        for keys in jax.random.split(jax.random.key(0), (2, 8))
    )
    assert (first_loss != second_loss) == bool(drop_path)


def test_train_step_donates_state_and_uses_only_all_reduce(photo_directory):
    config = create_tiny_config(photo_directory)
    mesh = create_mesh(16)
    dataset, _ = open_training_splits(config)
    task = create_task(config, dataset.class_names)
    (batch,) = input_pipeline.create_train_iterator(create_loader(config, dataset), mesh, range(1))
    builder = StepBuilder(task, mesh, config.steps)
    state = jax.device_put(
        builder.create_state(create_random_params(task.abstract_params)),
        get_replicated_sharding(mesh),
    )
    inputs = builder.compute_step_inputs(state.step)
    compiled = builder.create_step().lower(state, batch, inputs).compile()
    collectives = re.findall(
        r" (all-\w+|collective-\w+|reduce-scatter)[\w-]*\(", compiled.as_text()
    )
    assert set(collectives) == {"all-reduce"}
    with jax.transfer_guard("disallow"):
        compiled(state, batch, inputs)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
