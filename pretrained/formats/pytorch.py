"""What the formats of PyTorch libraries share: a state dict whose names a `KeyTable` gives."""

import abc
import dataclasses
import inspect
import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import safetensors.numpy

from swin_jax.errors import UserError
from swin_jax.inputs.decoding import conversion
from swin_jax.inputs.preprocessing import Preprocessing, create_preprocessing
from swin_jax.logging_setup import get_logger
from swin_jax.models import parameters
from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.classifier import ClassifierSpec
from swin_jax.models.mixers import compute_log_offsets
from swin_jax.models.parameters import Params
from swin_jax.models.variants import Architecture
from swin_jax.models.windows import get_relative_position_index
from swin_jax.pretrained import files
from swin_jax.pretrained.formats import shapes
from swin_jax.pretrained.formats.base import Checkpoint, FileContent, Format, Tensors
from swin_jax.pretrained.formats.keys import PATCH_KERNEL, KeyTable, get_attention_name
from swin_jax.pretrained.formats.model_args import get_family
from swin_jax.pretrained.metadata import CheckpointMetadata, create_extra_fields
from swin_jax.pretrained.weights import Weights

logger = get_logger(__name__)

POSITION_INDEX = "relative_position_index"
# Buffers that are computed from the window size here, or not needed.
_BUFFER_SUFFIXES = (POSITION_INDEX, shapes.OFFSET_TABLE, "attn_mask", "num_batches_tracked")
_PROBE_NAMES = (PATCH_KERNEL, "backbone.stages.1.merge.reduction.kernel", "head.kernel")


class PyTorchFormat(Format):
    """A subclass sets the class attributes, and overrides where its library differs.

    Attributes:
        name: The library's name in messages.
        table: Its names for the parameters.
        exported_heads: The heads that it has a model for, each with the README's sentence on it.
    """

    name: ClassVar[str]
    table: ClassVar[KeyTable]
    exported_heads: ClassVar[dict[type[HeadSpec], str]]

    # Import.

    def normalize_keys(self, tensors: Tensors) -> Tensors:
        """Removes the prefixes that wrappers such as DataParallel and a dense model add."""
        first_key = self.table.get_key("backbone.stages.0.blocks.0.norm1.scale")
        prefixes = {key.removesuffix(first_key) for key in tensors if key.endswith(first_key)}
        prefix = min(prefixes, key=len, default="")
        head_prefix = prefix.removesuffix("backbone.")
        return {
            key.removeprefix(prefix if key.startswith(prefix) else head_prefix): tensor
            for key, tensor in tensors.items()
        }

    def match_keys(self, tensors: Tensors) -> int:
        tensors = self.normalize_keys(tensors)
        if not (shapes.infer_mixer(tensors) and shapes.infer_depths(tensors, self.table)):
            return 0
        return sum(self.table.get_key(name) in tensors for name in _PROBE_NAMES)

    def get_default_preprocessing(self, architecture: Architecture) -> Preprocessing:
        """Returns that of the library's published classifiers, for a file without a config."""
        return Preprocessing(architecture.image_size)

    def has_official_class_order(self, metadata: CheckpointMetadata) -> bool:
        """Whether a 22k head would have its classes in the Swin authors' order."""
        return metadata.is_official and not metadata.labels

    def import_weights(self, checkpoint: Checkpoint) -> Weights:
        origin = checkpoint.origin
        tensors = self.normalize_keys(checkpoint.tensors)
        head, class_count = shapes.infer_head(tensors, self.table)
        metadata = _complete_metadata(checkpoint, tensors, head)
        head = head.from_settings(dataclasses.asdict(head) | metadata.task_settings)
        architecture = shapes.infer_architecture(tensors, self.table, metadata, head.dense, origin)
        params = self._read_params(tensors, architecture, head, class_count, origin)
        has_official_order = self.has_official_class_order(metadata)
        class_names = metadata.resolve_class_names(class_count, has_official_order, origin)
        if head.dense:
            fields = (metadata.preprocessing or Preprocessing()).get_pixel_fields()
            preprocessing = create_preprocessing(
                head.max_aspect_ratio,
                metadata.task_settings.get("short_side"),
                size=architecture.image_size,
                **fields | metadata.conversion_fields,
            )
            extra_fields: dict[str, Any] = {"task_settings": metadata.task_settings}
        else:
            preprocessing = metadata.preprocessing or self.get_default_preprocessing(architecture)
            preprocessing = dataclasses.replace(preprocessing, **metadata.conversion_fields)
            warning = (
                metadata.compatibility_warning
                or self.find_unsupported_feature(architecture, head)
                or self.find_size_mismatch(architecture, head)
            )
            extra_fields = {"compatibility_warning": warning, "problem_type": metadata.problem_type}
        return Weights(
            origin, architecture, params, class_names, preprocessing, head, **extra_fields
        )

    def is_unused_key(self, key: str, head: HeadSpec) -> bool:
        return key.endswith(_BUFFER_SUFFIXES)

    def _read_params(
        self,
        tensors: Tensors,
        architecture: Architecture,
        head: HeadSpec,
        class_count: int,
        origin: str,
    ) -> Params:
        """Converts `tensors`, which must be exactly those of the model."""
        tensors = {
            key: value for key, value in tensors.items() if not self.is_unused_key(key, head)
        }
        _, abstract_params = parameters.create_abstract_model(architecture, head, class_count or 1)
        is_headless = not class_count and isinstance(head, ClassifierSpec)  # it can be fine-tuned
        placeholders = {
            name: np.broadcast_to(np.False_, value.shape)
            for name, value in abstract_params.items()
            if not (is_headless and name.startswith("head."))
        }
        expected = self.table.convert_to_torch(placeholders, architecture.patch, head)
        if mismatch := parameters.describe_mismatch(tensors, expected):
            raise UserError(
                f"{origin} is not a complete Swin in the {self.name} format: {mismatch}"
            )
        params = {}
        for name in placeholders:
            value = self.table.read_parameter(tensors, name, head)
            # Quantised weights need scales that none of these formats has.
            if value.dtype.kind in "biu" or not np.isfinite(value).all():
                key = self.table.get_key(name, head)
                raise UserError(f"{origin}: {key!r} does not hold finite floats")
            params[name] = value.astype("float32", copy=False)
        return params

    # Export.

    def find_unsupported_feature(self, architecture: Architecture, head: HeadSpec) -> str:
        family = get_family(architecture)
        if not family:
            return (
                f"no PyTorch library has the mixer {architecture.mixer!r} with"
                f" post_norm={architecture.post_norm}"
            )
        if not architecture.shift:
            return "no PyTorch library has shift=False"
        if architecture.global_attention:
            return "no PyTorch library has global attention"
        if family != "swin_mlp" and architecture.position in ("absolute", "none"):
            return "no PyTorch library has a Swin without relative positions"
        if type(head) not in self.exported_heads:
            return f"{self.name} has no such {head.task} model"
        if head.dense and (family != "swin" or architecture.position != "relative"):
            return f"{self.name} has only a plain Swin V1 as a backbone"
        if not self.supports_family(family, has_absolute_position=False):
            return f"{self.name} has no SwinMLP"
        if not self.supports_family(family, architecture.position in ("absolute", "both")):
            return f"{self.name} has no absolute positions in this model"
        return ""

    def supports_family(self, family: str, has_absolute_position: bool) -> bool:
        """Whether the library has a classifier of a `model_args.get_family`."""
        return family != "swin_mlp" and not has_absolute_position

    def find_size_mismatch(self, architecture: Architecture, head: HeadSpec) -> str:
        if head.dense:  # the libraries' dense backbones pad as this one does
            return ""
        reasons = (self.find_stage_mismatch(architecture, stage) for stage in architecture.stages)
        return next(filter(None, reasons), "")

    def find_stage_mismatch(self, architecture: Architecture, stage: int) -> str:
        """Returns why the library's classifier would compute this stage differently, or ""."""
        return ""

    def create_buffers(self, architecture: Architecture) -> Tensors:
        """Returns the index and offset tables that the library saves beside the parameters."""
        buffers: Tensors = {}
        if architecture.mixer == "mlp":
            return buffers
        for stage, depth in enumerate(architecture.depths):
            window = architecture.stage_window(stage)
            tables = {POSITION_INDEX: get_relative_position_index(window, window).astype(np.int64)}
            if architecture.mixer == "cosine":
                offsets = compute_log_offsets(window, architecture.get_pretrained_window(stage))
                tables[shapes.OFFSET_TABLE] = offsets[None].astype(np.float32)
            for block in range(depth):
                for leaf, table in tables.items():
                    buffers[self.table.get_key(get_attention_name(stage, leaf, block))] = table
        return buffers

    def build_state_dict(
        self, params: Params, architecture: Architecture, head: HeadSpec
    ) -> Tensors:
        """Returns every tensor of the library's own checkpoints. `normalize_keys` accepts it."""
        head_params = {name: value for name, value in params.items() if name.startswith("head.")}
        other_params = {name: value for name, value in params.items() if name not in head_params}
        tensors = self.table.convert_to_torch(other_params, architecture.patch, head)
        tensors |= self.create_buffers(architecture)
        if head.dense:
            tensors = {f"backbone.{key}": tensor for key, tensor in tensors.items()}
        tensors |= self.table.convert_to_torch(head_params, architecture.patch, head)
        batch_norms = [k.removesuffix("running_var") for k in tensors if k.endswith("running_var")]
        return tensors | {
            f"{key}num_batches_tracked": np.zeros((), np.int64) for key in batch_norms
        }

    @abc.abstractmethod
    def create_config(self, weights: Weights) -> dict[str, Any]:
        """Returns the content of config.json."""

    def create_extra_files(self, weights: Weights, tensors: Tensors) -> dict[str, FileContent]:
        """Returns the files besides config.json, README.md and model.safetensors."""
        return {"conversion.py": inspect.getsource(conversion)}

    def create_files(self, weights: Weights, loading_code: str) -> dict[str, FileContent]:
        architecture, head, _ = weights.get_spec()
        tensors = self.build_state_dict(weights.params, architecture, head)
        # safetensors writes an array's memory in order, whatever its strides are.
        tensors = {key: np.asarray(tensor, order="C") for key, tensor in tensors.items()}

        def write_safetensors(path: Path) -> None:
            # Not save_file, whose result only its owner may read.
            path.write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))

        config = create_extra_fields(weights) | self.create_config(weights)
        readme = (
            f"# A Swin Transformer in the {self.name} format\n\nExported by swin-jax.\n\n"
            f"```python\n{loading_code}```\n\n{self.exported_heads[type(head)]}\n"
        )
        return {
            "config.json": format_json(config),
            "README.md": readme,
            **self.create_extra_files(weights, tensors),
            "model.safetensors": write_safetensors,
        }


def format_json(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"


def describe_stage(architecture: Architecture, stage: int) -> str:
    side = architecture.get_stage_resolution(stage)
    return f"the {side}x{side} feature map of stage {stage + 1}"


def _complete_metadata(
    checkpoint: Checkpoint, tensors: Tensors, head: HeadSpec
) -> CheckpointMetadata:
    """Adds the caller's assumptions, and a dense head's default size and stored labels."""
    metadata = checkpoint.metadata
    window, image_size = checkpoint.assumed_window, checkpoint.assumed_image_size
    if window and image_size and not metadata.window and shapes.is_window_unknown(tensors):
        logger.info(
            f"Assuming that {checkpoint.origin} was trained with window {window} at {image_size} px"
        )
        metadata = dataclasses.replace(metadata, window=window, image_size=image_size)
    if not head.dense:
        return metadata
    return dataclasses.replace(
        metadata,
        image_size=metadata.image_size or head.default_image_size,
        labels=metadata.labels or files.read_labels(checkpoint.path),
    )
