"""timm's format."""

import dataclasses
import re
from typing import Any, ClassVar

from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.models.heads.classifier import ClassifierSpec
from swin_jax.models.variants import VARIANTS, Architecture
from swin_jax.pretrained.files import SIZE_NAMES
from swin_jax.pretrained.formats import loading_code
from swin_jax.pretrained.formats.base import ModelFiles, Tensors
from swin_jax.pretrained.formats.model_args import create_timm_config
from swin_jax.pretrained.formats.official import OfficialFormat
from swin_jax.pretrained.formats.pytorch import PyTorchFormat, describe_stage
from swin_jax.pretrained.metadata import (
    CheckpointMetadata,
    check_supported,
    parse_labels,
    parse_square_size,
)
from swin_jax.pretrained.weights import Weights


class TimmFormat(PyTorchFormat):
    name = "timm"
    exported_heads: ClassVar = {ClassifierSpec: loading_code.CLASSIFIER_USAGE}
    table = dataclasses.replace(
        OfficialFormat.table,
        modules={**OfficialFormat.table.modules, "head": "head.fc"},
        merge="layers.{stage}.downsample",  # at the start of a stage, as here
    )

    def parse_config(
        self, config: dict[str, Any], files: ModelFiles, origin: str
    ) -> CheckpointMetadata:
        """Accepts any config, as timm's older ones have no key that identifies them."""
        name = config.get("architecture", "swin_")
        pretrained_cfg = config.get("pretrained_cfg", config)
        arguments = config.get("model_args") or {}
        check_supported(bool(re.match("swin(v2)?_(?!cr_)", name)), origin, f"is a {name}")
        pooling = arguments.get("global_pool", config.get("global_pool")) or "avg"
        check_supported(pooling == "avg", origin, f"has global_pool {pooling!r}")
        for option in ("act_layer", "norm_layer", "always_partition"):
            check_supported(not arguments.get(option), origin, f"sets {option}")

        variants = {word: VARIANTS[f"swin_{letter}"] for letter, word in SIZE_NAMES.items()}
        variant = variants.get(name.split("_")[1])
        labels = config.get("label_names") or pretrained_cfg.get("label_names") or ()
        fields: dict[str, Any] = {
            "depths": tuple(arguments.get("depths", variant.depths if variant else ())),
            "labels": parse_labels(labels),
            "is_official": pretrained_cfg.get("tag") == "ms_in22k",
        }
        if match := re.match(r"swinv2_.*_window(?:(12)to)?(\d+)_", name):
            default_windows = (12, 12, 12, 6) if match[1] else ()
            fields["window"], _ = parse_square_size(arguments.get("window_size", int(match[2])))
            pretrained_windows = arguments.get("pretrained_window_sizes", default_windows)
            fields["pretrained_windows"] = tuple(pretrained_windows)
        if "input_size" in pretrained_cfg:
            fields |= _parse_input_fields(pretrained_cfg, arguments.get("img_size"))
        return CheckpointMetadata(**fields)

    def get_default_preprocessing(self, architecture: Architecture) -> Preprocessing:
        size = architecture.image_size
        return Preprocessing(size, 1.0 if size == 384 else 0.9)

    def find_stage_mismatch(self, architecture: Architecture, stage: int) -> str:
        window = architecture.stage_window(stage)
        remainder = architecture.get_stage_resolution(stage) % window
        # With half a window left over, both orders give the wrapped tokens a window of their own.
        if remainder not in (0, window / 2) and architecture.depths[stage] > 1:
            return (
                f"timm pads after rolling, and {describe_stage(architecture, stage)} is not a"
                f" multiple of window {window}"
            )
        return ""

    def create_buffers(self, architecture: Architecture) -> Tensors:
        return {}

    def create_config(self, weights: Weights) -> dict[str, Any]:
        return create_timm_config(weights)

    def generate_loading_code(self, weights: Weights, directory: str) -> str:
        body = [
            'model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()',
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))",
            *loading_code.APPLY_TRANSFORM_LINES,
        ]
        imports = ["import json", "import timm"]
        return loading_code.generate_program(imports, directory, weights.preprocessing, body)


def _parse_input_fields(pretrained_cfg: dict[str, Any], image_size: Any) -> dict[str, Any]:
    """Returns the fields of `CheckpointMetadata` that describe the input."""
    size, warning = parse_square_size(image_size or pretrained_cfg["input_size"][1:])
    crop_mode = pretrained_cfg.get("crop_mode") or "center"
    if crop_mode not in ("center", "squash"):
        warning = f"its crop_mode is {crop_mode!r}, and swin-jax crops the centre"
    defaults = Preprocessing()
    preprocessing = Preprocessing(
        size,
        pretrained_cfg.get("crop_pct") or defaults.crop,
        crop_mode == "squash",
        pretrained_cfg.get("interpolation", defaults.interpolation),
        tuple(pretrained_cfg.get("mean", defaults.mean)),
        tuple(pretrained_cfg.get("std", defaults.std)),
    )
    return {"image_size": size, "preprocessing": preprocessing, "compatibility_warning": warning}
