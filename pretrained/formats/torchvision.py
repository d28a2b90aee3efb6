"""torchvision's format. A detector is exported with torch_detector.py, a model of its parts."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from swin_jax.inputs.preprocessing import Preprocessing, compute_crop_fraction
from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.classifier import ClassifierSpec
from swin_jax.models.heads.rcnn import DetectorSpec
from swin_jax.models.parameters import Params
from swin_jax.models.variants import VARIANTS, Architecture
from swin_jax.pretrained.formats import loading_code
from swin_jax.pretrained.formats.base import FileContent, Tensors
from swin_jax.pretrained.formats.keys import OFFICIAL_BLOCK_MODULES, KeyTable
from swin_jax.pretrained.formats.model_args import (
    create_timm_config,
    find_size_letter,
    get_model_args,
)
from swin_jax.pretrained.formats.pytorch import POSITION_INDEX, PyTorchFormat, describe_stage
from swin_jax.pretrained.weights import Weights

# The short side before the crop, for each of its published weights.
_RESIZE_SIZES = {
    "swin_t": 232, "swin_s": 246, "swin_b": 238,
    "swin_v2_t": 260, "swin_v2_s": 260, "swin_v2_b": 272,
}  # fmt: skip
_DETECTOR_USAGE = (
    "`model(preprocess(image))` finds the objects in one Pillow image. It returns a dictionary of"
    " `boxes` in the resized image's pixels, `scores`, `labels` and, if it has learned them,"
    " `masks` of 28x28 probabilities across each box. `labels[i]` names class `i`."
)
_DETECTOR_MODULES = {
    "laterals.#": "fpn.inner_blocks.#.0",
    "outputs.#": "fpn.layer_blocks.#.0",
    "rpn.conv": "rpn.conv.0.0",
    "rpn.logits": "rpn.cls_logits",
    "rpn.deltas": "rpn.bbox_pred",
    "boxes.#.convs.#": "box_heads.#.convs.#",
    "boxes.#.fcs.#": "box_heads.#.fcs.#",
    "boxes.#.classifier": "box_heads.#.classifier",
    "boxes.#.deltas": "box_heads.#.deltas",
    "masks.#.convs.#": "mask_heads.#.0.#.0",
    "masks.#.enlarge": "mask_heads.#.1.conv5_mask",
    "masks.#.classifier": "mask_heads.#.1.mask_fcn_logits",
}


class TorchvisionFormat(PyTorchFormat):
    name = "torchvision"
    exported_heads: ClassVar = {
        ClassifierSpec: loading_code.CLASSIFIER_USAGE,
        DetectorSpec: _DETECTOR_USAGE,
    }
    table = KeyTable(
        modules={
            "backbone.embed.proj": "features.0.0",
            "backbone.embed.norm": "features.0.2",
            "norm": "norm",
            "head": "head",
        },
        merge="features.{even}",
        blocks="features.{odd}",
        block_modules={**OFFICIAL_BLOCK_MODULES, "mlp.fc1": "mlp.0", "mlp.fc2": "mlp.3"},
        head_modules={DetectorSpec: _DETECTOR_MODULES},
        conv_bn_modules={"conv": "0", "bn": "1"},
    )

    def normalize_keys(self, tensors: Tensors) -> Tensors:
        """Its V2 has one bias for q, k and v, and never uses that of k."""
        tensors = super().normalize_keys(tensors)
        for prefix in _list_prefixes(tensors, "logit_scale"):
            if np.ndim(tensors.get(f"{prefix}qkv.bias", 0)) == 1:
                q_bias, _, v_bias = np.array_split(tensors.pop(f"{prefix}qkv.bias"), 3)
                tensors |= {f"{prefix}q_bias": q_bias, f"{prefix}v_bias": v_bias}
        return tensors

    def get_default_preprocessing(self, architecture: Architecture) -> Preprocessing:
        size = architecture.image_size
        for name, resize_size in _RESIZE_SIZES.items():
            if VARIANTS[name] == architecture:
                return Preprocessing(size, compute_crop_fraction(size, resize_size))
        return Preprocessing(size)

    def find_unsupported_feature(self, architecture: Architecture, head: HeadSpec) -> str:
        if reason := super().find_unsupported_feature(architecture, head):
            return reason
        if head.dense and architecture.image_size <= 32 * architecture.window:
            return f"torchvision stops shifting on images up to {32 * architecture.window} px"
        return ""

    def find_stage_mismatch(self, architecture: Architecture, stage: int) -> str:
        if architecture.stage_window(stage) < architecture.stage_window(0):
            return (
                f"torchvision cannot shrink its bias table to {describe_stage(architecture, stage)}"
            )
        return ""

    def build_state_dict(
        self, params: Params, architecture: Architecture, head: HeadSpec
    ) -> Tensors:
        tensors = super().build_state_dict(params, architecture, head)
        for prefix in _list_prefixes(tensors, POSITION_INDEX):
            tensors[prefix + POSITION_INDEX] = tensors[prefix + POSITION_INDEX].ravel()
        for prefix in _list_prefixes(tensors, "q_bias"):
            q_bias, v_bias = tensors.pop(f"{prefix}q_bias"), tensors.pop(f"{prefix}v_bias")
            tensors[f"{prefix}qkv.bias"] = np.concatenate([q_bias, np.zeros_like(q_bias), v_bias])
        return tensors

    def create_config(self, weights: Weights) -> dict[str, Any]:
        return create_timm_config(weights)

    def create_extra_files(self, weights: Weights, tensors: Tensors) -> dict[str, FileContent]:
        files = super().create_extra_files(weights, tensors)
        if isinstance(weights.head, DetectorSpec):
            files["detector.py"] = Path(__file__).with_name("torch_detector.py").read_text()
        return files

    def generate_loading_code(self, weights: Weights, directory: str) -> str:
        architecture = weights.architecture
        arguments = get_model_args(architecture)
        del arguments["img_size"]
        arguments.pop("pretrained_window_sizes", None)  # V2 reads them from the saved offsets
        arguments |= {key: [arguments[key]] * 2 for key in ("patch_size", "window_size")}
        if isinstance(weights.head, DetectorSpec):
            return _generate_detector_program(weights, directory, arguments | vars(weights.head))

        is_v2 = architecture.mixer == "cosine"
        letter = find_size_letter(architecture)
        constructor = imported_names = "SwinTransformer"
        if letter in ("t", "s", "b") and architecture.stage_window(0) == (8 if is_v2 else 7):
            constructor = imported_names = f"swin_v2_{letter}" if is_v2 else f"swin_{letter}"
            arguments = {}
        elif is_v2:
            arguments |= {"block": "SwinTransformerBlockV2", "downsample_layer": "PatchMergingV2"}
            imported_names = "PatchMergingV2, SwinTransformer, SwinTransformerBlockV2"
        arguments["num_classes"] = len(weights.class_names)
        return loading_code.generate_classifier_program(
            f"from torchvision.models.swin_transformer import {imported_names}",
            loading_code.format_call(constructor, arguments),
            directory,
            weights.preprocessing,
        )


def _generate_detector_program(weights: Weights, directory: str, arguments: dict[str, Any]) -> str:
    constructor = loading_code.format_call("Detector", {"num_classes": "len(labels)"} | arguments)
    body = [
        'labels = json.load(open(f"{directory}/config.json"))["label_names"]',
        'Detector = runpy.run_path(f"{directory}/detector.py")["Detector"]',
        f"model = {constructor}.eval()",
        'model.load_state_dict(load_file(f"{directory}/model.safetensors"))',
    ]
    imports = ["import json", "from safetensors.torch import load_file"]
    return loading_code.generate_dense_program(imports, directory, weights.preprocessing, body)


def _list_prefixes(tensors: Tensors, suffix: str) -> list[str]:
    return [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]
