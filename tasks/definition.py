"""Task metadata that needs no import of JAX: config keys, target type and metrics."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from typing import Any, Literal

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from swin_jax.rules import Rule


@dataclasses.dataclass(frozen=True)
class Setting:
    """One key of a task's config section. It starts unset, so that the weights can set it.

    Attributes:
        default: The value if nothing else sets it. A type, such as `int`, means no default.
        rule: What a value must satisfy.
        is_resume_mutable: Whether a resumed run may change it without --allow_changes.
        fixed_by: Outside training, a config file's value is replaced by that of the "weights",
            or only by that of the workdir's own "run". A flag still overrides it.
    """

    default: Any
    rule: Rule | None = None
    is_resume_mutable: bool = False
    fixed_by: Literal["weights", "run"] | None = None

    @property
    def value_type(self) -> type:
        return self.default if isinstance(self.default, type) else type(self.default)


@dataclasses.dataclass(frozen=True)
class TaskDefinition:
    """An entry of `tasks.TASKS`.

    Attributes:
        task_class: A subclass of `Task`, or its path as "module:Class" to import it on first use.
        target_type: What the data source must provide with each image, such as "label".
        metrics: The evaluation metrics that `best_metric` may name, and whether the best value is
            the "max" or the "min". The first is the default.
        settings: The keys of the config section that has the task's name.
        optional_keys: Those of `configs.base.OPTIONAL_KEYS` that the task reads.
        is_loss_separable: Whether the loss is a mean of independent terms, one for each example.
            Only then may a batch be split into microbatches automatically.
    """

    task_class: type | str
    target_type: str
    metrics: Mapping[str, Literal["max", "min"]]
    settings: Mapping[str, Setting] = dataclasses.field(default_factory=dict)
    optional_keys: tuple[str, ...] = ()
    is_loss_separable: bool = False

    def import_task_class(self) -> Any:
        if isinstance(self.task_class, str):
            return pkgutil.resolve_name(self.task_class)
        return self.task_class

    def get_defaults(self) -> dict[str, Any]:
        """Returns each setting's default, or None where it has none."""
        return {
            key: None if isinstance(setting.default, type) else setting.default
            for key, setting in self.settings.items()
        }

    def add_section(self, config: ConfigDict, name: str) -> None:
        """Adds the settings to `config` as the section `name`, keeping any values that it has."""
        if not self.settings:
            return
        section = ConfigDict(
            {key: placeholder(setting.value_type) for key, setting in self.settings.items()}
        )
        previous_values = config.get(name, {}).items()
        section.update({key: value for key, value in previous_values if value is not None})
        with config.unlocked():
            config[name] = section.lock() if config.is_locked else section
