"""The format of mmdetection, whose backbone mmsegmentation shares."""

import textwrap
from typing import Any, ClassVar

from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.rcnn import DetectorSpec
from swin_jax.models.heads.upernet import UperNetSpec
from swin_jax.pretrained import pth
from swin_jax.pretrained.formats.base import FileContent, Tensors
from swin_jax.pretrained.formats.keys import OFFICIAL_BLOCK_MODULES, KeyTable
from swin_jax.pretrained.formats.model_args import create_timm_config
from swin_jax.pretrained.formats.pytorch import PyTorchFormat
from swin_jax.pretrained.weights import Weights

# The Swin authors' dense checkpoints have these heads too, on the official backbone.
OPENMMLAB_HEAD_MODULES: dict[type[HeadSpec], dict[str, str]] = {
    UperNetSpec: {
        "pools.#": "decode_head.psp_modules.#.1",
        "bottleneck": "decode_head.bottleneck",
        "laterals.#": "decode_head.lateral_convs.#",
        "outputs.#": "decode_head.fpn_convs.#",
        "fuse": "decode_head.fpn_bottleneck",
        "classifier": "decode_head.conv_seg",
        "auxiliary": "auxiliary_head.convs.0",
        "auxiliary_classifier": "auxiliary_head.conv_seg",
    },
    DetectorSpec: {
        "laterals.#": "neck.lateral_convs.#.conv",
        "outputs.#": "neck.fpn_convs.#.conv",
        "rpn.conv": "rpn_head.rpn_conv",
        "rpn.logits": "rpn_head.rpn_cls",
        "rpn.deltas": "rpn_head.rpn_reg",
        "boxes.#.convs.#": "roi_head.bbox_head.#.shared_convs.#",
        "boxes.#.fcs.#": "roi_head.bbox_head.#.shared_fcs.#",
        "boxes.#.classifier": "roi_head.bbox_head.#.fc_cls",
        "boxes.#.deltas": "roi_head.bbox_head.#.fc_reg",
        "masks.#.convs.#": "roi_head.mask_head.#.convs.#.conv",
        "masks.#.enlarge": "roi_head.mask_head.#.upsample",
        "masks.#.classifier": "roi_head.mask_head.#.conv_logits",
    },
}


class MmdetectionFormat(PyTorchFormat):
    name = "mmdetection"
    exported_heads: ClassVar = {DetectorSpec: "Run `model` with `mmdet.apis.inference_detector`."}
    table = KeyTable(
        modules={
            "backbone.embed.proj": "patch_embed.projection",
            "backbone.embed.norm": "patch_embed.norm",
            "norm": "norm",
            "head": "head",
        },
        merge="stages.{previous}.downsample",
        blocks="stages.{stage}.blocks",
        block_modules={
            **OFFICIAL_BLOCK_MODULES,
            "attention": "attn.w_msa",
            "attention.qkv": "attn.w_msa.qkv",
            "attention.proj": "attn.w_msa.proj",
            "attention.position_mlp.fc1": "cpb_mlp.0",
            "attention.position_mlp.fc2": "cpb_mlp.2",
            "mlp.fc1": "ffn.layers.0.0",
            "mlp.fc2": "ffn.layers.1",
        },
        head_modules=OPENMMLAB_HEAD_MODULES,
        # It merges patches with Unfold, which orders the channels differently.
        axis_rules=(
            ("merge.reduction.kernel", "(x y c) o", "o (c y x)", {"y": 2, "x": 2}),
            ("merge.norm.scale", "(x y c)", "(c y x)", {"y": 2, "x": 2}),
            ("merge.norm.bias", "(x y c)", "(c y x)", {"y": 2, "x": 2}),
        ),
    )

    def create_config(self, weights: Weights) -> dict[str, Any]:
        return create_timm_config(weights)

    def create_extra_files(self, weights: Weights, tensors: Tensors) -> dict[str, FileContent]:
        # Versions 2 and 3 read the classes from different keys.
        meta = {"CLASSES": weights.class_names, "dataset_meta": {"classes": weights.class_names}}
        return {
            "model.pth": lambda path: pth.write_state_dict(tensors, path, "state_dict", meta=meta)
        }

    def generate_loading_code(self, weights: Weights, directory: str) -> str:
        return textwrap.dedent(f"""\
            from mmdet.apis import init_detector

            # CONFIG is mmdetection's for this model, with num_classes={len(weights.class_names)}.
            model = init_detector(CONFIG, {directory + "/model.pth"!r})
            """)
