"""Task heads: one module for each model that is built on the backbone."""

from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.classifier import ClassifierSpec
from swin_jax.models.heads.rcnn import DetectorSpec
from swin_jax.models.heads.upernet import UperNetSpec

# The head that each task trains, by the task's name.
HEADS: dict[str, type[HeadSpec]] = {
    spec.task: spec for spec in (ClassifierSpec, UperNetSpec, DetectorSpec)
}
