"""Mean IoU and pixel accuracy, from integer pixel counts."""

import math
from collections.abc import Sequence

import numpy as np

from swin_jax.inputs.sources.masks import IGNORE_INDEX
from swin_jax.training.metrics import EvaluationResult


def count_pixels(predictions: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Returns (3, classes): the pixels labelled as each class, predicted as it, and both."""
    predictions = predictions[labels != IGNORE_INDEX]
    labels = labels[labels != IGNORE_INDEX]
    groups = labels, predictions, labels[labels == predictions]
    return np.stack([np.bincount(group, minlength=class_count) for group in groups])


def compute_iou_metrics(pixel_counts: np.ndarray, class_names: Sequence[str]) -> EvaluationResult:
    """Scores a sum of `count_pixels`. It omits classes that are neither present nor predicted."""
    label_counts, prediction_counts, correct_counts = pixel_counts.tolist()
    per_class = [
        {
            "class": name,
            "pixels": labelled,
            "iou": correct / (labelled + predicted - correct),
            "accuracy": correct / labelled if labelled else None,
        }
        for name, labelled, predicted, correct in zip(
            class_names, label_counts, prediction_counts, correct_counts, strict=True
        )
        if labelled or predicted
    ]
    metrics = {
        "miou": math.fsum(row["iou"] for row in per_class) / (len(per_class) or math.nan),
        "pixel_accuracy": sum(correct_counts) / (sum(label_counts) or math.nan),
    }
    return EvaluationResult(metrics, per_class)
