"""The detection task: its data checks, loss, metrics and predictions."""

import collections
import functools
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.errors import UserError, escape_unprintable
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import Example
from swin_jax.inputs.sources.coco.coco_json import Record
from swin_jax.inputs.transforms import on_device
from swin_jax.models import parameters
from swin_jax.models.heads.rcnn import Detections, DetectorSpec
from swin_jax.models.parameters import Params
from swin_jax.tasks import fonts
from swin_jax.tasks.dense import OVERLAY_DIRECTORY, DenseTask
from swin_jax.tasks.detection import losses, metrics, results, transforms, visualization
from swin_jax.tasks.detection.results import COCO_RESULTS_FILE
from swin_jax.tasks.task import PER_CLASS_FILE, Batch, Prediction
from swin_jax.training import hosts
from swin_jax.training.inference import PostprocessFn
from swin_jax.training.metrics import EvaluationResult
from swin_jax.training.step import LossOutput

MAX_OBJECTS = 2000
# An image is padded to the first of these aspect ratios that holds it, else to `long_side`.
_ASPECT_RATIOS = (1, 4 / 3, 3 / 2)
_MIN_DISPLAYED_SCORE = 0.3


class Detection(DenseTask):
    report_files: ClassVar = (PER_CLASS_FILE, COCO_RESULTS_FILE)
    prediction_files: ClassVar = (COCO_RESULTS_FILE,)

    @property
    def head(self) -> DetectorSpec:
        assert isinstance(self.spec.head, DetectorSpec)
        return self.spec.head

    @classmethod
    def infer_settings(
        cls, config: ConfigDict, settings: Mapping[str, Any], dataset: Dataset
    ) -> dict[str, Any]:
        metadata = dataset.task_metadata
        object_count = metadata.max_object_count
        if not object_count:
            raise UserError(f"{dataset.name} has no objects, other than any marked iscrowd")
        if object_count > MAX_OBJECTS:
            raise UserError(
                f"{metadata.max_object_image} has {object_count:,} objects, over the limit of"
                f" {MAX_OBJECTS:,}: split the image into tiles"
            )
        has_masks = settings.get("masks", metadata.has_masks)
        if has_masks and not metadata.has_masks:
            raise UserError(f"detection.masks is True, but {dataset.name} has no segmentations")
        if "mask_ap" in (config.best_metric or "") and not has_masks:
            raise UserError(f"best_metric is {config.best_metric}, but the model has no masks")
        return {
            "masks": has_masks,
            "category_ids": metadata.category_ids,
            # COCO's limit of 100 would cap the AP of a crowded image.
            "max_detections": settings.get("max_detections", max(100, object_count)),
            # Each object needs a proposal, and some proposals are duplicates.
            "proposals": settings.get("proposals", max(1000, 2 * object_count)),
        }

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
        super().check_data(config, class_names, train_dataset, eval_dataset)

    def create_train_transform(self, dataset: Dataset) -> transforms.TrainTransform:
        return transforms.TrainTransform(
            self.preprocessing,
            dataset.task_metadata.max_object_count,
            self.settings.multi_scale,
            self.config.augment.flip,
            self.head.masks,
        )

    def list_loss_terms(self) -> list[str]:
        stages = (1, 2, 3) if self.head.cascade else (1,)
        names = ("cls", "bbox", "mask") if self.head.masks else ("cls", "bbox")
        return ["rpn_cls", "rpn_bbox", *(f"{name}_{stage}" for stage in stages for name in names)]

    def compute_loss(self, params: Params, batch: Batch, keys: jax.Array) -> LossOutput:
        model = self.build_model(params)
        backbone_keys, head_keys = self.split_keys(keys)
        features = model.features(self._normalize_images(batch), backbone_keys, self.config.remat)
        terms, _ = losses.compute_losses(model, features, batch, head_keys, self.settings.samples)
        loss = jnp.asarray(sum(terms.values()))
        return LossOutput(loss, terms, parameters.get_batch_stats(model))

    def create_inference_inputs(self, image: LazyImage) -> tuple[list[Example], PostprocessFn]:
        pixels = self.preprocessing.resize_image(image)
        size = pixels.shape[1::-1]
        short_side = self.preprocessing.short_side
        lengths = [round(short_side * ratio) for ratio in _ASPECT_RATIOS]
        long_side = next(
            length
            for length in (*lengths, self.preprocessing.long_side)
            if length + -length % transforms.SIZE_DIVISOR >= max(size)
        )
        canvas = (long_side, short_side) if size[0] >= size[1] else (short_side, long_side)
        postprocess = functools.partial(results.convert_to_records, size, image.size)
        return [transforms.pad_to_canvas(pixels, canvas)], postprocess

    def forward(self, params: Params, batch: Batch) -> Detections:
        return self.build_model(params)(self._normalize_images(batch), batch["size"])

    def compute_example_metrics(
        self, result: list[Record], target: Record
    ) -> tuple[Record, list[Record]]:
        return target, result

    def aggregate_metrics(
        self, examples: Iterator[tuple[Record, list[Record]]], dataset: Dataset
    ) -> EvaluationResult:
        images = [pair for pairs in hosts.all_gather_json(list(examples)) for pair in pairs]
        # In pycocotools' order, which breaks ties between scores.
        images.sort(key=lambda pair: (isinstance(pair[0]["id"], str), pair[0]["id"]))
        model_indices = [self.class_names.index(name) for name in dataset.class_names]
        for target, _ in images:
            for entry in target["objects"]:
                entry["class"] = model_indices[entry["class"]]
        has_masks = self.head.masks and dataset.task_metadata.has_masks
        overall, class_rows = metrics.compute_average_precisions(
            images, len(self.class_names), has_masks, self.head.max_detections
        )
        named_rows = zip(self.class_names, class_rows, strict=True)
        category_ids = dict(zip(model_indices, dataset.task_metadata.category_ids, strict=True))
        coco_results = [
            results.create_coco_result(target["id"], detection, category_ids)
            for target, detections in images
            for detection in detections
            if detection["class"] in category_ids
        ]
        return EvaluationResult(
            overall,
            per_class=[{"class": name, **row} for name, row in named_rows if row],
            json_files={COCO_RESULTS_FILE: coco_results},
        )

    def predict_files(
        self, params: Params, paths: Sequence[str], directory: Path | None
    ) -> Iterator[tuple[str, Prediction | UserError]]:
        """Also streams every detection, with its mask, to a file in COCO's result format."""
        default_ids = results.get_default_category_ids(len(self.class_names))
        category_ids = dict(enumerate(self.settings.category_ids or default_ids))
        image_ids = results.assign_image_ids(paths)
        separator = ""
        with tempfile.TemporaryFile("w+") as stream:
            stream.write("[")
            for path, prediction in super().predict_files(params, paths, directory):
                records = [] if isinstance(prediction, UserError) else prediction.pop("records")
                for record in records:
                    entry = results.create_coco_result(image_ids[path], record, category_ids)
                    stream.write(separator + json.dumps(entry | {"file_name": path}))
                    separator = ",\n"
                yield path, prediction
            stream.write("]\n")
            if directory and hosts.is_primary_process():
                storage.copy_stream_atomically(stream, directory / COCO_RESULTS_FILE)

    def create_prediction(
        self, result: list[Record], image: LazyImage, get_output_path: Callable[[str], Path] | None
    ) -> Prediction:
        classes = [record["class"] for record in result]
        labels = [self.class_names[index] for index in classes]
        boxes = [
            [x, y, x + width, y + height]
            for x, y, width, height in (record["bbox"] for record in result)
        ]
        if get_output_path:
            objects = [
                (record["class"], self._format_caption(record), box, record.get("segmentation"))
                for record, box in zip(result, boxes, strict=True)
                if record["score"] >= _MIN_DISPLAYED_SCORE
            ]
            visualization.draw_detections(image, objects, get_output_path(OVERLAY_DIRECTORY))
        return {
            "classes": classes,
            "labels": labels,
            "scores": [record["score"] for record in result],
            "boxes": boxes,
            "records": result,
        }

    def format_table_row(self, prediction: Prediction) -> str:
        pairs = zip(prediction["labels"], prediction["scores"], strict=True)
        counts = collections.Counter(name for name, score in pairs if score >= _MIN_DISPLAYED_SCORE)
        cells = (
            f"{count} {escape_unprintable(name)[:28]}" for name, count in counts.most_common(6)
        )
        return ", ".join(cells) or "nothing"

    def _normalize_images(self, batch: Batch) -> jax.Array:
        return on_device.normalize_padded_images(batch["image"], batch["size"], self.preprocessing)

    def _format_caption(self, record: Record) -> str:
        index = record["class"]
        name = fonts.get_drawable_name(self.class_names[index], f"class {index}")
        return f"{name} {record['score']:.0%}"
