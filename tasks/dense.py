"""Evaluation and prediction for tasks whose input is an entire image of any size."""

import abc
import collections
import dataclasses
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict
from PIL import Image
from tqdm import tqdm

from swin_jax.errors import UnreadableImageError, UserError, escape_unprintable
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage, open_file
from swin_jax.inputs.loader.sampler import Example
from swin_jax.inputs.preprocessing import KeepRatioResize
from swin_jax.logging_setup import get_logger
from swin_jax.models.parameters import Params
from swin_jax.tasks.task import Batch, Evaluator, Prediction, Task
from swin_jax.training import hosts, inference
from swin_jax.training.inference import PostprocessFn
from swin_jax.training.mesh import put_on_devices
from swin_jax.training.metrics import EvaluationResult

logger = get_logger(__name__)

OVERLAY_DIRECTORY = "overlays"
_MAX_SAMPLE_SIZE = 512


class DenseTask(Task):
    """A task whose head has a `max_aspect_ratio`. Each host processes its own images."""

    preprocessing: KeepRatioResize
    visualization_directories: ClassVar[tuple[str, ...]] = (OVERLAY_DIRECTORY,)

    @abc.abstractmethod
    def create_inference_inputs(self, image: LazyImage) -> tuple[Sequence[Example], PostprocessFn]:
        """Returns the inputs of `forward` for `image`, and a function from outputs to a result."""

    @abc.abstractmethod
    def forward(self, params: Params, batch: Batch) -> Any:
        """Returns a pytree with one row per input. It is compiled for each shape of input."""

    @abc.abstractmethod
    def compute_example_metrics(self, result: Any, target: Any) -> Any:
        """Returns one image's input to `aggregate_metrics`."""

    @abc.abstractmethod
    def aggregate_metrics(self, examples: Iterator[Any], dataset: Dataset) -> EvaluationResult:
        """Combines this host's `examples` with the other hosts', through `all_gather_json`."""

    @abc.abstractmethod
    def create_prediction(
        self, result: Any, image: LazyImage, get_output_path: Callable[[str], Path] | None
    ) -> Prediction:
        """Converts `result` to JSON, and draws it if `get_output_path` is given.

        That function maps one of `visualization_directories` to this image's PNG file there.
        """

    @functools.cached_property
    def runner(self) -> inference.InferenceRunner:
        identity = self.identify_function("forward")
        return inference.InferenceRunner(self.forward, self.compiler_options, identity)

    def split_keys(self, keys: jax.Array) -> tuple[jax.Array | None, jax.Array]:
        """Returns each example's key for stochastic depth, and its key for the head."""
        backbone_keys, head_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        return None if self.config.head_only else backbone_keys, head_keys

    @classmethod
    def check_data(
        cls,
        config: ConfigDict,
        class_names: Sequence[str],
        train_dataset: Dataset | None,
        eval_dataset: Dataset | None,
    ) -> None:
        for dataset in filter(None, (train_dataset, eval_dataset)):
            with hosts.propagate_errors():
                collections.deque(read_local_targets(dataset), maxlen=0)

    def create_evaluator(self, dataset: Dataset, mesh: Mesh) -> Evaluator:
        indices = inference.get_local_indices(dataset.size)

        def evaluate(params: Params, sample_count: int) -> EvaluationResult:
            params = self.runner.get_local_params(params, mesh)
            sample_indices = indices[:: max(len(indices) // max(sample_count, 1), 1)][:sample_count]
            samples: dict[int, Image.Image | None] = {}
            errors = []

            def prepare_example(index: int) -> tuple[Sequence[Example], PostprocessFn]:
                image, target = dataset.read(index)
                inputs, postprocess = self.create_inference_inputs(image)

                def score_outputs(outputs: list[Any]) -> Any:
                    result = postprocess(outputs)
                    if index in sample_indices:
                        samples[index] = self._draw_sample(result, image)
                    return self.compute_example_metrics(result, target)

                return inputs, score_outputs

            def iterate_example_metrics() -> Iterator[Any]:
                with hosts.propagate_errors():
                    for _, metrics in self.runner(params, indices, prepare_example):
                        if isinstance(metrics, UnreadableImageError):
                            errors.append(metrics)
                            logger.warning(f"{escape_unprintable(str(metrics))}; it is skipped")
                        else:
                            yield metrics

            result = self.aggregate_metrics(iterate_example_metrics(), dataset)
            if len(set(hosts.all_gather_json(repr(result.metrics)))) > 1:
                raise UserError(
                    f"{type(self).__name__}.aggregate_metrics gives other metrics on each host:"
                    " combine the hosts' examples with training.hosts.all_gather_json"
                )
            unreadable_count = sum(hosts.all_gather_json(len(errors)))
            return dataclasses.replace(
                result,
                metrics=result.metrics | {"count": dataset.size - unreadable_count},
                unreadable_count=unreadable_count,
                samples=[sample for index in sorted(samples) if (sample := samples[index])],
            )

        return evaluate

    def predict_local_files(
        self, params: Params, paths: Sequence[str], directory: Path | None
    ) -> Iterator[tuple[int, Prediction | UserError]]:
        output_names = _get_output_names(paths)

        def prepare_file(index: int) -> tuple[Sequence[Example], PostprocessFn]:
            def get_output_path(subdirectory: str) -> Path:
                assert directory
                path = directory / subdirectory / output_names[paths[index]]
                path.parent.mkdir(parents=True, exist_ok=True)
                return path

            image = self.preprocessing.convert_image(open_file(paths[index]))
            inputs, postprocess = self.create_inference_inputs(image)
            return inputs, lambda outputs: self.create_prediction(
                postprocess(outputs), image, get_output_path if directory else None
            )

        params = put_on_devices(params, self.runner.mesh)
        return self.runner(params, inference.get_local_indices(len(paths)), prepare_file)

    def _draw_sample(self, result: Any, image: LazyImage) -> Image.Image | None:
        """Returns the overlay that prediction would write, if the task draws one."""
        with tempfile.TemporaryDirectory() as directory:

            def get_output_path(subdirectory: str) -> Path:
                return Path(directory, f"{subdirectory}.png")

            self.create_prediction(result, self.preprocessing.convert_image(image), get_output_path)
            if not get_output_path(OVERLAY_DIRECTORY).exists():
                return None
            overlay = Image.open(get_output_path(OVERLAY_DIRECTORY)).convert("RGB")
        overlay.thumbnail((_MAX_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
        return overlay


def read_local_targets(dataset: Dataset) -> Iterator[Any]:
    """Yields the targets of this host's examples, except those of unreadable images."""

    def read_target(index: int) -> Any:
        try:
            return dataset.read(index)[1]
        except UnreadableImageError:
            return None

    is_synthetic = dataset.name.startswith("synthetic:")
    indices = range(1) if is_synthetic else inference.get_local_indices(dataset.size)
    targets = tqdm(
        inference.map_in_threads(read_target, indices),
        f"Checking {dataset.name}",
        len(indices),
        file=sys.stdout,
        delay=5,
        mininterval=1 if sys.stdout.isatty() else 30,
    )
    return (target for target in targets if target is not None)


def _get_output_names(paths: Sequence[str]) -> dict[str, str]:
    """Maps each path to a PNG name below the paths' common directory.

    A name keeps its original extension only where it would otherwise not be unique.
    """
    absolute_paths = {path: os.path.abspath(path) for path in paths}  # noqa: PTH100 (keeps links)
    root = os.path.commonpath([os.path.split(path)[0] for path in absolute_paths.values()])
    names = {path: os.path.relpath(absolute, root) for path, absolute in absolute_paths.items()}
    stems = {name: name.rpartition(".")[0] or name for name in names.values()}
    stem_counts = collections.Counter(stems.values())
    return {
        path: f"{stems[name] if stem_counts[stems[name]] == 1 else name}.png"
        for path, name in names.items()
    }
