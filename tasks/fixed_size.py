"""Batched evaluation and prediction for tasks whose inputs all have one size."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from PIL import Image, ImageDraw

from swin_jax import input_pipeline
from swin_jax.errors import UserError
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import open_file
from swin_jax.inputs.loader.evaluation import decode_example
from swin_jax.inputs.loader.sampler import Example
from swin_jax.models.parameters import Params
from swin_jax.tasks import fonts
from swin_jax.tasks.task import Batch, Evaluator, Prediction, Task
from swin_jax.training import executables, inference
from swin_jax.training.mesh import bind_mesh, get_replicated_sharding, put_on_devices
from swin_jax.training.metrics import EvaluationResult
from swin_jax.training.prefetch import DevicePrefetcher

_SAMPLE_SIZE = 160
_CAPTION_LINE_HEIGHT = 16


class FixedSizeTask(Task):
    """A task on square crops. By default, a target is a class index under the key "label"."""

    @abc.abstractmethod
    def compute_example_metrics(self, params: Params, batch: Batch) -> dict[str, jax.Array]:
        """Returns arrays with one row per example, for `aggregate_metrics`. It is compiled."""

    @abc.abstractmethod
    def forward(self, params: Params, batch: Batch) -> Any:
        """Returns a pytree with one row per uint8 image of `batch["image"]`. It is compiled."""

    @abc.abstractmethod
    def create_prediction(self, outputs: Any) -> Prediction:
        """Converts one image's row of `forward`, as NumPy arrays, to JSON."""

    def encode_target(self, target: Any) -> Example:
        """Returns the arrays for a target, or padding of the same shapes if it is None."""
        return {"label": np.int32(target or 0)}

    def prepare_eval_dataset(self, dataset: Dataset) -> Dataset:
        """Returns `dataset` with targets that match the model's outputs."""
        return dataset.with_classes(self.class_names)

    def aggregate_metrics(self, columns: Mapping[str, np.ndarray]) -> EvaluationResult:
        """Reduces the rows of `compute_example_metrics` over a dataset. The default is the mean."""
        means = {name: float(values.mean(dtype=np.float64)) for name, values in columns.items()}
        return EvaluationResult(means)

    def describe_sample(self, row: Mapping[str, np.ndarray]) -> list[str]:
        """Returns the lines of a sample's caption, given its row of `compute_example_metrics`."""
        return [f"{name} {value.mean():.3g}" for name, value in row.items()]

    def create_evaluator(self, dataset: Dataset, mesh: Mesh) -> Evaluator:
        dataset = self.prepare_eval_dataset(dataset)
        replicated = get_replicated_sharding(mesh)

        decode = functools.partial(decode_example, dataset, self.preprocessing)

        def evaluate_batch(params: Params, batch: Batch) -> tuple[Any, jax.Array]:
            params = jax.lax.with_sharding_constraint(params, replicated)
            return self.compute_example_metrics(params, batch), batch["is_valid"]

        eval_step = self._jit_on_mesh(evaluate_batch, mesh, out_shardings=replicated)

        def evaluate(params: Params, sample_count: int) -> EvaluationResult:
            padding = self._create_padding_image() | self.encode_target(None)

            def load_example(index: int) -> Example:
                pixels, target = (workers or decode)(index)
                return {"image": pixels} | self.encode_target(target)

            with (
                input_pipeline.start_eval_workers(
                    decode, dataset.size, self.config.data
                ) as workers,
                self._iterate_batches(
                    load_example, padding, dataset.size, mesh, len(workers or ())
                ) as batches,
            ):
                outputs = jax.device_get([eval_step(params, batch) for batch in batches])
            columns, valid_mask = jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)
            indices = np.flatnonzero(valid_mask)
            if not len(indices):
                return EvaluationResult({"count": 0}, unreadable_count=dataset.size)
            result = self.aggregate_metrics({name: rows[indices] for name, rows in columns.items()})
            samples = [
                self._draw_sample(decode(int(index))[0], columns, index)
                for index in indices[:: max(len(indices) // max(sample_count, 1), 1)][:sample_count]
            ]
            return dataclasses.replace(
                result,
                metrics=result.metrics | {"count": len(indices)},
                unreadable_count=dataset.size - len(indices),
                samples=samples,
            )

        return evaluate

    def predict_local_files(
        self, params: Params, paths: Sequence[str], directory: Path | None
    ) -> Iterator[tuple[int, Prediction | UserError]]:
        return ((index, result) for index, _, result in self.run_inference(params, paths))

    def run_inference(
        self, params: Params, paths: Sequence[str]
    ) -> Iterator[tuple[int, np.ndarray, Prediction | UserError]]:
        """Yields each of this host's indices, the pixels that the model saw, and the result."""
        indices = inference.get_local_indices(len(paths))
        if not indices:
            return
        padding = self._create_padding_image()
        errors: dict[int, UserError] = {}

        def load_example(position: int) -> Example:
            index = indices[position]
            try:
                return {"image": self.preprocessing.resize_image(open_file(paths[index]))}
            except UserError as error:
                errors[index] = UserError(str(error))  # without the traceback and its arrays
                return padding

        mesh = inference.create_local_mesh()
        params = put_on_devices(params, mesh)
        predict_step = self._jit_on_mesh(self.forward, mesh)
        with self._iterate_batches(load_example, padding, len(indices), mesh) as batches:
            for batch_index, batch in enumerate(batches):
                batch_size = len(batch["is_valid"])
                batch_indices = indices[batch_index * batch_size :][:batch_size]
                if errors.keys() >= set(batch_indices):  # a single bad file needs no compilation
                    yield from ((index, np.empty(0), errors[index]) for index in batch_indices)
                    continue
                outputs, pixels = jax.device_get((predict_step(params, batch), batch["image"]))
                for row, index in enumerate(batch_indices):
                    row_outputs = jax.tree.map(lambda array, row=row: array[row], outputs)
                    result = errors.get(index) or self.create_prediction(row_outputs)
                    yield index, pixels[row], result

    def _jit_on_mesh(self, function: Callable[..., Any], mesh: Mesh, **options: Any) -> Any:
        compiler_options = self.compiler_options
        if not mesh.is_multi_process:  # or a GPU host would wait for the others to compile
            compiler_options = compiler_options | {"xla_gpu_shard_autotuning": False}
        jitted = jax.jit(bind_mesh(mesh, function), compiler_options=compiler_options, **options)
        return executables.wrap_function(jitted, self.identify_function(function.__name__))

    def _iterate_batches(
        self,
        load_example: Callable[[int], Example],
        padding: Example,
        count: int,
        mesh: Mesh,
        worker_count: int = 0,
    ) -> DevicePrefetcher:
        is_remote = input_pipeline.is_remote_data(self.config.data)
        return input_pipeline.create_eval_iterator(
            load_example, padding, count, mesh, self.config.batch_size, is_remote, worker_count
        )

    def _create_padding_image(self) -> Example:
        size = self.preprocessing.size
        return {"image": np.zeros((size, size, 3), np.uint8)}

    def _draw_sample(
        self, pixels: np.ndarray, columns: Mapping[str, np.ndarray], index: int
    ) -> Image.Image:
        lines = self.describe_sample({name: rows[index] for name, rows in columns.items()})
        caption_height = _CAPTION_LINE_HEIGHT * len(lines) + 4
        canvas = Image.new("RGB", (_SAMPLE_SIZE, _SAMPLE_SIZE + caption_height), "white")
        canvas.paste(Image.fromarray(pixels).resize((_SAMPLE_SIZE, _SAMPLE_SIZE)))
        for line_number, line in enumerate(lines, 1):
            position = 3, _SAMPLE_SIZE + line_number * _CAPTION_LINE_HEIGHT - 2
            fonts.draw_text(ImageDraw.Draw(canvas), position, line, fill="black")
        return canvas
