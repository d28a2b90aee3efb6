"""Trained weights with their metadata, and their transfer to another model."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from swin_jax.errors import UserError
from swin_jax.inputs import imagenet
from swin_jax.inputs.dataset import create_placeholder_names, is_same_class_list
from swin_jax.inputs.preprocessing import Preprocessing, create_preprocessing
from swin_jax.logging_setup import get_logger
from swin_jax.models import parameters
from swin_jax.models.heads.base import HeadSpec, SwinModel
from swin_jax.models.ops.resampling import resize_position_table
from swin_jax.models.parameters import Params
from swin_jax.models.variants import Architecture
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.training.workdir import Workdir

logger = get_logger(__name__)

# The classes of an official 22k head, where timm is not installed to name them.
PLACEHOLDER_CLASSES_22K = tuple(
    f"ImageNet-22k row {row}" for row in range(imagenet.NUM_CLASSES_22K)
)


@dataclasses.dataclass(frozen=True)
class Weights:
    """A trained model, independent of the format that it was read from.

    Attributes:
        origin: Names the source in messages.
        params: Float32 NumPy arrays, by the names of `models.parameters`.
        class_names: Empty if the file has no class layer.
        head: None if it belongs to a task that is not registered.
        task: The task that it was trained for. It defaults to the head's.
        task_settings: The keys of that task's config section that were stored with it.
        compatibility_warning: Why the source's own library would compute something else.
        problem_type: transformers' name for a head whose logits are not for a softmax.
        workdir: Where it was trained, if by this package, up to `step`.
    """

    origin: str
    architecture: Architecture
    params: Params = dataclasses.field(repr=False)
    class_names: tuple[str, ...] = dataclasses.field(repr=False)
    preprocessing: Preprocessing
    head: HeadSpec | None
    task: str = ""
    task_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    compatibility_warning: str = ""
    problem_type: str = ""
    workdir: Workdir | None = None
    step: int = 0

    def __post_init__(self) -> None:
        if self.head and not self.task:
            object.__setattr__(self, "task", self.head.task)

    @classmethod
    def from_model(cls, model: SwinModel) -> Self:
        architecture = model.backbone.architecture
        preprocessing = model.preprocess
        if not isinstance(preprocessing, Preprocessing):
            max_aspect_ratio = model.spec.max_aspect_ratio
            preprocessing = create_preprocessing(max_aspect_ratio, size=architecture.image_size)
        params = jax.device_get(parameters.split_model(model)[1])
        class_names = model.class_names or create_placeholder_names(model.num_classes)
        return cls("the model", architecture, params, class_names, preprocessing, model.spec)

    def get_spec(self) -> ModelSpec:
        if self.head is None:
            raise UserError(
                f"{self.origin} is for the task {self.task!r}: give the config or program that"
                " registers it"
            )
        return ModelSpec(self.architecture, self.head, self.preprocessing)

    def get_inference_settings(self) -> dict[str, Any]:
        """Returns the values for the task's config section. "classes" is the number of classes."""
        head_fields = dataclasses.asdict(self.get_spec().head)
        return head_fields | {"classes": len(self.class_names)} | self.task_settings

    def check_inference_ready(self, has_explicit_size: bool) -> None:
        """Rejects weights that would not give their own library's results without training."""
        if not (self.class_names or self.workdir):  # a run's task may have no classes
            raise UserError(f"{self.origin} has no classifier head: it can only be fine-tuned")
        if self.problem_type:
            raise UserError(
                f"{self.origin} has the problem_type {self.problem_type!r}, and swin-jax has only"
                " single-label classifiers: it can only be fine-tuned"
            )
        if self.compatibility_warning and not has_explicit_size:
            raise UserError(
                f"{self.origin} would give other results here: {self.compatibility_warning}."
                " Fine-tune it, or set image_size to use it anyway"
            )

    def assign_class_names(self, class_names: Sequence[str]) -> Self:
        """Names unnamed classes after `class_names`, if their number and order must be the same."""
        # Dense formats number their classes. For directories, timm sorts naturally and ignores
        # case, so where that differs from a plain sort, the order is unknown.
        has_fixed_order = self.head is not None and self.head.dense
        is_sorted = list(class_names) == sorted(class_names, key=_get_natural_sort_key)
        is_unnamed = self.class_names == create_placeholder_names(len(class_names))
        if is_unnamed and (has_fixed_order or is_sorted):
            return dataclasses.replace(self, class_names=tuple(class_names))
        return self

    def remap_classifier(self, class_names: Sequence[str]) -> Self:
        """Keeps a linear head's row for each class that it has by name. The others are zero."""
        if tuple(class_names) == self.class_names and not self.problem_type:
            return self
        lacks_22k_names = len(self.class_names) == imagenet.NUM_CLASSES_22K and not (
            imagenet.is_wordnet_id(self.class_names[0]) or imagenet.load_synsets_22k()
        )
        if lacks_22k_names and any(map(imagenet.is_wordnet_id, class_names)):
            raise UserError(
                f"selecting rows of {self.origin} needs the ImageNet-22k class list that comes with"
                " timm: run `pip install --no-deps timm`, which does not install PyTorch"
            )
        old_rows = {name: row for row, name in enumerate(self.class_names)}
        if self.class_names == create_placeholder_names(len(old_rows)) or self.problem_type:
            old_rows = {}
        row_map = {row: old_rows[name] for row, name in enumerate(class_names) if name in old_rows}
        width = len(self.params["norm.bias"])
        head_params = {
            "head.kernel": np.zeros((width, len(class_names)), np.float32),
            "head.bias": np.zeros(len(class_names), np.float32),
        }
        outcome = "reset to zero"
        if row_map:
            for name, array in head_params.items():
                array[..., list(row_map)] = self.params[name][..., list(row_map.values())]
            new_count = len(class_names) - len(row_map)
            outcome = f"{len(row_map):,} rows selected by name, {new_count:,} reset to zero"
        logger.info(
            f"New head for {len(class_names):,} classes instead of {len(self.class_names):,}:"
            f" {outcome}"
        )
        return dataclasses.replace(
            self, params=self.params | head_params, class_names=tuple(class_names), problem_type=""
        )

    def replace_head(self, head: HeadSpec, new_params: Params, class_names: Sequence[str]) -> Self:
        """Keeps the backbone, and each other array that has the same meaning with `head`.

        `new_params` is a newly initialised model with that head, and supplies the rest.
        """
        is_same_head = type(self.head) is type(head)
        has_same_classes = is_same_class_list(self.class_names, class_names)

        def is_transferable(name: str) -> bool:
            if name.startswith("backbone."):
                return True
            if name not in new_params or new_params[name].shape != self.params[name].shape:
                return False
            if not name.startswith("head."):  # a norm between the backbone and the head
                return True
            return is_same_head and (has_same_classes or not head.is_class_dependent(name))

        kept_params = {name: self.params[name] for name in filter(is_transferable, self.params)}
        added_params = {
            name: value
            for name, value in new_params.items()
            if name not in kept_params and not name.startswith("backbone.")
        }
        if added_params:
            logger.info(f"New weights for {'some of' if is_same_head else 'all of'} the head")
        return dataclasses.replace(
            self,
            params=kept_params | added_params,
            class_names=tuple(class_names),
            head=head,
            task=head.task,
            compatibility_warning="",
        )

    def adapt_to_model(self, spec: ModelSpec) -> Self:
        """Resizes the learned positions for `spec`. Any other difference in shape is an error."""
        _, abstract_params = parameters.create_abstract_model(
            spec.architecture, spec.head, len(self.class_names)
        )
        params = dict(self.params)
        window_changes = set()
        for name in params.keys() & abstract_params.keys():
            if not name.endswith(("bias_table", ".position")):
                continue
            old_rows, new_rows = len(params[name]), abstract_params[name].shape[0]
            if old_rows != new_rows:
                old_side, new_side = math.isqrt(old_rows), math.isqrt(new_rows)
                params[name] = np.asarray(resize_position_table(params[name], (new_side, new_side)))
                if name.endswith("bias_table"):
                    window_changes.add(f"{(old_side + 1) // 2} to {(new_side + 1) // 2}")
        if mismatch := parameters.describe_mismatch(params, abstract_params):
            raise UserError(
                f"{self.origin} does not match the config's model: {mismatch}."
                " A config that sets no model.* key, such as finetune, takes the weights' model"
            )
        if window_changes:
            windows = ", ".join(sorted(window_changes))
            logger.info(f"Resized the position bias tables from window {windows}")
        if self.compatibility_warning:
            logger.info(
                f"Results differ from those of {self.origin} in PyTorch:"
                f" {self.compatibility_warning}"
            )
        return dataclasses.replace(self, params=params, **spec._asdict())


def _get_natural_sort_key(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]
