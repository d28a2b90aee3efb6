"""The base classes of a head's hyperparameters, and of a model that has a head."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, ClassVar, Self

import numpy as np
from flax import nnx

from swin_jax.models.swin import Backbone
from swin_jax.models.variants import Architecture
from swin_jax.rules import Rule


@dataclasses.dataclass(frozen=True)
class HeadSpec(abc.ABC):
    """A head's hyperparameters. Each field is set by the task's config key of the same name.

    Attributes:
        task: The task of weights that have this head and do not name one.
        dense: Whether the backbone pads to whole patches and never shrinks its windows.
        default_image_size: For weights that do not state their size.
        max_aspect_ratio: If set, images keep their aspect ratio, and the long side is at most this
            many times the short side. Otherwise they are cropped to a square.
        shape_fields: The fields that fine-tuning inherits from weights with the same head.
        exported_settings: The task's settings that an export stores in config.json, each with the
            function that converts its JSON value, and the rule that the result must satisfy.
    """

    task: ClassVar[str]
    dense: ClassVar[bool] = False
    default_image_size: ClassVar[int] = 224
    max_aspect_ratio: ClassVar[Fraction | None] = None
    shape_fields: ClassVar[tuple[str, ...]] = ()
    exported_settings: ClassVar[Mapping[str, tuple[Callable[[Any], Any], Rule | None]]] = {}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Takes each field that `settings` has a value for, and ignores its other keys."""
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: settings[name] for name in names if settings.get(name) is not None})

    @abc.abstractmethod
    def build_model(self, backbone: Backbone, num_classes: int, **options: Any) -> "SwinModel":
        """Returns a new model around `backbone`. `options` are `dtype` and `rngs`."""

    def check_architecture(self, architecture: Architecture) -> None:  # noqa: B027
        """Raises ValueError if the head does not support this backbone."""

    def is_class_dependent(self, parameter_name: str) -> bool:
        """Whether a parameter of the head must be reinitialised for other classes."""
        return True


class SwinModel(nnx.Module):
    """A backbone with a head.

    A subclass puts its task-specific layers in the attribute `head`, which `head_only` and
    `head_rate_factor` refer to.

    Attributes:
        class_names: The name of each class. `pretrained.load` sets it.
        preprocess: Converts images or files to a normalised batch. `pretrained.load` sets it.
    """

    class_names: tuple[str, ...] = ()
    preprocess: Callable[[Any], np.ndarray] | None = None

    def __init__(self, spec: HeadSpec, backbone: Backbone, num_classes: int) -> None:
        self.spec = spec
        self.backbone = backbone
        self.num_classes = num_classes
