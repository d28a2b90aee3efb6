"""The architecture, head and preprocessing that a config describes."""

from typing import Any, NamedTuple, Self

from ml_collections import ConfigDict

from swin_jax import models
from swin_jax.errors import UserError
from swin_jax.inputs.preprocessing import FIELD_CONFIG_KEYS, Preprocessing, create_preprocessing
from swin_jax.models.heads import HEADS
from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.variants import Architecture


class ModelSpec(NamedTuple):
    """Everything that defines a model, except its classes and its parameters' values."""

    architecture: Architecture
    head: HeadSpec
    preprocessing: Preprocessing

    @classmethod
    def from_config(cls, config: ConfigDict) -> Self:
        """Unset keys take their defaults. The head is the entry of `HEADS` for `config.task`."""
        if config.task not in HEADS:
            raise UserError(f"the task {config.task!r} has no entry in models.heads.HEADS")
        head = HEADS[config.task].from_settings(config.get(config.task, {}))
        architecture = get_architecture(config, head.dense)
        try:
            head.check_architecture(architecture)
        except ValueError as error:
            raise UserError(str(error)) from error
        return cls(architecture, head, get_preprocessing(config, head))


def get_architecture(config: ConfigDict, dense: bool = False) -> Architecture:
    """Returns the backbone of `config.model`, whose unset keys come from its `name` or Swin-T."""
    overrides = {key: value for key, value in config.model.items() if value is not None}
    name = overrides.pop("name", "swin_t")
    image_size = config.image_size or Preprocessing.size
    try:
        return models.get_architecture(name, image_size=image_size, dense=dense, **overrides)
    except ValueError as error:
        raise UserError(f"model: {error}") from error


def get_preprocessing(config: ConfigDict, head: HeadSpec | None) -> Preprocessing:
    """Returns the preprocessing for `head`. A task's section may set its `short_side`."""
    fields: dict[str, Any] = {
        field: config[key] for field, key in FIELD_CONFIG_KEYS.items() if config[key] is not None
    }
    short_side = config.get(config.task, {}).get("short_side")
    return create_preprocessing(head.max_aspect_ratio if head else None, short_side, **fields)
