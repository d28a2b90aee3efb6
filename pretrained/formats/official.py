"""The format of the authors' repository, microsoft/Swin-Transformer."""

from typing import Any, ClassVar

import numpy as np

from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.models.heads.classifier import ClassifierSpec
from swin_jax.models.variants import Architecture
from swin_jax.models.windows import Windows
from swin_jax.pretrained import pth
from swin_jax.pretrained.formats import loading_code
from swin_jax.pretrained.formats.base import FileContent, Tensors
from swin_jax.pretrained.formats.keys import OFFICIAL_BLOCK_MODULES, KeyTable
from swin_jax.pretrained.formats.mmdetection import OPENMMLAB_HEAD_MODULES
from swin_jax.pretrained.formats.model_args import create_timm_config, get_family, get_model_args
from swin_jax.pretrained.formats.pytorch import PyTorchFormat, describe_stage
from swin_jax.pretrained.metadata import CheckpointMetadata
from swin_jax.pretrained.weights import Weights

_MODEL_CLASSES = {
    "swin": ("models.swin_transformer", "SwinTransformer"),
    "swinv2": ("models.swin_transformer_v2", "SwinTransformerV2"),
    "swin_mlp": ("models.swin_mlp", "SwinMLP"),
}


class OfficialFormat(PyTorchFormat):
    name = "official"
    exported_heads: ClassVar = {
        ClassifierSpec: "Run this in a clone of microsoft/Swin-Transformer. "
        + loading_code.CLASSIFIER_USAGE
    }
    table = KeyTable(
        modules={
            "backbone.embed.proj": "patch_embed.proj",
            "backbone.embed.norm": "patch_embed.norm",
            "norm": "norm",
            "head": "head",
        },
        merge="layers.{previous}.downsample",
        blocks="layers.{stage}.blocks",
        block_modules=OFFICIAL_BLOCK_MODULES,
        head_modules=OPENMMLAB_HEAD_MODULES,
    )

    def get_default_preprocessing(self, architecture: Architecture) -> Preprocessing:
        size = architecture.image_size
        return Preprocessing(size, 1.0, squash=True) if size == 384 else Preprocessing(size)

    def has_official_class_order(self, metadata: CheckpointMetadata) -> bool:
        return not metadata.labels

    def supports_family(self, family: str, has_absolute_position: bool) -> bool:
        return True

    def find_stage_mismatch(self, architecture: Architecture, stage: int) -> str:
        side = architecture.get_stage_resolution(stage)
        window = architecture.stage_window(stage)
        feature_map = describe_stage(architecture, stage)
        if side % window:
            return f"the official code cannot pad {feature_map} to a multiple of window {window}"
        if side % 2 and stage + 1 < len(architecture.depths):
            return f"the official code cannot merge {feature_map}, whose side is odd"
        return ""

    def create_buffers(self, architecture: Architecture) -> Tensors:
        """Adds the attention mask of each shifted block."""
        buffers = super().create_buffers(architecture)
        for stage, depth in enumerate(architecture.depths):
            side = architecture.get_stage_resolution(stage)
            window = architecture.stage_window(stage)
            if architecture.mixer == "mlp" or side <= window:
                continue
            is_allowed = Windows.fit(side, side, window, shifted=True).mask()
            mask = np.where(is_allowed, 0, -100).astype(np.float32)
            for block in range(1, depth, 2):
                buffers[f"{self.table.get_blocks_prefix(stage)}{block}.attn_mask"] = mask
        return buffers

    def create_config(self, weights: Weights) -> dict[str, Any]:
        return create_timm_config(weights)

    def create_extra_files(self, weights: Weights, tensors: Tensors) -> dict[str, FileContent]:
        return super().create_extra_files(weights, tensors) | {
            "config.yaml": _generate_yaml_config(weights),
            "model.pth": lambda path: pth.write_state_dict(tensors, path),
        }

    def generate_loading_code(self, weights: Weights, directory: str) -> str:
        module, class_name = _MODEL_CLASSES[get_family(weights.architecture)]
        arguments = get_model_args(weights.architecture) | {"num_classes": len(weights.class_names)}
        return loading_code.generate_classifier_program(
            f"from {module} import {class_name}",
            loading_code.format_call(class_name, arguments),
            directory,
            weights.preprocessing,
        )


def _generate_yaml_config(weights: Weights) -> str:
    """For --cfg of the official main.py, whose loader has only its own crop and statistics."""
    arguments = get_model_args(weights.architecture)
    family = get_family(weights.architecture)
    lines = [
        "DATA:",
        f"  IMG_SIZE: {arguments.pop('img_size')}",
        f"  INTERPOLATION: {weights.preprocessing.interpolation}",
        "MODEL:",
        f"  TYPE: {family}",
        f"  NUM_CLASSES: {len(weights.class_names)}",
        f"  {family.upper()}:",
        *(f"    {key.upper()}: {value}" for key, value in arguments.items()),
        "TEST:",
        f"  CROP: {not weights.preprocessing.squash}",
    ]
    return "\n".join(lines) + "\n"
