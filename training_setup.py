"""What training does before its loop: opens the data, resolves the config and builds the step."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from ml_collections import ConfigDict, FrozenConfigDict

from swin_jax import pretrained, storage, tasks
from swin_jax.errors import UserError, format_name_list
from swin_jax.inputs import sources, splits, value_range
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.holdout import History
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.models.heads import HEADS
from swin_jax.models.parameters import Params
from swin_jax.pretrained import runs
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.pretrained.weights import Weights
from swin_jax.split_history import load_history
from swin_jax.tasks import resolve
from swin_jax.tasks.task import Task
from swin_jax.training import resuming
from swin_jax.training.optimizers import create_optimizer
from swin_jax.training.step import (
    LossOutput,
    StepOptions,
    TrainState,
    create_step_inputs_fn,
    create_train_state,
    make_train_step,
)
from swin_jax.training.workdir import Workdir


class TrainingData(NamedTuple):
    train_dataset: Dataset
    eval_dataset: Dataset | None
    config_values: dict[str, Any]  # the keys that the data determines, by dotted name


def open_training_data(config: ConfigDict, workdir: Workdir) -> TrainingData:
    """Opens the splits, given the images that the resumed run or that of `init_from` has used."""
    previous_run = _find_previous_run(config, workdir)
    is_resume = previous_run is workdir
    settings = tasks.get_explicit_settings(config)
    values: dict[str, Any] = {}
    request = tasks.create_source_request(config)
    if is_resume:
        resumed_config = workdir.read_config()
        if resumed_config.task != config.task:
            raise UserError(
                f"{workdir.path} holds a run of the task {resumed_config.task}: use another"
                " --workdir, and this one as --config.init_from"
            )
        settings = tasks.get_explicit_settings(resumed_config) | settings
        request = request.inherit_file_filter(resumed_config.data)
        values["data.skip_other_formats"] = request.data.skip_other_formats

    def load_previous_history(dataset: Dataset, is_scored: bool) -> History:
        history = load_history(previous_run, dataset, is_scored)
        return history if is_resume else History(history.trained, history.held_out)

    train_dataset, eval_dataset = splits.open_training_splits(
        *sources.open_source(request), config.data, config.seed, load_previous_history
    )
    if not is_resume:
        values["data.alpha"] = config.data.alpha or Preprocessing.alpha  # not that of `init_from`
        if train_dataset.files and not config.data.value_range:
            datasets = [train_dataset, eval_dataset] if eval_dataset else [train_dataset]
            values["data.value_range"] = value_range.measure_value_range(datasets)
    task_class = tasks.get_definition(config.task).import_task_class()
    inferred_settings = task_class.infer_settings(config, settings, train_dataset)
    values |= {f"{config.task}.{name}": value for name, value in inferred_settings.items()}
    return TrainingData(train_dataset, eval_dataset, values)


def _find_previous_run(config: ConfigDict, workdir: Workdir) -> Workdir | None:
    """Returns the run whose weights training continues from: this one, or that of `init_from`."""
    if workdir.has_run() and workdir.list_checkpoint_steps():
        return workdir
    run = runs.find_run(storage.parse_path(config.init_from)) if config.init_from else None
    return run[0] if run else None


def resolve_new_run(
    config: ConfigDict, data: TrainingData
) -> tuple[FrozenConfigDict, Weights | None]:
    """Returns the resolved config, and the weights of `init_from` if that is set."""
    if not config.init_from:
        return resolve.resolve_config(config, None, data.config_values), None
    weights = pretrained.read_weights(config.init_from, config.model.window, config.image_size)
    head_settings = {}
    if weights.head and type(weights.head) is HEADS.get(config.task):
        head_settings = {name: getattr(weights.head, name) for name in weights.head.shape_fields}
    inherited = resolve.InheritedValues(weights.architecture, weights.preprocessing, head_settings)
    return resolve.resolve_config(config, inherited, data.config_values), weights


def resolve_resumed_run(
    config: ConfigDict, data: TrainingData, workdir: Workdir, allow_changes: bool
) -> tuple[FrozenConfigDict, list[str]]:
    """Returns the resolved config, and how it and the data differ from the run's."""
    previous_config = resolve.resolve_config(tasks.restore_config(workdir.read_config()))
    architecture, _, preprocessing = ModelSpec.from_config(previous_config)
    settings = tasks.get_explicit_settings(previous_config)
    inherited = resolve.InheritedValues(architecture, preprocessing, settings)
    # Another metric would let retention delete the checkpoint that the run has kept as its best.
    best_metric = config.best_metric or previous_config.best_metric
    values = data.config_values | {"best_metric": best_metric}
    config = resolve.resolve_config(config, inherited, values)

    definition = tasks.get_definition(config.task)
    mutable_keys = resuming.RESUME_MUTABLE_KEYS | {
        f"{config.task}.{name}"
        for name, setting in definition.settings.items()
        if setting.is_resume_mutable
    }
    if not definition.is_loss_separable:
        mutable_keys -= {"accumulation"}
    changes = resuming.check_resume_compatibility(
        workdir, previous_config, config, data.train_dataset, mutable_keys, allow_changes
    )
    return config, changes


class StepBuilder:
    """Creates the training state and the jitted step for a task."""

    def __init__(self, task: Task, mesh: Mesh, total_steps: int, steps_per_epoch: int = 1) -> None:
        config = task.config
        is_loss_separable = tasks.get_definition(config.task).is_loss_separable
        self.task = task
        self.mesh = mesh
        self.optimizer = create_optimizer(config, task.parameter_infos, total_steps)
        self.compute_step_inputs = create_step_inputs_fn(
            self.optimizer.schedule, mesh, config.seed, steps_per_epoch
        )
        self.options = StepOptions(
            accumulation=config.accumulation or 1,
            fsdp=config.fsdp,
            ema_decay=config.ema_decay,
            max_skipped_steps=config.max_skipped_steps,
            cpu_image_pixels=config.image_size**2 if is_loss_separable else None,
            compiler_options=task.compiler_options,
        )

    def create_state(self, params: Params) -> TrainState:
        has_ema = bool(self.options.ema_decay)
        return create_train_state(params, self.optimizer, self.task.list_loss_terms(), has_ema)

    def create_step(self, accumulation: int | None = None) -> jax.stages.Wrapped:
        """Returns the result of `make_train_step`. `accumulation` overrides the config's."""
        accumulation = accumulation or self.options.accumulation
        options = dataclasses.replace(self.options, accumulation=accumulation)
        return make_train_step(self._compute_loss, self.optimizer, self.mesh, options)

    def _compute_loss(self, params: Params, batch: Any, keys: jax.Array) -> LossOutput:
        output = self.task.compute_loss(params, batch, keys)
        if not output.batch_stats and (names := params.keys() - self.task.parameter_infos.keys()):
            raise UserError(
                f"the model has the state {format_name_list(names)}, which would never be updated:"
                " return models.parameters.get_batch_stats(model) as LossOutput.batch_stats"
            )
        return output
