"""Loads and exports weights: workdirs and PyTorch's formats, without needing PyTorch."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from swin_jax import storage
from swin_jax.errors import UserError
from swin_jax.inputs import imagenet
from swin_jax.inputs.dataset import create_placeholder_names
from swin_jax.inputs.preprocessing import create_preprocessing
from swin_jax.models import parameters
from swin_jax.models.heads.base import SwinModel
from swin_jax.models.heads.classifier import ClassifierSpec
from swin_jax.models.kernels import selection
from swin_jax.models.numerics import resolve_compute_dtype
from swin_jax.pretrained import files, formats, runs
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.pretrained.weights import Weights

Location = str | os.PathLike[str]


def read_weights(
    source: Location, window: int | None = None, image_size: int | None = None
) -> Weights:
    """Reads a short name, a Hugging Face id, a file, a directory or a workdir.

    `window` and `image_size` are those of a Swin V2's training, if its files do not state them.
    """
    origin = str(source) if storage.is_gcs_path(source) else os.fspath(source)
    path = storage.parse_path(source)
    if origin in files.SHORT_NAMES and not isinstance(source, str):
        origin = f"./{origin}"
    elif origin in files.SHORT_NAMES and path.exists():
        raise UserError(
            f"{origin!r} is both a short name and a path here: write ./{origin} for the path,"
            f" or {files.SHORT_NAMES[origin]} for the published weights"
        )
    if run := runs.find_run(path):
        return runs.read_run_weights(*run)
    return formats.import_weights(files.find_model_files(origin), origin, window, image_size)


def load(
    source: Location,
    num_classes: int | None = None,
    *,
    class_names: Sequence[str] | None = None,
    dtype: str = "auto",
    kernels: str = "plain",
    **overrides: Any,
) -> Any:
    """Returns a trained model, with its `class_names` and its `preprocess` function.

    Args:
        source: A short name such as "swin_t", a Hugging Face id, a file, a directory or a workdir.
        num_classes: Gives a classifier a new head of this size.
        class_names: Gives a classifier a new head, which keeps its rows for any of these classes.
        dtype: The compute dtype: "bfloat16", "float32" or "auto".
        kernels: The back end: "plain", "cudnn", "fused" or "auto".
        **overrides: Fields of `Architecture`, such as image_size, window and drop_path.
    """
    weights = read_weights(source, overrides.get("window"), overrides.get("image_size"))
    head = weights.get_spec().head
    if num_classes is not None or class_names is not None:
        if not isinstance(head, ClassifierSpec):
            raise UserError(
                f"{weights.origin} is for {weights.task}: training gives it new classes"
            )
        class_names = _select_class_names(weights, num_classes, class_names)
    if class_names is not None:
        weights = weights.assign_class_names(class_names).remap_classifier(class_names)
    weights.check_inference_ready("image_size" in overrides or class_names is not None)

    architecture = dataclasses.replace(weights.architecture, **overrides)
    if "pretrained_windows" not in overrides:
        architecture = architecture.inherit_pretrained_windows(weights.architecture)
    preprocessing = dataclasses.replace(weights.preprocessing, size=architecture.image_size)
    if head.max_aspect_ratio and "image_size" in overrides:
        fields = preprocessing.get_pixel_fields() | {"size": architecture.image_size}
        preprocessing = create_preprocessing(head.max_aspect_ratio, **fields)
    weights = weights.adapt_to_model(ModelSpec(architecture, head, preprocessing))
    kernels = selection.select_kernels(kernels, architecture, resolve_compute_dtype(dtype))
    graph, _ = parameters.create_abstract_model(
        architecture, head, len(weights.class_names), dtype, kernels
    )
    model = parameters.merge_model(graph, jax.device_put(weights.params))
    model.class_names = weights.class_names
    model.preprocess = preprocessing
    return model


def export(
    source: Location | Weights | SwinModel,
    format: str,
    output: Location,
    *,
    overwrite: bool = False,
) -> str:
    """Writes a directory that another library loads, and returns the code that loads it.

    Args:
        source: A model, or anything that `load` takes.
        format: A key of `formats.FORMATS`, such as "timm" or "transformers".
        output: A local directory.
        overwrite: Replaces files of the same names there. Otherwise they are an error.
    """
    if storage.is_gcs_path(output):
        raise UserError(f"export to a local directory, and copy that to {output}")
    if isinstance(source, nnx.Module):
        source = Weights.from_model(source)
    elif not isinstance(source, Weights):
        source = read_weights(source)
        source.check_inference_ready(has_explicit_size=False)
    return formats.export_weights(source, format, storage.parse_path(output), overwrite)


def _select_class_names(
    weights: Weights, num_classes: int | None, class_names: Sequence[str] | None
) -> Sequence[str] | None:
    """Returns the classes of the new head, or None to keep the old head."""
    if class_names is not None:
        if num_classes not in (None, len(class_names)):
            raise UserError(f"num_classes is {num_classes}, but there are {len(class_names)} names")
        return class_names
    if num_classes is None or num_classes == len(weights.class_names):
        return None
    is_22k_to_1k = (len(weights.class_names), num_classes) == (imagenet.NUM_CLASSES_22K, 1000)
    return imagenet.load_synsets_1k() if is_22k_to_1k else create_placeholder_names(num_classes)
