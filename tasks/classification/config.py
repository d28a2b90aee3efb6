"""The classification task's definition. All of its keys are in the base config."""

from swin_jax.configs import base
from swin_jax.tasks.definition import TaskDefinition

CLASSIFICATION = TaskDefinition(
    "swin_jax.tasks.classification.task:Classification",
    target_type="label",
    metrics={"top1": "max", "top5": "max", "loss": "min"},
    optional_keys=base.OPTIONAL_KEYS,
    is_loss_separable=True,
)
