"""The registered optimizers in real runs, and the parameters that they decay."""

import shutil

import jax
import numpy as np
import pytest

from helpers import create_task, create_tiny_config, read_checkpoint_bytes, read_metric
from swin_jax.errors import UserError
from swin_jax.train import train_and_evaluate
from swin_jax.training.optimizers import OPTIMIZERS, create_optimizer
from swin_jax.training.schedules import create_schedule

SINGLE_BLOCK = {"model.depths": (1,), "model.heads": (2,), "data.eval_split": ""}


@pytest.mark.parametrize("name", ["sgd", "lamb", "lion", "muon"])
def test_optimizer_resumes_bit_for_bit(name, tmp_path):
    config = create_tiny_config("digits", optimizer=name, **SINGLE_BLOCK)
    train_and_evaluate(config, tmp_path)
    expected_arrays = read_checkpoint_bytes(tmp_path)
    expected_losses = read_metric(tmp_path, "train/loss")
    assert expected_arrays != read_checkpoint_bytes(tmp_path, 3)
    shutil.rmtree(tmp_path / "checkpoints" / "6")
    train_and_evaluate(config, tmp_path)
    assert read_checkpoint_bytes(tmp_path) == expected_arrays
    assert read_metric(tmp_path, "train/loss") == expected_losses


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_zero_gradients_decay_only_the_kernels(name):
    config = create_tiny_config(optimizer=name, **SINGLE_BLOCK)
    task = create_task(config, ["a", "b"])
    params = {key: np.ones(value.shape, np.float32) for key, value in task.abstract_params.items()}
    transformation = create_optimizer(task.config, task.parameter_infos, 10).transformation
    grads = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(transformation.update)(grads, transformation.init(params), params)
    decayed_names = {key for key, update in updates.items() if (update < 0).all()}
    assert decayed_names == {key for key in params if key.endswith(".kernel")}
    assert not any(updates[key].any() for key in params.keys() - decayed_names)


def test_unknown_optimizer_is_rejected_before_the_workdir_is_created(tmp_path):
    with pytest.raises(UserError, match=r"one of adamw, sgd, lamb, lion, muon.*not 'adam'"):
        train_and_evaluate(create_tiny_config(optimizer="adam"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_rate_drops_that_round_to_one_step_both_apply():
    config = create_tiny_config(schedule="steps", rate_drops=(0.5, 0.52), warmup_steps=0)
    rates = [float(create_schedule(config, 10)(step)) for step in (4, 5, 9)]
    assert rates == pytest.approx([1e-3, 1e-5, 1e-5])
