"""The registry of tasks, and the config checks that depend on the task.

Each built-in task is one directory. This module does not import JAX.
"""

import copy
from collections.abc import Iterable
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from swin_jax.configs import base
from swin_jax.configs.checks import check_base_values, flatten_config
from swin_jax.errors import UserError
from swin_jax.inputs.sources.base import SourceRequest
from swin_jax.tasks.classification.config import CLASSIFICATION
from swin_jax.tasks.definition import TaskDefinition
from swin_jax.tasks.detection.config import DETECTION
from swin_jax.tasks.segmentation.config import SEGMENTATION

TASKS: dict[str, TaskDefinition] = {
    "classification": CLASSIFICATION,
    "segmentation": SEGMENTATION,
    "detection": DETECTION,
}


def get_definition(name: str) -> TaskDefinition:
    if name not in TASKS:
        raise UserError(
            f"task must be one of {', '.join(TASKS)}, not {name!r}: for a task of your own, give"
            " the --config that registers it"
        )
    return TASKS[name]


def add_task_sections(config: ConfigDict) -> ConfigDict:
    """Returns a mutable copy of `config` that has the section of every registered task."""
    if isinstance(config, FrozenConfigDict):
        config = ConfigDict(config.to_dict())
    config = copy.deepcopy(config)
    for name, definition in TASKS.items():
        try:
            definition.add_section(config, name)
        except TypeError as error:
            raise UserError(f"config.{name}: {error}") from error
    return config


def restore_config(saved_config: ConfigDict) -> ConfigDict:
    """Returns a workdir's config with every section, and with the keys that it ignores reset."""
    config = add_task_sections(saved_config)
    config.update_from_flattened_dict(get_ignored_defaults(config.task))
    return config


def create_source_request(config: ConfigDict) -> SourceRequest:
    """Returns what the config's task asks of `data.source`."""
    return SourceRequest(
        config.data,
        get_definition(config.task).target_type,
        get_explicit_settings(config),
        config.batch_size,
        config.image_size,
    )


def get_explicit_settings(config: ConfigDict) -> dict[str, Any]:
    """Returns the keys that are set in the section of the config's task."""
    return {key: value for key, value in config.get(config.task, {}).items() if value is not None}


def get_ignored_defaults(task_name: str) -> dict[str, Any]:
    """Returns the default of each config key that the task does not read."""
    optional_keys = get_definition(task_name).optional_keys
    base_config = base.get_config()
    defaults = {key: base_config[key] for key in base.OPTIONAL_KEYS if key not in optional_keys}
    for name, definition in TASKS.items():
        if name != task_name:
            defaults |= {f"{name}.{key}": None for key in definition.settings}
    return defaults


def check_overrides(task_name: str, overridden_keys: Iterable[str]) -> None:
    """Rejects the first of `overridden_keys` that the task does not read."""
    if ignored_keys := sorted(get_ignored_defaults(task_name).keys() & overridden_keys):
        raise UserError(f"the task {task_name} does not use {ignored_keys[0]}: remove that setting")


def check_ignored_keys(config: ConfigDict) -> None:
    """Rejects a config in which a key that its task does not read differs from its default."""
    values = flatten_config(config)
    defaults = get_ignored_defaults(config.task)
    changed_keys = (key for key, default in defaults.items() if values.get(key) != default)
    check_overrides(config.task, changed_keys)


def check_values(config: ConfigDict) -> None:
    """Validates the task's name and every value, including those in the tasks' sections."""
    check_base_values(config)
    get_definition(config.task)
    values = flatten_config(config)
    for name, definition in TASKS.items():
        for setting_name, setting in definition.settings.items():
            key = f"{name}.{setting_name}"
            if setting.rule and values.get(key) is not None:
                try:
                    setting.rule.check_value(key, values[key])
                except ValueError as error:
                    raise UserError(str(error)) from None
