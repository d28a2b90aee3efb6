"""`best_metric` and `early_stopping_rounds`."""

import dataclasses
import shutil

import numpy as np
import pytest

from helpers import create_tiny_config, read_checkpoint_bytes, read_metric
from swin_jax import pretrained
from swin_jax.errors import UserError
from swin_jax.tasks.classification.task import Classification
from swin_jax.train import train_and_evaluate
from swin_jax.training.metrics import BestMetric
from swin_jax.training.workdir import Workdir

# The evaluations at steps 1 to 8. top1 is best at step 2, and the loss at step 5.
TOP1 = [0.5, 0.7, 0.6, 0.7, 0.6, 0.6, 0.6, 0.6]
LOSS = [2.0, 1.5, 1.4, 1.5, 1.0, 1.1, 1.2, 1.3]


@pytest.fixture
def run_training(monkeypatch, tmp_path):
    """Trains with the scores above, from the evaluation at `first_step` on."""
    aggregate_metrics = Classification.aggregate_metrics

    def train_with_scores(first_step=1, **overrides):
        scores = zip(TOP1[first_step - 1 :], LOSS[first_step - 1 :], strict=True)

        def return_next_scores(task, columns):
            top1, loss = next(scores)
            metrics = {"top1": top1, "loss": loss}
            return dataclasses.replace(aggregate_metrics(task, columns), metrics=metrics)

        monkeypatch.setattr(Classification, "aggregate_metrics", return_next_scores)
        overrides = {"steps": 8, "eval_every": 1, "checkpoint_every": 8} | overrides
        return train_and_evaluate(create_tiny_config("digits", **overrides), tmp_path)

    return train_with_scores


def test_best_metric_selects_the_kept_and_loaded_checkpoint(run_training, tmp_path):
    run_training(best_metric="eval/loss", keep_checkpoints=1, use_checkpoint="best")
    assert Workdir(tmp_path).list_checkpoint_steps() == [5, 8]
    assert pretrained.read_weights(tmp_path).step == 5
    run_training(keep_checkpoints=1, use_checkpoint="best")  # the same command without the flag
    assert Workdir(tmp_path).list_checkpoint_steps() == [5, 8]


def test_best_metric_that_evaluation_does_not_return_is_an_error(run_training):
    with pytest.raises(UserError, match="gives no eval/top5: set best_metric to one of eval/top1"):
        run_training(best_metric="top5", early_stopping_rounds=2)


def test_run_stops_after_rounds_without_improvement_and_stays_stopped(run_training, tmp_path):
    # Step 4 only ties step 2, so it is the second round without improvement.
    assert run_training(early_stopping_rounds=3)["step"] == 5
    assert Workdir(tmp_path).list_checkpoint_steps() == [2, 4, 5]
    assert (tmp_path / "confusion.png").exists()
    expected_arrays = read_checkpoint_bytes(tmp_path)

    shutil.rmtree(tmp_path / "checkpoints" / "5")  # as if killed before that save
    assert run_training(first_step=5, early_stopping_rounds=3)["step"] == 5
    assert run_training(first_step=6, early_stopping_rounds=3)["step"] == 5
    assert read_checkpoint_bytes(tmp_path) == expected_arrays
    assert [step for step, _ in read_metric(tmp_path, "eval/top1")] == [1, 2, 3, 4, 5]

    assert run_training(first_step=6, early_stopping_rounds=10)["step"] == 8


@pytest.mark.parametrize("mode", ["max", "min"])
def test_rounds_since_best_match_a_direct_count(mode):
    rng = np.random.default_rng(0)
    for _ in range(200):
        values = rng.integers(4, size=rng.integers(1, 9)).tolist()
        records = [{"step": step, "eval/x": x, "data": ""} for step, x in enumerate(values, 1)]
        scores = {record["step"]: record for record in records}
        expected = len(values) - 1 - (np.argmax if mode == "max" else np.argmin)(values)
        assert BestMetric("eval/x", mode).count_rounds_since_best(scores, records) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"best_metric": "miou"}, "one of top1, top5, loss for the task classification"),
        ({"early_stopping_rounds": 0}, "early_stopping_rounds must be above 0"),
        ({"early_stopping_rounds": 2, "data.eval_split": ""}, "needs data to evaluate on"),
    ],
)
def test_invalid_setting_is_rejected_before_the_workdir_is_created(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train_and_evaluate(create_tiny_config("digits", **overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()
