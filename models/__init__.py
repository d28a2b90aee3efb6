"""Swin Transformer models. Images are normalised and laid out (batch, height, width, 3)."""

import dataclasses
from typing import Any

from flax import nnx

from swin_jax.models import parameters
from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.classifier import Classifier, ClassifierSpec
from swin_jax.models.heads.rcnn import DetectorSpec
from swin_jax.models.heads.upernet import UperNetSpec
from swin_jax.models.inspection import attention_maps, summary
from swin_jax.models.kernels import selection
from swin_jax.models.mixers import MIXERS
from swin_jax.models.numerics import resolve_compute_dtype
from swin_jax.models.variants import VARIANTS, Architecture

__all__ = [
    "VARIANTS",
    "Architecture",
    "Classifier",
    "ClassifierSpec",
    "DetectorSpec",
    "UperNetSpec",
    "attention_maps",
    "create",
    "get_architecture",
    "summary",
]


def get_architecture(name: str, **overrides: Any) -> Architecture:
    """Returns `VARIANTS[name]` with the fields in `overrides` replaced."""
    if name not in VARIANTS:
        raise ValueError(f"unknown model {name!r}: choose one of {', '.join(VARIANTS)}")
    if (mixer := overrides.get("mixer", "attention")) not in MIXERS:
        raise ValueError(
            f"unknown mixer {mixer!r}: choose one of {', '.join(MIXERS)}, or give the config or"
            " program that registers it"
        )
    return dataclasses.replace(VARIANTS[name], **overrides)


def create(
    name: str,
    num_classes: int = 1000,
    *,
    dtype: str = "auto",
    kernels: str = "plain",
    seed: int = 0,
    head: HeadSpec = ClassifierSpec(),  # noqa: B008 (it is immutable)
    **overrides: Any,
) -> Any:
    """Returns a newly initialised model.

    Args:
        name: A key of `VARIANTS`, such as "swin_t".
        num_classes: The number of classes that the head predicts.
        dtype: The compute dtype: "bfloat16", "float32" or "auto". Parameters are float32.
        kernels: The back end: "plain", "cudnn", "fused" or "auto".
        seed: Seeds the initialisation.
        head: The head, such as `UperNetSpec()` or `DetectorSpec()`.
        **overrides: Fields of `Architecture`, such as image_size, window and drop_path.
    """
    architecture = get_architecture(name, **{"dense": head.dense} | overrides)
    compute_dtype = resolve_compute_dtype(dtype)
    kernels = selection.select_kernels(kernels, architecture, compute_dtype)
    return parameters.build_model(
        architecture, head, num_classes, dtype=compute_dtype, kernels=kernels, rngs=nnx.Rngs(seed)
    )
