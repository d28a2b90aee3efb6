"""The mmsegmentation and mmdetection checkpoint layouts, with keys from their source code."""

import numpy as np
import pytest
import torch
from oracles import convert_to_torch
from torch.nn import functional

from dense_helpers import CLASS_NAMES, create_random_task
from swin_jax import pretrained
from swin_jax.pretrained.formats import FORMATS

BACKBONE_MODULES = {
    "official": "patch_embed.proj layers.0.blocks.0.attn.qkv layers.1.blocks.0.mlp.fc2"
    " layers.0.downsample.reduction norm0 norm2",
    "mmdetection": "patch_embed.projection stages.0.blocks.0.attn.w_msa.qkv"
    " stages.1.blocks.0.ffn.layers.0.0 stages.0.downsample.reduction norm0 norm2",
}
HEAD_MODULES = {
    "upernet": "decode_head.conv_seg decode_head.psp_modules.3.1.bn decode_head.bottleneck.conv"
    " decode_head.lateral_convs.1.conv decode_head.fpn_convs.0.bn decode_head.fpn_bottleneck.conv"
    " auxiliary_head.convs.0.conv auxiliary_head.conv_seg",
    "mask_rcnn": "neck.lateral_convs.3.conv neck.fpn_convs.0.conv rpn_head.rpn_conv"
    " rpn_head.rpn_cls rpn_head.rpn_reg roi_head.bbox_head.shared_fcs.1 roi_head.bbox_head.fc_cls"
    " roi_head.bbox_head.fc_reg roi_head.mask_head.convs.3.conv roi_head.mask_head.upsample"
    " roi_head.mask_head.conv_logits",
    "cascade": "roi_head.bbox_head.2.shared_convs.3.bn roi_head.bbox_head.0.shared_fcs.0"
    " roi_head.bbox_head.1.fc_cls roi_head.mask_head.2.upsample",
}


@pytest.mark.parametrize("layout", BACKBONE_MODULES)
@pytest.mark.parametrize("head", HEAD_MODULES)
def test_checkpoint_round_trip_is_bit_exact(tmp_path, head, layout):
    task = "segmentation" if head == "upernet" else "detection"
    overrides = {"detection.cascade": head == "cascade"} if task == "detection" else {}
    _, weights = create_random_task(task, **overrides)
    tensors = FORMATS[layout].build_state_dict(weights.params, weights.architecture, weights.head)
    modules = [f"backbone.{name}" for name in BACKBONE_MODULES[layout].split()]
    modules += HEAD_MODULES[head].split()
    assert {f"{module}.weight" for module in modules} <= tensors.keys()
    state_dict = {key: torch.tensor(value.copy()) for key, value in tensors.items()}
    meta = (
        {"CLASSES": CLASS_NAMES}
        if layout == "official"
        else {"dataset_meta": {"classes": CLASS_NAMES}}
    )
    torch.save({"meta": meta, "state_dict": state_dict, "optimizer": {}}, tmp_path / "latest.pth")
    restored = pretrained.read_weights(tmp_path / "latest.pth")
    assert (restored.task, restored.class_names) == (task, CLASS_NAMES)
    np.testing.assert_equal(restored.params, weights.params)


def test_mmdetection_layout_merges_patches_in_unfold_order():
    task, weights = create_random_task("detection")
    feature_map = np.random.default_rng(0).standard_normal((1, 6, 4, 8), np.float32)
    tensors = FORMATS["mmdetection"].build_state_dict(
        weights.params, weights.architecture, weights.head
    )
    scale, bias, kernel = (
        torch.tensor(tensors[f"backbone.stages.0.downsample.{key}"].copy())
        for key in ("norm.weight", "norm.bias", "reduction.weight")
    )
    patches = functional.unfold(convert_to_torch(feature_map), 2, stride=2).mT
    expected = functional.layer_norm(patches, (32,), scale, bias) @ kernel.T
    actual = task.build_model(weights.params).backbone.stages[1].merge(feature_map)
    np.testing.assert_allclose(actual.reshape(1, 6, 16), expected, atol=1e-5)
