"""The segmentation task: its data checks, loss and predictions."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from swin_jax.errors import UserError, escape_unprintable
from swin_jax.inputs.dataset import Dataset, is_same_class_list
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import Example
from swin_jax.inputs.sources.masks import IGNORE_INDEX
from swin_jax.inputs.transforms import on_device
from swin_jax.models import parameters
from swin_jax.models.ops.resampling import resize_bilinear
from swin_jax.models.parameters import Params
from swin_jax.pretrained.weights import Weights
from swin_jax.tasks.dense import OVERLAY_DIRECTORY, DenseTask, read_local_targets
from swin_jax.tasks.segmentation import metrics, tiling, transforms, visualization
from swin_jax.tasks.task import Batch, Prediction
from swin_jax.training import hosts
from swin_jax.training.inference import PostprocessFn
from swin_jax.training.metrics import EvaluationResult
from swin_jax.training.step import LossOutput

LOSS_WEIGHTS = {"decode": 1, "auxiliary": 0.4}
_LABEL_DIRECTORY = "labels"


class Segmentation(DenseTask):
    visualization_directories: ClassVar = (_LABEL_DIRECTORY, OVERLAY_DIRECTORY)

    @classmethod
    def infer_settings(
        cls, config: ConfigDict, settings: Mapping[str, Any], dataset: Dataset
    ) -> dict[str, Any]:
        if config.batch_size // (config.accumulation or 1) < 2:
            raise UserError("batch norm needs two images or more per microbatch: raise batch_size")
        return {"classes": len(dataset.class_names)}

    @classmethod
    def check_data(
        cls,
        config: ConfigDict,
        class_names: Sequence[str],
        train_dataset: Dataset | None,
        eval_dataset: Dataset | None,
    ) -> None:
        if train_dataset:
            super().check_data(config, class_names, None, eval_dataset)
        dataset = train_dataset or eval_dataset
        assert dataset
        local_classes = set()
        with hosts.propagate_errors():
            for mask in read_local_targets(dataset):
                local_classes.update(np.flatnonzero(np.bincount(mask.ravel() + 1)[1:]).tolist())
        if len(set().union(*hosts.all_gather_json(list(local_classes)))) < 2:
            raise UserError(
                f"the masks of {dataset.name} have fewer than two classes besides the void label"
                f" {config[config.task].void_label}: if that is the object, add"
                f" --config.{config.task}.void_label=-1"
            )

    @classmethod
    def prepare_eval_weights(cls, weights: Weights, dataset: Dataset) -> Weights:
        if not is_same_class_list(weights.class_names, dataset.class_names):
            raise UserError(
                f"the classes of {dataset.name} are not the {len(weights.class_names)} of"
                f" {weights.origin}, in order"
            )
        return super().prepare_eval_weights(weights, dataset)

    def create_train_transform(self, dataset: Dataset) -> transforms.TrainTransform:
        return transforms.TrainTransform(
            self.preprocessing,
            self.settings.scale_range,
            self.config.augment.flip,
            self.settings.jitter,
        )

    def list_loss_terms(self) -> list[str]:
        return ["decode", "auxiliary"] if self.settings.auxiliary_width else ["decode"]

    def compute_loss(self, params: Params, batch: Batch, keys: jax.Array) -> LossOutput:
        images = batch["image"]
        if "jitter" in batch:
            images = on_device.apply_color_jitter(images, batch["jitter"])
        images = on_device.normalize_padded_images(images, batch["size"], self.preprocessing)
        model = self.build_model(params)
        backbone_keys, head_keys = self.split_keys(keys)
        head_logits = model.head(
            model.features(images, backbone_keys, self.config.remat), head_keys
        )
        smoothing = self.config.label_smoothing
        terms = {
            name: LOSS_WEIGHTS[name] * _compute_cross_entropy(logits, batch["label"], smoothing)
            for name, logits in zip(self.list_loss_terms(), head_logits, strict=True)
        }
        loss = jnp.asarray(sum(terms.values()))
        return LossOutput(loss, terms, parameters.get_batch_stats(model))

    def create_inference_inputs(self, image: LazyImage) -> tuple[list[Example], PostprocessFn]:
        tiles, grids = tiling.create_tiles(image, self.preprocessing, self.settings)
        return tiles, functools.partial(tiling.merge_tile_logits, grids, image.size)

    def forward(self, params: Params, batch: Batch) -> jax.Array:
        """Returns logits at the first stage's resolution, (batch, rows, columns, classes)."""
        images = on_device.normalize_padded_images(
            batch["image"], batch["size"], self.preprocessing
        )
        return self.build_model(params).compute_coarse_logits(images)

    def compute_example_metrics(self, result: np.ndarray, target: np.ndarray) -> np.ndarray:
        return metrics.count_pixels(result, target, len(self.class_names))

    def aggregate_metrics(
        self, examples: Iterator[np.ndarray], dataset: Dataset
    ) -> EvaluationResult:
        local_counts = sum(examples, np.zeros((3, len(self.class_names)), np.int64))
        counts = np.sum(hosts.all_gather_json(local_counts.tolist()), axis=0)
        return metrics.compute_iou_metrics(counts, self.class_names)

    def create_prediction(
        self, result: np.ndarray, image: LazyImage, get_output_path: Callable[[str], Path] | None
    ) -> Prediction:
        fractions = np.bincount(result.ravel()) / result.size
        classes = np.argsort(-fractions, kind="stable")[: np.count_nonzero(fractions)].tolist()
        prediction = {
            "classes": classes,
            "labels": [self.class_names[index] for index in classes],
            "shares": fractions[classes].tolist(),
        }
        if get_output_path:
            first_label = int(self.settings.zero_is_void)
            label_path = get_output_path(_LABEL_DIRECTORY)
            visualization.save_label_map(result, first_label, len(self.class_names), label_path)
            overlay_path = get_output_path(OVERLAY_DIRECTORY)
            visualization.draw_segmentation(image, result, prediction, overlay_path)
        return prediction

    def format_table_row(self, prediction: Prediction) -> str:
        largest = zip(prediction["labels"][:4], prediction["shares"], strict=False)
        cells = (f"{area:4.0%} {escape_unprintable(name)[:18]:<18}" for name, area in largest)
        return " ".join(cells).rstrip()


def _compute_cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    """Returns the mean over all pixels of `labels`. As in mmsegmentation, void ones count as 0."""
    logits = resize_bilinear(logits, labels.shape[1:])
    targets = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    targets = optax.smooth_labels(targets, smoothing)
    losses = jax.nn.logsumexp(logits, axis=-1) - (logits * targets).sum(axis=-1)
    return jnp.where(labels == IGNORE_INDEX, 0, losses).mean()
