"""Evaluation during training: scores checkpoints, keeps the best, and decides on early stopping."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from swin_jax.inputs.dataset import Dataset
from swin_jax.logging_setup import get_logger
from swin_jax.models.parameters import Params
from swin_jax.training import checkpoints, hosts
from swin_jax.training.checkpoints import CheckpointSaver
from swin_jax.training.logs import TrainingLogger
from swin_jax.training.mesh import put_on_devices
from swin_jax.training.metrics import (
    BestMetric,
    EvaluationResult,
    MetricsRecord,
    create_record,
    format_metrics,
)
from swin_jax.training.step import TrainState
from swin_jax.training.workdir import describe_data

logger = get_logger(__name__)

_SAMPLE_COUNT = 4


@dataclasses.dataclass(frozen=True)
class CheckpointScorer:
    """Every host must call each method.

    Attributes:
        evaluate: Takes parameters and the number of sample predictions to draw.
        write_report: Takes a result and its step. It runs on the primary host.
        data_id: From `hash_evaluation`. Only scores with the same one are compared.
        use_checkpoint: "best" or "newest": the checkpoint that the workdir's report is for.
    """

    evaluate: Callable[[Params, int], EvaluationResult]
    write_report: Callable[[EvaluationResult, int], Any]
    data_id: str
    best_metric: BestMetric
    use_checkpoint: str
    early_stopping_rounds: int | None
    total_steps: int

    def score_step(
        self,
        state: TrainState,
        step: int,
        log: TrainingLogger,
        saver: CheckpointSaver,
        save_checkpoint: Callable[[int, TrainState], None],
    ) -> None:
        """Evaluates `state`, and saves it if it is the best so far or the run stops early.

        It completes an evaluation that a kill has left logged but not stored, or the reverse.
        """
        is_logged = _is_logged(step, log)
        if is_logged and step in saver.scores:
            return
        with log.pause_timer():
            jax.block_until_ready(state)
            sample_count = _SAMPLE_COUNT if hosts.is_primary_process() else 0
            result = self.evaluate(state.ema or state.params, sample_count)
            metrics = result.get_scalars("eval")
            if state.ema:
                metrics |= self.evaluate(state.params, 0).get_scalars("eval_without_ema")
            if not is_logged:
                log.log_eval_metrics(step, metrics, result.samples)
            score = create_record(step, metrics) | {"data": self.data_id}
            scores = saver.scores | {step: score}
            is_best = self.best_metric.select_best_step(scores) == step
            is_last = step == self.total_steps or self.should_stop(step, log, scores)
            is_reported = is_best if self.use_checkpoint == "best" else is_last
            if is_reported and hosts.is_primary_process():
                self.write_report(result, step)
        if is_best or is_last:
            save_checkpoint(step, state)
        if step == saver.last_step:
            saver.record_score(score)

    def should_stop(
        self, step: int, log: TrainingLogger, scores: Mapping[int, MetricsRecord]
    ) -> bool:
        """Whether `step`'s evaluation completes `early_stopping_rounds` without improvement."""
        if not (self.early_stopping_rounds and _is_logged(step, log)):
            return False
        round_count = self.best_metric.count_rounds_since_best(scores, log.evaluations)
        return round_count >= self.early_stopping_rounds

    def rescore_checkpoints(self, saver: CheckpointSaver, mesh: Mesh) -> None:
        """Evaluates each checkpoint whose score is for other data, so that all are comparable."""
        stale_steps = [step for step, old in saver.scores.items() if old["data"] != self.data_id]
        results_by_step = {}
        for step in sorted(stale_steps):
            message = None
            with hosts.propagate_errors():
                try:
                    items = checkpoints.read_checkpoint(saver.workdir, step, weights_only=True)
                except checkpoints.CorruptCheckpointError as error:
                    message = str(error)
            if message := next(filter(None, hosts.all_gather_json(message)), None):
                logger.info(f"Not scoring step {step} again: {message}")
                continue
            (params,) = items.values()
            results_by_step[step] = self.evaluate(put_on_devices(params, mesh), 0)
            metrics = results_by_step[step].get_scalars("eval")
            logger.info(f"Step {step}, on the current evaluation data: {format_metrics(metrics)}")
            saver.record_score(create_record(step, metrics) | {"data": self.data_id})
        reported_step = saver.best_step if self.use_checkpoint == "best" else saver.last_step
        if reported_step and reported_step in results_by_step and hosts.is_primary_process():
            self.write_report(results_by_step[reported_step], reported_step)


def _is_logged(step: int, log: TrainingLogger) -> bool:
    return bool(log.evaluations) and log.evaluations[-1]["step"] == step


def hash_evaluation(dataset: Dataset, *settings: Any) -> str:
    """Returns a hash of the images and of the JSON `settings` that a score depends on."""
    data = describe_data(dataset) | {"name": None}  # the data may move
    text = json.dumps([data, *settings], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
