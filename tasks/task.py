"""The interface between a task and the loops of training, evaluation and prediction."""

import abc
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.configs.checks import flatten_config
from swin_jax.errors import UserError, escape_unprintable
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.loader.sampler import Transform
from swin_jax.models import parameters
from swin_jax.models.numerics import resolve_compute_dtype
from swin_jax.models.parameters import Params
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.pretrained.weights import Weights
from swin_jax.training import compilation, executables, hosts
from swin_jax.training.metrics import EvaluationResult
from swin_jax.training.step import LossOutput

Batch = Mapping[str, jax.Array]
Prediction = dict[str, Any]  # JSON
# Maps parameters, and the number of sample predictions to draw, to the result on every host.
Evaluator = Callable[[Params, int], EvaluationResult]

PER_CLASS_FILE = "per_class.jsonl"
_PREDICTIONS_PER_GATHER = 64


class Task(abc.ABC):
    """What a model is trained to do. Subclass `FixedSizeTask` or `DenseTask` rather than this.

    Attributes:
        config: The resolved config, which is immutable.
        settings: Its section for this task.
        report_files: The files that `write_report` may write.
        prediction_files: The files that `predict_files` writes.
        visualization_directories: The directories that `predict_files` writes images to.
    """

    report_files: ClassVar[tuple[str, ...]] = (PER_CLASS_FILE,)
    prediction_files: ClassVar[tuple[str, ...]] = ()
    visualization_directories: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, config: ConfigDict, class_names: Sequence[str], kernels: str = "plain"
    ) -> None:
        self.config = config
        self.settings = config.get(config.task)
        self.class_names = tuple(class_names)
        self.kernels = kernels
        self.spec = ModelSpec.from_config(config)
        self.preprocessing = self.spec.preprocessing
        self.compiler_options = compilation.get_compiler_options(kernels, config.deterministic)
        self.graph, self.abstract_params = parameters.create_abstract_model(
            self.spec.architecture, self.spec.head, len(class_names), config.dtype, kernels
        )
        if any(jnp.issubdtype(a.dtype, jax.dtypes.prng_key) for a in self.abstract_params.values()):
            raise UserError(
                "the model stores a random key, as nnx.Dropout(rngs=...) does: derive its"
                " randomness from the keys of compute_loss instead"
            )
        self.parameter_infos = parameters.describe_parameters(
            self.build_model(self.abstract_params)
        )

    # These run before the task is constructed, and before anything is compiled.

    @classmethod
    def infer_settings(
        cls, config: ConfigDict, settings: Mapping[str, Any], dataset: Dataset
    ) -> dict[str, Any]:
        """Returns the settings that the training `dataset` determines, or raises UserError.

        `config` is not resolved yet. `settings` has those that it or the resumed run sets.
        """
        return {}

    @classmethod  # noqa: B027
    def check_data(
        cls,
        config: ConfigDict,
        class_names: Sequence[str],
        train_dataset: Dataset | None,
        eval_dataset: Dataset | None,
    ) -> None:
        """Reads whatever could stop a run later. Every host must call this."""

    @classmethod
    def prepare_eval_weights(cls, weights: Weights, dataset: Dataset) -> Weights:
        """Returns `weights` with their classes named as those of `dataset` are."""
        return weights.assign_class_names(dataset.class_names)

    # The model.

    def build_model(self, params: Params) -> Any:
        """Returns the model with these parameters. It works under `jax.jit`."""
        return parameters.merge_model(self.graph, params)

    def initialize_params(self, weights: Weights | None) -> Params:
        """Returns new parameters, with every array that can be taken from `weights`."""
        model = parameters.build_model(
            self.spec.architecture,
            self.spec.head,
            len(self.class_names),
            dtype=resolve_compute_dtype(self.config.dtype),
            rngs=nnx.Rngs(self.config.seed),
        )
        _, params = parameters.split_model(model)
        if weights is None:
            return params
        weights = weights.replace_head(self.spec.head, params, self.class_names)
        return weights.adapt_to_model(self.spec).params

    def identify_function(self, name: str) -> executables.Identity:
        """Returns the identity of this task's jitted function `name` in `training.executables`."""
        description = repr([name, flatten_config(self.config), self.class_names, self.kernels])
        return executables.Identity(description, self.compiler_options)

    def describe_model(self, mesh: Mesh) -> str:
        parameter_count = sum(self.abstract_params[name].size for name in self.parameter_infos)
        devices = f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
        if jax.process_count() > 1:
            devices += f" in {jax.process_count()} hosts"
        return (
            f"Model: {parameter_count:,} parameters, {len(self.class_names):,} classes,"
            f" {self.preprocessing}, {resolve_compute_dtype(self.config.dtype)} on {devices},"
            f" {self.kernels} kernels"
        )

    # Training.

    @abc.abstractmethod
    def create_train_transform(self, dataset: Dataset) -> Transform:
        """Returns the augmentation. It is sent to the workers, so it must not refer to `self`."""

    @abc.abstractmethod
    def compute_loss(self, params: Params, batch: Batch, keys: jax.Array) -> LossOutput:
        """Returns the mean loss of `batch`. `keys` has one random key for each example."""

    def list_loss_terms(self) -> list[str]:
        """Returns the keys of the `terms` that `compute_loss` returns."""
        return []

    def requires_example_pairs(self) -> bool:
        """Whether the loss pairs neighbouring examples, so that a microbatch must be even."""
        return False

    def estimate_peak_throughput(self) -> float | None:
        """Returns the training images per second at the devices' peak FLOP/s, if that is known."""
        return None

    # Evaluation.

    @abc.abstractmethod
    def create_evaluator(self, dataset: Dataset, mesh: Mesh) -> Evaluator:
        """Returns a function that evaluates on all of `dataset`. Every host must call that."""

    def write_report(self, result: EvaluationResult, directory: Path, title: str) -> list[Path]:
        """Writes the per-class metrics and JSON files of `result`, and returns their paths."""
        texts = {name: json.dumps(content) for name, content in result.json_files.items()}
        if result.per_class is not None:
            lines = "".join(json.dumps(row) + "\n" for row in result.per_class)
            texts = {PER_CLASS_FILE: lines} | texts
        storage.make_directory(directory)
        for name, text in texts.items():
            storage.write_atomically(directory / name, text.encode())
        return [directory / name for name in texts]

    # Prediction.

    @abc.abstractmethod
    def predict_local_files(
        self, params: Params, paths: Sequence[str], directory: Path | None
    ) -> Iterator[tuple[int, Prediction | UserError]]:
        """Yields each of this host's indices into `paths`, with its prediction or its error.

        Visualizations go to the local `directory`, if there is one.
        """

    def predict_files(
        self, params: Params, paths: Sequence[str], directory: Path | None
    ) -> Iterator[tuple[str, Prediction | UserError]]:
        """Yields every path with its prediction or its error, on every host."""
        results = self.predict_local_files(params, paths, directory)
        if jax.process_count() > 1:
            results = _gather_predictions(results)
        return ((paths[index], result) for index, result in results)

    def format_table_row(self, prediction: Prediction) -> str:
        """Returns the text that the console shows beside an image's path."""
        return escape_unprintable(json.dumps(prediction, ensure_ascii=False))[:100]


def _gather_predictions(
    local_results: Iterator[tuple[int, Prediction | UserError]],
) -> Iterator[tuple[int, Prediction | UserError]]:
    """Yields all hosts' results, which are exchanged in chunks to bound the memory."""
    while True:
        with hosts.propagate_errors():
            local_chunk = [
                (index, str(result) if isinstance(result, UserError) else result)
                for index, result in itertools.islice(local_results, _PREDICTIONS_PER_GATHER)
            ]
        chunk = dict(itertools.chain.from_iterable(hosts.all_gather_json(local_chunk)))
        if not chunk:
            return
        for index, result in sorted(chunk.items()):
            yield index, UserError(result) if isinstance(result, str) else result
