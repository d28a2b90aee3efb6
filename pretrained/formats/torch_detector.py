"""Swin Mask R-CNN and Cascade Mask R-CNN in PyTorch, with mmdetection's conventions.

This module supports inference only and depends only on torch and torchvision. swin-jax copies it
into each detector export in the torchvision format.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import ops
from torchvision.models import SwinTransformer
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

# Standard deviations of the (x, y, width, height) deltas in each cascade stage.
BBOX_DELTA_STDS = ((0.1, 0.1, 0.2, 0.2), (0.05, 0.05, 0.1, 0.1), (0.033, 0.033, 0.067, 0.067))
_MAX_LOG_SCALE = math.log(1000 / 16)


class Backbone(nn.Module):
    """torchvision's Swin, with a LayerNorm on the output of each stage."""

    def __init__(self, **swin_kwargs: Any) -> None:
        super().__init__()
        self.features = SwinTransformer(stochastic_depth_prob=0.0, **swin_kwargs).features
        self.widths = [swin_kwargs["embed_dim"] << stage for stage in range(4)]
        for stage, width in enumerate(self.widths):
            self.add_module(f"norm{stage}", nn.LayerNorm(width))

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        feature_maps = {}
        for stage in range(4):
            x = self.features[2 * stage : 2 * stage + 2](x)
            feature_maps[str(stage)] = getattr(self, f"norm{stage}")(x).permute(0, 3, 1, 2)
        return feature_maps


class BoxHead(nn.Module):
    """Predicts class logits and per-class box deltas from 7x7 RoI features."""

    def __init__(self, width: int, num_classes: int, cascade: bool) -> None:
        super().__init__()
        conv_count = 4 if cascade else 0
        self.convs = nn.Sequential(
            *(ops.Conv2dNormActivation(width, width) for _ in range(conv_count))
        )
        self.fcs = nn.ModuleList([nn.Linear(7 * 7 * width, 4 * width)])
        if not cascade:
            self.fcs.append(nn.Linear(4 * width, 4 * width))
        self.classifier = nn.Linear(4 * width, num_classes + 1)
        self.deltas = nn.Linear(4 * width, 4 * num_classes)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.convs(x).flatten(1)
        for layer in self.fcs:
            x = layer(x).relu()
        return self.classifier(x), self.deltas(x).unflatten(1, (-1, 4))


def generate_anchors(height: int, width: int, stride: int) -> Tensor:
    """Returns the (height * width * 3, 4) xyxy anchors of one pyramid level."""
    sqrt_ratios = torch.tensor([0.5, 1.0, 2.0]).sqrt()
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    unit_anchors = torch.stack([-1 / sqrt_ratios, -sqrt_ratios, 1 / sqrt_ratios, sqrt_ratios], 1)
    centers = stride * torch.stack([x, y, x, y], -1)
    return (centers[:, :, None] + 4 * stride * unit_anchors).reshape(-1, 4)


def decode_boxes(boxes: Tensor, deltas: Tensor, stds: Sequence[float] = (1,) * 4) -> Tensor:
    """Applies regression deltas to boxes, clamping the log scale at both ends as mmdetection does.

    Args:
        boxes: (N, 4) reference boxes, as xyxy.
        deltas: (N, K, 4) center offsets and log scales, in units of `stds`.
        stds: Standard deviations of the x, y, width and height deltas.

    Returns:
        (N, K, 4) boxes, as xyxy.
    """
    deltas = deltas * deltas.new_tensor(stds)
    boxes = boxes.to(deltas.dtype)[:, None]
    sizes = boxes[..., 2:] - boxes[..., :2]
    centers = boxes[..., :2] + 0.5 * sizes + deltas[..., :2] * sizes
    half_sizes = 0.5 * sizes * deltas[..., 2:].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def assign_pyramid_levels(boxes: Tensor) -> Tensor:
    """Returns each box's level index, 0 (stride 4) to 3, by equation 1 of the FPN paper."""
    levels = torch.floor(4 + torch.log2(ops.box_area(boxes).sqrt() / 224) + 1e-6)
    return levels.clamp(2, 5).long() - 2


def pool_roi_features(levels: Sequence[Tensor], boxes: Tensor, output_size: int) -> Tensor:
    """Applies RoIAlign to each box on its pyramid level.

    Args:
        levels: One image's (1, channels, height, width) feature maps, from stride 4 upwards.
        boxes: (N, 4) boxes, as xyxy in pixels.
        output_size: Height and width of each box's features.

    Returns:
        (N, channels, output_size, output_size) features.
    """
    level_indices = assign_pyramid_levels(boxes)
    roi_features = boxes.new_zeros(len(boxes), levels[0].shape[1], output_size, output_size)
    for index, feature_map in enumerate(levels[:4]):
        level_mask = level_indices == index
        roi_features[level_mask] = ops.roi_align(
            feature_map, [boxes[level_mask]], output_size, 1 / (4 << index), 0, aligned=True
        )
    return roi_features


class Detector(nn.Module):
    """Mask R-CNN with a Swin backbone.

    Args:
        num_classes: Number of classes, excluding the background.
        width: Channels of the feature pyramid.
        cascade: Whether to use three stages instead of one.
        masks: Whether to predict masks.
        proposals: Number of proposals kept per level before NMS, and in total after it.
        max_detections: Maximum number of detections per image.
        min_score: Score that a detection must exceed.
        **swin_kwargs: Arguments of torchvision's `SwinTransformer`.
    """

    def __init__(
        self,
        num_classes: int,
        width: int,
        cascade: bool,
        masks: bool,
        proposals: int,
        max_detections: int,
        min_score: float,
        **swin_kwargs: Any,
    ) -> None:
        super().__init__()
        self.proposal_count = proposals
        self.max_detections = max_detections
        self.min_score = min_score
        self.backbone = Backbone(**swin_kwargs)
        self.fpn = ops.FeaturePyramidNetwork(self.backbone.widths, width, LastLevelMaxPool())
        self.rpn = RPNHead(width, 3)
        stage_count = 3 if cascade else 1
        self.box_heads = nn.ModuleList(
            BoxHead(width, num_classes, cascade) for _ in range(stage_count)
        )
        self.mask_heads = nn.ModuleList(
            nn.Sequential(
                MaskRCNNHeads(width, [width] * 4, 1), MaskRCNNPredictor(width, width, num_classes)
            )
            for _ in range(stage_count if masks else 0)
        )

    def forward(self, image: Tensor, size: Sequence[int] | None = None) -> dict[str, Tensor]:
        """Detects the objects in one image.

        Args:
            image: (1, 3, height, width) normalized pixels.
            size: Height and width before padding. Defaults to those of `image`.

        Returns:
            "boxes" (N, 4) as xyxy in pixels, "scores" (N,), zero-based "labels" (N,) and, with
            mask heads, "masks" (N, 28, 28): probabilities on a grid that spans each box.
        """
        height, width = size or image.shape[2:]
        image = nn.functional.pad(image, (0, -image.shape[3] % 32, 0, -image.shape[2] % 32))
        levels = list(self.fpn(self.backbone(image)).values())
        boxes = self.generate_proposals(
            levels, (height, width), self.proposal_count, self.proposal_count
        )
        stage_logits = []
        for head, stds in zip(self.box_heads, BBOX_DELTA_STDS, strict=False):
            logits, deltas = head(pool_roi_features(levels, boxes, 7))
            class_boxes = decode_boxes(boxes, deltas, stds)
            class_boxes = ops.clip_boxes_to_image(class_boxes, (height, width))
            boxes = class_boxes[range(len(boxes)), logits[:, :-1].argmax(1)]
            stage_logits.append(logits)
        scores = torch.stack(stage_logits).mean(0).softmax(1)[:, :-1]
        rows, labels = torch.where(scores > self.min_score)
        boxes = class_boxes[rows, labels]
        scores = scores[rows, labels]
        keep = ops.batched_nms(boxes, scores, labels, 0.5)[: self.max_detections]
        detections = {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}
        if self.mask_heads:
            roi_features = pool_roi_features(levels, boxes[keep], 14)
            masks = [head(roi_features)[range(len(keep)), labels[keep]] for head in self.mask_heads]
            detections["masks"] = torch.stack(masks).sigmoid().mean(0)
        return detections

    def compute_rpn_outputs(
        self, levels: Sequence[Tensor], size: Sequence[int]
    ) -> list[list[Tensor]]:
        """Returns each level's anchors (A, 4), objectness logits (A,) and deltas (A, 4).

        Positions outside `size`, rounded up to a multiple of 32, are excluded.
        """
        level_outputs = []
        for index, outputs in enumerate(zip(*self.rpn(levels), strict=True)):
            stride = 4 << index
            height, width = (math.ceil((side + -side % 32) / stride) for side in size)
            logits, deltas = (x[0, :, :height, :width].permute(1, 2, 0) for x in outputs)
            anchors = generate_anchors(height, width, stride).to(logits)
            level_outputs.append([anchors, logits.flatten(), deltas.reshape(-1, 4)])
        return level_outputs

    def generate_proposals(
        self, levels: Sequence[Tensor], size: Sequence[int], pre_nms_top_n: int, post_nms_top_n: int
    ) -> Tensor:
        """Returns up to `post_nms_top_n` boxes, from the top `pre_nms_top_n` anchors per level."""
        level_boxes = []
        level_logits = []
        for anchors, logits, deltas in self.compute_rpn_outputs(levels, size):
            logits, top_indices = logits.topk(min(pre_nms_top_n, len(logits)))
            boxes = decode_boxes(anchors[top_indices], deltas[top_indices, None])[:, 0]
            boxes = ops.clip_boxes_to_image(boxes, size)
            keep = ops.nms(boxes, logits, 0.7)
            level_boxes.append(boxes[keep])
            level_logits.append(logits[keep])
        top_indices = torch.cat(level_logits).argsort(descending=True)[:post_nms_top_n]
        return torch.cat(level_boxes)[top_indices].detach()
