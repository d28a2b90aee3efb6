"""Evaluation results, the records of metrics.jsonl, and the ranking of checkpoints."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

MetricsRecord = dict[str, Any]  # a line of metrics.jsonl


@dataclasses.dataclass(frozen=True)
class EvaluationResult:
    """The outcome of evaluating on one dataset.

    Attributes:
        metrics: The scalars to log, without the prefix "eval/".
        per_class: The lines of per_class.jsonl, if the task has that report.
        json_files: The content of further reports, by file name.
        report_data: Anything else that the task's `write_report` needs.
        unreadable_count: The images that were skipped.
        samples: Pillow images of some predictions, for TensorBoard.
    """

    metrics: dict[str, float]
    per_class: list[dict[str, Any]] | None = None
    json_files: dict[str, Any] = dataclasses.field(default_factory=dict)
    report_data: Any = None
    unreadable_count: int = 0
    samples: Sequence[Any] = ()

    def get_scalars(self, prefix: str) -> dict[str, float]:
        """Returns the metrics as Python numbers, under keys of the form "PREFIX/NAME"."""
        unreadable = {"unreadable": self.unreadable_count} if self.unreadable_count else {}
        values = self.metrics | unreadable
        return {f"{prefix}/{name}": np.asarray(value).item() for name, value in values.items()}


class BestMetric(NamedTuple):
    """The metric that ranks checkpoints. A lower eval/loss breaks a tie."""

    name: str  # such as "eval/top1"
    mode: str  # "max" or "min"

    def get_rank(self, record: MetricsRecord) -> tuple[float, float] | None:
        """Returns a key that is larger for a better `record`, or None if it has no finite score."""
        score, loss = record.get(self.name), record.get("eval/loss", 0)
        if score is None or loss is None:
            return None
        return score if self.mode == "max" else -score, -loss

    def select_best_step(self, scores: Mapping[int, MetricsRecord]) -> int | None:
        """Returns the best of the steps that were scored on the same data as the latest one."""
        latest_data = scores[max(scores)]["data"] if scores else None
        ranked_steps = [
            (rank, step)
            for step, record in scores.items()
            if record["data"] == latest_data and (rank := self.get_rank(record))
        ]
        return max(ranked_steps)[1] if ranked_steps else None

    def count_rounds_since_best(
        self, scores: Mapping[int, MetricsRecord], evaluations: Sequence[MetricsRecord]
    ) -> int:
        """Returns how many of the logged `evaluations` came after the best score was first reached.

        `scores` are those of the kept checkpoints. Unlike the log, they follow a change of data.
        """
        if (best_step := self.select_best_step(scores)) is None:
            return len(evaluations)
        best_rank = self.get_rank(scores[best_step])
        tied_steps = [entry["step"] for entry in evaluations if self.get_rank(entry) == best_rank]
        first_best_step = min([best_step, *tied_steps])
        return sum(entry["step"] > first_best_step for entry in evaluations)


def create_record(step: int, values: Mapping[str, Any]) -> MetricsRecord:
    """Returns a line of metrics.jsonl. JSON has no NaN, so a non-finite number becomes null."""
    return {"step": step} | {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def select_evaluation_records(records: Iterable[MetricsRecord]) -> list[MetricsRecord]:
    """Returns the evaluations that ran during training, and not those of --mode=eval."""
    return [record for record in records if "eval/count" in record and "weights" not in record]


def format_metrics(values: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4f}"
        for name, value in values.items()
    )
