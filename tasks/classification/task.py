"""The classification task: its loss, metrics, reports and predictions."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.errors import UserError, escape_unprintable
from swin_jax.inputs import imagenet
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.transforms import on_device
from swin_jax.models import inspection
from swin_jax.models.numerics import resolve_compute_dtype
from swin_jax.models.parameters import Params
from swin_jax.pretrained.weights import Weights
from swin_jax.tasks import fonts
from swin_jax.tasks.classification import transforms, visualization
from swin_jax.tasks.fixed_size import FixedSizeTask
from swin_jax.tasks.task import PER_CLASS_FILE, Batch, Prediction
from swin_jax.training import hosts, peak_flops
from swin_jax.training.metrics import EvaluationResult
from swin_jax.training.step import LossOutput


class Classification(FixedSizeTask):
    report_files: ClassVar = (PER_CLASS_FILE, visualization.CONFUSION_MATRIX_FILE)
    prediction_files: ClassVar = (visualization.CONTACT_SHEET_FILE,)

    @classmethod
    def infer_settings(
        cls, config: ConfigDict, settings: Mapping[str, Any], dataset: Dataset
    ) -> dict[str, Any]:
        accumulation = config.accumulation or 1
        if transforms.is_mixing_enabled(config.augment) and config.batch_size // accumulation % 2:
            divisor = f" over accumulation {accumulation}" if accumulation > 1 else ""
            raise UserError(
                f"batch_size {config.batch_size}{divisor} is odd,"
                " but mixup and cutmix need pairs of images"
            )
        if len(dataset.class_names) < 2:
            raise UserError(
                f"{dataset.name} has only the class {dataset.class_names[0]!r}: set data.source to"
                " the directory that holds train/ or the class directories"
            )
        return {}

    @classmethod
    def check_data(
        cls,
        config: ConfigDict,
        class_names: Sequence[str],
        train_dataset: Dataset | None,
        eval_dataset: Dataset | None,
    ) -> None:
        if eval_dataset:
            eval_dataset.with_classes(class_names)  # rejects classes that the model lacks

    @classmethod
    def prepare_eval_weights(cls, weights: Weights, dataset: Dataset) -> Weights:
        """As the authors do, scores a 22k head on ImageNet-1k among those 1,000 classes only."""
        synsets = imagenet.load_synsets_1k()
        has_22k_head = len(weights.class_names) == imagenet.NUM_CLASSES_22K
        if has_22k_head and set(dataset.class_names) <= set(synsets):
            remapped = weights.remap_classifier(synsets)
            if remapped.params["head.kernel"].any():
                return remapped
        return super().prepare_eval_weights(weights, dataset)

    def initialize_params(self, weights: Weights | None) -> Params:
        """Keeps the head's row for each class that a pretrained classifier has by name."""
        if weights is None or weights.head != self.spec.head:
            return super().initialize_params(weights)
        weights = weights.assign_class_names(self.class_names).remap_classifier(self.class_names)
        return weights.adapt_to_model(self.spec).params

    def create_train_transform(self, dataset: Dataset) -> transforms.TrainTransform:
        return transforms.TrainTransform(self.preprocessing, self.config.augment)

    def requires_example_pairs(self) -> bool:
        return transforms.is_mixing_enabled(self.config.augment)

    def list_loss_terms(self) -> list[str]:
        return ["cross_entropy"]

    def compute_loss(self, params: Params, batch: Batch, keys: jax.Array) -> LossOutput:
        config = self.config
        erase_keys, drop_path_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        images, targets = on_device.augment_batch(
            batch, self.preprocessing, len(self.class_names), erase_keys
        )
        model = self.build_model(params)
        logits = model(images, None if config.head_only else drop_path_keys, config.remat)
        targets = optax.smooth_labels(targets, config.label_smoothing)
        loss = optax.softmax_cross_entropy(logits, targets).mean()
        return LossOutput(loss, terms={"cross_entropy": loss})

    def estimate_peak_throughput(self) -> float | None:
        flops_per_second = peak_flops.get_peak_flops(resolve_compute_dtype(self.config.dtype))
        if not flops_per_second or self.config.head_only or self.config.frozen_stages:
            return None
        return flops_per_second / (3 * self.count_forward_flops())

    def count_forward_flops(self) -> int:
        """Returns the multiplications and additions in the matmuls for one image."""
        return 2 * inspection.summary(self.build_model(self.abstract_params)).total.multiply_adds

    def compute_example_metrics(self, params: Params, batch: Batch) -> dict[str, jax.Array]:
        logits, top_classes = self._rank_classes(params, batch)
        labels = batch["label"]
        # Two indices per image, where a confusion matrix of 22k classes would take gigabytes.
        return {
            "label": labels,
            "prediction": top_classes[:, 0],
            "top5": (top_classes == labels[:, None]).any(axis=1),
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        }

    def aggregate_metrics(self, columns: Mapping[str, np.ndarray]) -> EvaluationResult:
        labels = columns["label"]
        is_correct = labels == columns["prediction"]
        metrics = {
            "top1": float(is_correct.mean()),
            "top5": float(columns["top5"].mean()),
            "loss": float(columns["loss"].mean(dtype=np.float64)),
        }
        counts = np.bincount(labels, minlength=len(self.class_names)).tolist()
        correct_counts = np.bincount(labels[is_correct], minlength=len(counts)).tolist()
        per_class = [
            {
                "class": name,
                "label": imagenet.get_display_name(name),
                "count": count,
                "correct": correct,
                "accuracy": correct / count,
            }
            for name, count, correct in zip(self.class_names, counts, correct_counts, strict=True)
            if count
        ]
        return EvaluationResult(metrics, per_class, report_data=(labels, columns["prediction"]))

    def describe_sample(self, row: Mapping[str, np.ndarray]) -> list[str]:
        def get_name(index: int) -> str:
            name = imagenet.get_display_name(self.class_names[index])
            return fonts.get_drawable_name(name, f"class {index}")

        return [f"{key}: {get_name(int(row[key]))}" for key in ("prediction", "label")]

    def write_report(self, result: EvaluationResult, directory: Path, title: str) -> list[Path]:
        """Also draws the confusion matrix."""
        paths = super().write_report(result, directory, title)
        labels, predictions = result.report_data
        names = [imagenet.get_display_name(name) for name in self.class_names]
        with storage.stage_directory(directory) as local_directory:
            visualization.save_confusion_matrix(labels, predictions, names, local_directory, title)
        return [*paths, directory / visualization.CONFUSION_MATRIX_FILE]

    def forward(self, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Returns the five most probable classes and their probabilities, both (batch, 5)."""
        logits, top_classes = self._rank_classes(params, batch)
        return top_classes, jnp.take_along_axis(jax.nn.softmax(logits), top_classes, axis=1)

    def create_prediction(self, outputs: tuple[np.ndarray, np.ndarray]) -> Prediction:
        classes, scores = outputs
        labels = [imagenet.get_display_name(self.class_names[index]) for index in classes]
        return {"classes": classes.tolist(), "labels": labels, "scores": scores.tolist()}

    def predict_local_files(
        self, params: Params, paths: Sequence[str], directory: Path | None
    ) -> Iterator[tuple[int, Prediction | UserError]]:
        """Also draws a contact sheet of the primary host's first images."""
        has_sheet = directory is not None and hosts.is_primary_process()
        tiles: list[tuple[Any, Prediction]] = []
        readable_count = len(paths)
        for index, pixels, result in self.run_inference(params, paths):
            readable_count -= isinstance(result, UserError)
            has_space = has_sheet and len(tiles) < visualization.MAX_CONTACT_SHEET_IMAGES
            if has_space and not isinstance(result, UserError):
                prediction = {"image": paths[index], **result}
                tiles.append((visualization.create_thumbnail(pixels), prediction))
            yield index, result
        if directory and tiles:
            visualization.save_contact_sheet(tiles, readable_count, directory)

    def format_table_row(self, prediction: Prediction) -> str:
        top_three = zip(prediction["labels"][:3], prediction["scores"], strict=False)
        cells = (f"{score:6.1%} {escape_unprintable(label)[:28]:<28}" for label, score in top_three)
        return " ".join(cells).rstrip()

    def _rank_classes(self, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Returns the logits, and the indices of the five largest."""
        images = on_device.normalize_images(batch["image"], self.preprocessing)
        logits = self.build_model(params)(images)
        return logits, jax.lax.top_k(logits, min(5, len(self.class_names)))[1]
