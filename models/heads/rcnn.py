"""Mask R-CNN (arXiv 1703.06870) and Cascade Mask R-CNN with an FPN, as in mmdetection."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.dense import (
    Conv,
    ConvBnRelu,
    DenseModel,
    kaiming_normal,
    remove_batch_padding,
    xavier_uniform,
)
from swin_jax.models.kernels import dispatch
from swin_jax.models.kernels.sharding import map_examples
from swin_jax.models.layers import create_normal_initializer, linear, pad_to_multiple
from swin_jax.models.numerics import get_matmul_precision, upcast_to_float32
from swin_jax.models.ops import boxes as geometry
from swin_jax.models.ops.roi_align import FINEST_STRIDE, multiscale_roi_align
from swin_jax.models.swin import Backbone
from swin_jax.models.variants import Architecture
from swin_jax.rules import FRACTION_BELOW_ONE, require_range

SIZE_DIVISOR = 32  # images are padded to a multiple of the coarsest feature map's stride
BOX_ROI_SIZE = 7
MASK_ROI_SIZE = 14
# The standard deviations that normalise the box deltas of each cascade stage.
BBOX_DELTA_STDS = ((0.1, 0.1, 0.2, 0.2), (0.05, 0.05, 0.1, 0.1), (0.033, 0.033, 0.067, 0.067))
_PROPOSAL_NMS_THRESHOLD = 0.7
_DETECTION_NMS_THRESHOLD = 0.5


@dataclasses.dataclass(frozen=True)
class DetectorSpec(HeadSpec):
    """The hyperparameters of a Mask R-CNN head.

    Attributes:
        width: Channels of the feature pyramid. The fully connected layers have four times as many.
        cascade: Whether three stages refine the boxes, as in Cascade Mask R-CNN.
        masks: Whether to predict instance masks.
        proposals: The number of proposals per image in inference.
        max_detections: The maximum number of detections per image.
        min_score: Detections must have a score above this threshold.
    """

    task: ClassVar = "detection"
    dense: ClassVar = True
    default_image_size: ClassVar = 800
    max_aspect_ratio: ClassVar = Fraction(5, 3)
    shape_fields: ClassVar = ("width", "cascade")
    exported_settings: ClassVar = {
        "category_ids": (lambda ids: tuple(i if isinstance(i, str) else int(i) for i in ids), None),
        "proposals": (int, require_range(4, 4096)),
        "max_detections": (int, require_range(1, 4096)),
        "min_score": (float, FRACTION_BELOW_ONE),
    }

    width: int = 256
    cascade: bool = False
    masks: bool = True
    proposals: int = 1000
    max_detections: int = 100
    min_score: float = 0.05

    def build_model(self, backbone: Backbone, num_classes: int, **options: Any) -> "Detector":
        return Detector(self, backbone, num_classes, **options)

    def check_architecture(self, architecture: Architecture) -> None:
        if (len(architecture.depths), architecture.patch) != (4, 4):
            raise ValueError("Mask R-CNN needs a backbone with four stages and patch=4")

    def is_class_dependent(self, parameter_name: str) -> bool:
        is_box_regressor = parameter_name.startswith("head.boxes.") and ".deltas." in parameter_name
        return is_box_regressor or "classifier" in parameter_name


class Detections(NamedTuple):
    """Each image's detections, by descending score. Entries with a score of 0 are padding."""

    boxes: jax.Array  # (batch, detections, 4)
    scores: jax.Array  # (batch, detections)
    classes: jax.Array  # (batch, detections)
    masks: jax.Array | None  # (batch, detections, 28, 28): probabilities on a grid over each box


class RpnOutput(NamedTuple):
    """The anchors of one pyramid level, and the region proposal network's predictions for them."""

    anchors: jax.Array  # (anchors, 4)
    valid_mask: jax.Array  # (batch, anchors): False for anchors in the batch's padding
    logits: jax.Array  # (batch, anchors)
    deltas: jax.Array  # (batch, anchors, 4)


class ProposalNetwork(nnx.Module):
    """The region proposal network (RPN)."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        ratio_count = len(geometry.ANCHOR_RATIOS)
        self.conv = Conv(width, width, 3, create_normal_initializer(0.01), rngs=rngs)
        self.logits = Conv(width, ratio_count, 1, create_normal_initializer(0.01), rngs=rngs)
        self.deltas = Conv(width, 4 * ratio_count, 1, create_normal_initializer(0.01), rngs=rngs)

    def __call__(self, levels: Sequence[jax.Array], sizes: jax.Array) -> list[RpnOutput]:
        """Returns the outputs for `levels` and for a fifth level, the last subsampled by 2.

        `sizes`, (batch, 2), has each image's width and height.
        """
        padded_sizes = sizes + -sizes % SIZE_DIVISOR
        outputs = []
        for index, x in enumerate([*levels, levels[-1][:, ::2, ::2]]):
            anchors = geometry.generate_anchors(x.shape[1], x.shape[2], FINEST_STRIDE << index)
            centers = jnp.round((anchors[:, :2] + anchors[:, 2:]) / 2)
            x = jax.nn.relu(self.conv(x))
            logits = upcast_to_float32(self.logits(x)).reshape(len(x), -1)
            deltas = upcast_to_float32(self.deltas(x)).reshape(len(x), -1, 4)
            valid_mask = (centers < padded_sizes[:, None]).all(-1)
            outputs.append(RpnOutput(anchors, valid_mask, logits, deltas))
        return outputs


def generate_proposals(
    levels: Sequence[RpnOutput], sizes: jax.Array, pre_nms_count: int, post_nms_count: int
) -> tuple[jax.Array, jax.Array]:
    """Decodes the highest-scoring anchors and applies NMS within each level.

    Args:
        levels: The output of `ProposalNetwork`.
        sizes: Each image's width and height, (batch, 2).
        pre_nms_count: The maximum number of anchors per level that enter NMS.
        post_nms_count: The maximum number of proposals per image.

    Returns:
        The boxes, (batch, proposals, 4), and a mask, (batch, proposals), that is False for padding.
    """

    def select_level_proposals(level: RpnOutput, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = jnp.where(level.valid_mask, level.logits, -jnp.inf)
        logits, top_indices = jax.lax.top_k(logits, min(pre_nms_count, len(logits)))
        boxes = geometry.decode_boxes(level.anchors[top_indices], level.deltas[top_indices])
        boxes = geometry.clip_boxes(boxes, size)
        keep_mask = geometry.nms(boxes, logits > -jnp.inf, _PROPOSAL_NMS_THRESHOLD)
        return boxes, jnp.where(keep_mask, logits, -jnp.inf)

    def select_image_proposals(
        anchors: Sequence[jax.Array], outputs: Sequence[Sequence[jax.Array]], size: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        level_proposals = [
            select_level_proposals(RpnOutput(level_anchors, *output), size)
            for level_anchors, output in zip(anchors, outputs, strict=True)
        ]
        boxes, logits = map(jnp.concatenate, zip(*level_proposals, strict=True))
        logits, top_indices = jax.lax.top_k(logits, min(post_nms_count, len(logits)))
        return boxes[top_indices], logits > -jnp.inf

    outputs = jax.lax.stop_gradient(
        [(level.valid_mask, level.logits, level.deltas) for level in levels]
    )
    return map_examples(select_image_proposals, [level.anchors for level in levels], outputs, sizes)


def gather_rows(rows: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns `rows[i][indices[i]]` for each image `i` of the batch."""
    return jax.vmap(lambda rows, indices: rows[indices])(rows, indices)


class BoxHead(nnx.Module):
    """Two fully connected layers or, in a cascade, four convolutions and one such layer."""

    def __init__(
        self, spec: DetectorSpec, num_classes: int, *, dtype: np.dtype, rngs: nnx.Rngs
    ) -> None:
        hidden_width = 4 * spec.width
        roi_width = BOX_ROI_SIZE**2 * spec.width
        conv_count = 4 if spec.cascade else 0
        fc_input_widths = [roi_width] if spec.cascade else [roi_width, hidden_width]
        output_dtype = jnp.promote_types(dtype, jnp.float32)
        self.convs = nnx.List(
            ConvBnRelu(spec.width, spec.width, 3, rngs=rngs) for _ in range(conv_count)
        )
        self.fcs = nnx.List(
            linear(input_width, hidden_width, kernel_init=xavier_uniform, dtype=dtype, rngs=rngs)
            for input_width in fc_input_widths
        )
        self.classifier = linear(
            hidden_width,
            num_classes + 1,
            kernel_init=create_normal_initializer(0.01),
            dtype=output_dtype,
            rngs=rngs,
        )
        self.deltas = linear(
            hidden_width,
            4 * num_classes,
            kernel_init=create_normal_initializer(0.001),
            dtype=output_dtype,
            rngs=rngs,
        )

    def __call__(
        self, levels: Sequence[jax.Array], boxes: jax.Array, sample_mask: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Classifies and regresses `boxes`.

        Args:
            levels: The feature pyramid.
            boxes: (batch, boxes, 4).
            sample_mask: In training, the boxes that the batch statistics are computed from,
                (batch, boxes). If it is None, the running statistics are used.

        Returns:
            The logits, (batch, boxes, classes + 1), with the background last, and the deltas,
            (batch, boxes, classes, 4).
        """
        roi_features = multiscale_roi_align(levels, boxes, BOX_ROI_SIZE)
        x = einops.rearrange(roi_features, "b r y x c -> (b r) y x c")
        for conv in self.convs:
            x = conv(x, None if sample_mask is None else sample_mask.ravel())
        x = x.reshape(*boxes.shape[:2], -1)
        for layer in self.fcs:
            x = jax.nn.relu(layer(x))
        return self.classifier(x), self.deltas(x).reshape(*boxes.shape[:2], -1, 4)


def select_class_deltas(deltas: jax.Array, classes: jax.Array) -> jax.Array:
    """Returns the row of `deltas`, (..., classes, 4), at each index in `classes`, as (..., 4)."""
    return (deltas * jax.nn.one_hot(classes, deltas.shape[-2], dtype=bool)[..., None]).sum(axis=-2)


class MaskHead(nnx.Module):
    """Four convolutions, a 2x upsampling and a per-pixel classifier."""

    def __init__(self, width: int, num_classes: int, *, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List(Conv(width, width, 3, rngs=rngs) for _ in range(4))
        self.enlarge = Conv(width, width, 2, kaiming_normal, rngs=rngs)  # transposed, with stride 2
        self.classifier = Conv(width, num_classes, 1, rngs=rngs)

    def __call__(
        self, roi_features: jax.Array, classes: jax.Array, valid_mask: jax.Array
    ) -> jax.Array:
        """Returns the mask logits of each box's class, (batch, boxes, 28, 28).

        Args:
            roi_features: (batch, boxes, 14, 14, channels).
            classes: Each box's class, (batch, boxes).
            valid_mask: (batch, boxes). Where it is False, the logits are unspecified.
        """
        return dispatch.map_valid_boxes(self._compute_logits, valid_mask, roi_features, classes)

    def _compute_logits(self, roi_features: jax.Array, classes: jax.Array) -> jax.Array:
        x = einops.rearrange(roi_features, "b r y x c -> (b r) y x c")
        for conv in self.convs:
            x = jax.nn.relu(conv(x))
        x = dispatch.conv2d(
            x, einops.rearrange(self.enlarge.kernel[...], "dy dx i o -> 1 1 i (dy dx o)")
        )
        assert self.enlarge.bias is not None
        assert self.classifier.bias is not None
        x = einops.rearrange(x, "n y x (subpixel c) -> n y x subpixel c", subpixel=4)
        x = jax.nn.relu(x + self.enlarge.bias[...].astype(x.dtype))
        class_kernels = self.classifier.kernel[0, 0].T[classes.ravel()].astype(x.dtype)
        precision = get_matmul_precision(x.dtype)
        logits = jnp.einsum("nyxkc,nc->nyxk", x, class_kernels, precision=precision)
        logits = einops.rearrange(
            logits, "(b r) y x (dy dx) -> b r (y dy) (x dx)", b=len(classes), dy=2
        )
        return upcast_to_float32(logits) + self.classifier.bias[classes][..., None, None]


class DetectorHead(nnx.Module):
    """The feature pyramid network (FPN), the RPN, and each stage's box head and mask head."""

    def __init__(
        self,
        feature_channels: Sequence[int],
        num_classes: int,
        spec: DetectorSpec,
        *,
        dtype: np.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        self.laterals = nnx.List(
            Conv(width, spec.width, 1, xavier_uniform, rngs=rngs) for width in feature_channels
        )
        self.outputs = nnx.List(
            Conv(spec.width, spec.width, 3, xavier_uniform, rngs=rngs) for _ in feature_channels
        )
        self.rpn = ProposalNetwork(spec.width, rngs=rngs)
        stage_count = len(BBOX_DELTA_STDS) if spec.cascade else 1
        mask_head_count = stage_count if spec.masks else 0
        self.boxes = nnx.List(
            BoxHead(spec, num_classes, dtype=dtype, rngs=rngs) for _ in range(stage_count)
        )
        self.masks = nnx.List(
            MaskHead(spec.width, num_classes, rngs=rngs) for _ in range(mask_head_count)
        )

    def compute_fpn_features(self, features: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the pyramid level for each of the backbone's `features`, finest first."""
        levels = []
        x = None
        for stage in reversed(range(len(features))):
            upsampled = 0 if x is None else einops.repeat(x, "b y x c -> b (y 2) (x 2) c")
            x = self.laterals[stage](features[stage]) + upsampled
            levels.append(self.outputs[stage](x))
        return levels[::-1]


class Detector(DenseModel):
    """A Swin backbone with a Mask R-CNN head."""

    spec: DetectorSpec

    def __init__(
        self,
        spec: DetectorSpec,
        backbone: Backbone,
        num_classes: int,
        *,
        dtype: np.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(spec, backbone, num_classes)
        feature_channels = backbone.feature_channels
        self.head = DetectorHead(feature_channels, num_classes, spec, dtype=dtype, rngs=rngs)

    def __call__(self, images: jax.Array, sizes: jax.Array | None = None) -> Detections:
        """Detects objects in normalised `images`, (batch, height, width, 3).

        `sizes`, (batch, 2), has each image's width and height. If it is None and the batch is
        padded, each image is cropped and processed separately.
        """
        if sizes is None and (unpadded_images := remove_batch_padding(images)):
            results = (self._detect_objects(image, None) for image in unpadded_images)
            return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *results)
        return self._detect_objects(images, sizes)

    @jax.jit  # an eager call would compile hundreds of operations separately
    def _detect_objects(self, images: jax.Array, sizes: jax.Array | None) -> Detections:
        if sizes is None:
            sizes = jnp.tile(jnp.array(images.shape[2:0:-1]), (len(images), 1))
        spec = self.spec
        features = self.features(pad_to_multiple(images, SIZE_DIVISOR))
        levels = self.head.compute_fpn_features(features)
        boxes, valid_mask = generate_proposals(
            self.head.rpn(levels, sizes), sizes, spec.proposals, spec.proposals
        )

        stage_logits = []
        for head, delta_stds in zip(self.head.boxes, BBOX_DELTA_STDS, strict=False):
            logits, deltas = head(levels, boxes)
            class_boxes = geometry.decode_boxes(boxes[:, :, None], deltas, delta_stds)
            class_boxes = jax.vmap(geometry.clip_boxes)(class_boxes, sizes)
            boxes = select_class_deltas(class_boxes, logits[..., :-1].argmax(axis=-1))
            stage_logits.append(logits)
        scores = jax.nn.softmax(jnp.mean(jnp.stack(stage_logits), axis=0))[..., :-1]
        scores = jnp.where(valid_mask[..., None] & (scores > spec.min_score), scores, 0)
        boxes, scores, classes = jax.vmap(geometry.multiclass_nms, (0, 0, None, None))(
            class_boxes, scores, _DETECTION_NMS_THRESHOLD, spec.max_detections
        )
        if not spec.masks:
            return Detections(boxes, scores, classes, None)
        is_detection = scores > 0
        roi_features = multiscale_roi_align(levels, boxes * is_detection[..., None], MASK_ROI_SIZE)
        masks = jnp.stack([head(roi_features, classes, is_detection) for head in self.head.masks])
        return Detections(boxes, scores, classes, jax.nn.sigmoid(masks).mean(axis=0))
