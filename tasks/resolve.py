"""Resolves a config: fills each unset key from the data, a resumed run, weights or its default."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from swin_jax import pretrained, tasks
from swin_jax.configs import base
from swin_jax.errors import UserError
from swin_jax.inputs.preprocessing import FIELD_CONFIG_KEYS, Preprocessing
from swin_jax.logging_setup import get_logger
from swin_jax.models.variants import Architecture
from swin_jax.pretrained import runs
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.pretrained.weights import Weights
from swin_jax.training.metrics import BestMetric
from swin_jax.training.workdir import Workdir

logger = get_logger(__name__)

_ABLATION_KEYS = ("model.shift", "model.position", "model.global_attention")


@dataclasses.dataclass(frozen=True)
class InheritedValues:
    """What a config takes from the weights or the run that it starts from."""

    architecture: Architecture
    preprocessing: Preprocessing
    settings: Mapping[str, Any]  # for the task's section, which may lack some of these keys


def resolve_config(
    config: ConfigDict,
    inherited: InheritedValues | None = None,
    data_values: Mapping[str, Any] | None = None,
) -> FrozenConfigDict:
    """Returns an immutable copy of `config` whose model, preprocessing and task keys are set.

    In order of precedence, a value comes from `data_values` (by dotted key), `config`, `inherited`
    or the defaults. The result has no other task's section.
    """
    definition = tasks.get_definition(config.task)
    config = tasks.add_task_sections(config)
    config.update_from_flattened_dict(dict(data_values or {}))
    ignored_keys = tasks.get_ignored_defaults(config.task)

    def fill_unset_keys(values: Mapping[str, Any]) -> None:
        keys = (key for key in values if key not in ignored_keys and config[key] is None)
        config.update_from_flattened_dict({key: values[key] for key in keys})

    def get_model_values(architecture: Architecture) -> dict[str, Any]:
        fields = dataclasses.asdict(architecture)
        return {f"model.{key}": fields[key] for key in config.model if key in fields}

    for settings in (inherited.settings if inherited else {}, definition.get_defaults()):
        names = definition.settings.keys() & settings.keys()
        fill_unset_keys({f"{config.task}.{name}": settings[name] for name in names})
    if not definition.is_loss_separable:  # its loss and batch statistics span one microbatch
        fill_unset_keys({"accumulation": 1})
    if inherited:
        preprocessing_values = _get_preprocessing_values(inherited.preprocessing)
        if config.data.eval_crop is not None or config.data.eval_squash is not None:
            del preprocessing_values["data.eval_crop"]  # these two are one choice
            del preprocessing_values["data.eval_squash"]
        fill_unset_keys(preprocessing_values)
        model_values = get_model_values(inherited.architecture)
        del model_values["model.pretrained_windows"]
        if config.model.name:
            # A name does not determine the ablations, and most of them change no array's shape.
            has_same_size = config.image_size == inherited.architecture.image_size
            keys = [*_ABLATION_KEYS, "model.window"] if has_same_size else _ABLATION_KEYS
            model_values = {key: model_values[key] for key in keys}
        fill_unset_keys(model_values)
        architecture = ModelSpec.from_config(config).architecture
        windows = architecture.inherit_pretrained_windows(inherited.architecture).pretrained_windows
        fill_unset_keys({"model.pretrained_windows": windows})
    spec = ModelSpec.from_config(config)
    fill_unset_keys(get_model_values(spec.architecture))
    fill_unset_keys(_get_preprocessing_values(spec.preprocessing))

    other_sections = tasks.TASKS.keys() - {config.task}
    values = config.to_dict()
    return FrozenConfigDict({key: values[key] for key in values if key not in other_sections})


def _get_preprocessing_values(preprocessing: Preprocessing) -> dict[str, Any]:
    return {key: getattr(preprocessing, field) for field, key in FIELD_CONFIG_KEYS.items()}


def get_best_metric(config: ConfigDict) -> BestMetric:
    """Returns `config.best_metric`, with or without "eval/", or else the task's first metric."""
    metrics = tasks.get_definition(config.task).metrics
    name = (config.best_metric or next(iter(metrics))).removeprefix("eval/")
    if name not in metrics:
        raise UserError(
            f"best_metric must be one of {', '.join(metrics)} for the task {config.task},"
            f" not {config.best_metric!r}"
        )
    return BestMetric(f"eval/{name}", metrics[name])


def load_inference_weights(
    config: ConfigDict, workdir: str | os.PathLike[str], prefer_init_from: bool = False
) -> tuple[FrozenConfigDict, Weights]:
    """Returns the resolved config and the weights for evaluation, prediction and export.

    The weights are the workdir's, unless it has none or `prefer_init_from` is set. They select the
    task if `config.task` is the default.
    """
    run = Workdir(workdir)
    has_checkpoints = bool(run.list_checkpoint_steps())
    if has_checkpoints and not (prefer_init_from and config.init_from):
        best_metric = get_best_metric(config) if config.best_metric else None
        weights = runs.read_run_weights(run, None, config.use_checkpoint, best_metric)
    elif config.init_from:
        weights = pretrained.read_weights(config.init_from, config.model.window, config.image_size)
        if has_checkpoints:
            logger.info(f"Not using the run in {run.path}: leave out --config.init_from for that")
    else:
        raise UserError(f"no weights: {run.path} has no checkpoint and init_from is not set")
    if config.task not in (weights.task, base.DEFAULT_TASK):
        raise UserError(f"{weights.origin} is for {weights.task}: train it for {config.task} first")
    weights.check_inference_ready(has_explicit_size=config.image_size is not None)

    config = tasks.add_task_sections(config)
    if config.task != weights.task:
        config.task = weights.task
        # A training recipe for the default task may have set these, and inference reads none.
        defaults = base.get_config()
        config.update(augment=defaults.augment, label_smoothing=defaults.label_smoothing)
    tasks.check_ignored_keys(config)
    logger.info(f"Weights: {weights.origin}")
    settings = weights.get_inference_settings()
    inherited = InheritedValues(weights.architecture, weights.preprocessing, settings)
    config = resolve_config(config, inherited)
    return config, weights.adapt_to_model(ModelSpec.from_config(config))
