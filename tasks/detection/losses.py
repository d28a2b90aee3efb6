"""Anchor and proposal sampling, training targets and losses of Mask R-CNN and its cascade."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from swin_jax.models.heads import rcnn
from swin_jax.models.heads.rcnn import gather_rows
from swin_jax.models.kernels.sharding import map_examples
from swin_jax.models.ops import boxes as geometry
from swin_jax.models.ops.boxes import AssignResult
from swin_jax.models.ops.roi_align import compute_axis_weights, multiscale_roi_align
from swin_jax.tasks.task import Batch

_RPN_SAMPLE_COUNT = 256
_STAGE_IOU_THRESHOLDS = (0.5, 0.6, 0.7)  # the minimum IoU of a positive proposal
_STAGE_LOSS_WEIGHTS = (1.0, 0.5, 0.25)
_GIOU_WEIGHT = 10


class SampledBoxes(NamedTuple):
    """The anchors or proposals that a loss is computed on, and their ground-truth assignments."""

    boxes: jax.Array  # (batch, sample_count, 4)
    matches: AssignResult


def compute_losses(
    model: rcnn.Detector,
    feature_maps: list[jax.Array],
    batch: Batch,
    keys: jax.Array,
    sample_count: int,
) -> tuple[dict[str, jax.Array], list[SampledBoxes]]:
    """Computes the RPN losses and the losses of each R-CNN stage.

    Args:
        model: The detector.
        feature_maps: The (batch, height, width, channels) output of each backbone stage.
        batch: Has "size" (batch, 2), "boxes" (batch, objects, 4), "classes" (batch, objects) and,
            for a model with mask heads, "masks". A padding object has class -1.
        keys: (batch,) PRNG keys for sampling.
        sample_count: The number of proposals sampled per image in each stage.

    Returns:
        The scalar losses, each a mean over the samples of the entire batch: "rpn_cls", "rpn_bbox"
        and, for each stage N from 1, "cls_N", "bbox_N" and (with mask heads) "mask_N". Also the
        sampled anchors, followed by the sampled proposals of each stage.
    """
    spec = model.spec
    head = model.head
    image_sizes = batch["size"]
    rpn_keys, *stage_keys = jax.vmap(lambda key: jax.random.split(key, 4), out_axes=1)(keys)
    fpn_features = head.compute_fpn_features(feature_maps)
    rpn_outputs = head.rpn(fpn_features, image_sizes)
    losses, sampled_anchors = _compute_rpn_losses(rpn_outputs, batch, rpn_keys, spec.cascade)
    post_nms_count = 2 * spec.proposals if spec.cascade else spec.proposals
    proposals, valid_mask = rcnn.generate_proposals(
        rpn_outputs, image_sizes, 2 * spec.proposals, post_nms_count
    )

    all_samples = [sampled_anchors]
    for stage, box_head in enumerate(head.boxes):
        delta_stds = rcnn.BBOX_DELTA_STDS[stage]
        proposal_count = proposals.shape[1]
        sampled_indices, samples = _sample_proposals(
            proposals,
            valid_mask,
            batch,
            stage_keys[stage],
            iou_threshold=_STAGE_IOU_THRESHOLDS[stage],
            match_low_quality=not spec.cascade,
            sample_count=sample_count,
        )
        boxes, (gt_indices, positive_mask, negative_mask) = samples
        sample_mask = positive_mask | negative_mask
        logits, deltas = box_head(fpn_features, boxes, sample_mask)
        background_class = logits.shape[-1] - 1
        labels = jnp.where(
            positive_mask, gather_rows(batch["classes"], gt_indices), background_class
        )
        regression_classes = jnp.where(positive_mask, labels, logits[..., :-1].argmax(axis=-1))
        deltas = rcnn.select_class_deltas(deltas, regression_classes)
        gt_boxes = gather_rows(batch["boxes"], gt_indices)
        refined_boxes = geometry.decode_boxes(boxes, deltas, delta_stds)
        if spec.cascade:
            regression_losses = _GIOU_WEIGHT * (1 - geometry.compute_giou(refined_boxes, gt_boxes))
        else:
            target_deltas = geometry.encode_boxes(boxes, gt_boxes, delta_stds)
            regression_losses = jnp.abs(deltas - target_deltas).sum(axis=-1)
        classification_losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        stage_losses = {
            "cls": _compute_masked_mean(classification_losses, sample_mask, sample_mask),
            "bbox": _compute_masked_mean(regression_losses, positive_mask, sample_mask),
        }
        if spec.masks:
            foreground = jax.tree.map(lambda rows: rows[:, : sample_count // 4], samples)
            stage_losses["mask"] = _compute_mask_loss(
                head.masks[stage], fpn_features, foreground, batch
            )
        for name, loss in stage_losses.items():
            losses[f"{name}_{stage + 1}"] = _STAGE_LOSS_WEIGHTS[stage] * loss
        all_samples.append(samples)
        proposals = jax.lax.stop_gradient(jax.vmap(geometry.clip_boxes)(refined_boxes, image_sizes))
        # Drop the ground-truth boxes, because the next stage appends them again.
        valid_mask = sample_mask & (sampled_indices < proposal_count)
    return losses, all_samples


def _compute_masked_mean(values: jax.Array, mask: jax.Array, counts: jax.Array) -> jax.Array:
    """Returns the sum of `values` where `mask` is true, divided by max(`counts.sum()`, 1)."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(counts.sum(), 1)


def _compute_rpn_losses(
    rpn_outputs: list[rcnn.RpnOutput], batch: Batch, keys: jax.Array, cascade: bool
) -> tuple[dict[str, jax.Array], SampledBoxes]:
    """Returns the "rpn_cls" and "rpn_bbox" losses, and the sampled anchors."""
    anchors = jnp.concatenate([level.anchors for level in rpn_outputs])
    valid_mask = jnp.concatenate([level.valid_mask for level in rpn_outputs], axis=1)
    logits = jnp.concatenate([level.logits for level in rpn_outputs], axis=1)
    deltas = jnp.concatenate([level.deltas for level in rpn_outputs], axis=1)
    if cascade:  # the Cascade R-CNN recipe ignores anchors that cross the image border
        starts_inside = (anchors[:, :2] >= 0).all(-1)
        ends_inside = (anchors[:, 2:] < batch["size"][:, None]).all(-1)
        valid_mask &= starts_inside & ends_inside

    def sample_image_anchors(
        anchors: jax.Array,
        key: jax.Array,
        valid_mask: jax.Array,
        gt_boxes: jax.Array,
        gt_classes: jax.Array,
    ) -> tuple[jax.Array, AssignResult]:
        matches = geometry.assign_boxes(
            anchors, valid_mask, gt_boxes, gt_classes >= 0, (0.3, 0.7), match_low_quality=True
        )
        return geometry.sample_boxes(key, matches, _RPN_SAMPLE_COUNT, _RPN_SAMPLE_COUNT // 2)

    sampled_indices, matches = map_examples(
        sample_image_anchors, anchors, keys, valid_mask, batch["boxes"], batch["classes"]
    )
    gt_indices, positive_mask, negative_mask = matches
    boxes = anchors[sampled_indices]
    sampled_deltas = gather_rows(deltas, sampled_indices)
    target_deltas = geometry.encode_boxes(boxes, gather_rows(batch["boxes"], gt_indices))
    errors = sampled_deltas - target_deltas
    regression_losses = 9 * optax.huber_loss(errors, delta=1 / 9) if cascade else jnp.abs(errors)
    classification_losses = optax.sigmoid_binary_cross_entropy(
        gather_rows(logits, sampled_indices), positive_mask
    )
    counts = jnp.maximum(jnp.stack([positive_mask, negative_mask]).sum(axis=2), 1)
    sample_mask = positive_mask | negative_mask
    losses = {
        "rpn_cls": _compute_masked_mean(classification_losses, sample_mask, counts),
        "rpn_bbox": _compute_masked_mean(regression_losses.sum(axis=-1), positive_mask, counts),
    }
    return losses, SampledBoxes(boxes, matches)


def _sample_proposals(
    proposals: jax.Array,
    valid_mask: jax.Array,
    batch: Batch,
    keys: jax.Array,
    iou_threshold: float,
    match_low_quality: bool,
    sample_count: int,
) -> tuple[jax.Array, SampledBoxes]:
    """Samples `sample_count` boxes per image, of which at most a quarter are positive.

    Returns:
        The indices into `proposals` concatenated with the ground-truth boxes, and the samples.
    """

    def sample_image_proposals(
        _: None,
        key: jax.Array,
        boxes: jax.Array,
        valid_mask: jax.Array,
        gt_boxes: jax.Array,
        gt_mask: jax.Array,
    ) -> tuple[jax.Array, SampledBoxes]:
        matches = geometry.assign_boxes(
            boxes, valid_mask, gt_boxes, gt_mask, (iou_threshold, iou_threshold), match_low_quality
        )
        gt_matches = AssignResult(jnp.arange(len(gt_boxes)), gt_mask, jnp.zeros_like(gt_mask))
        boxes, matches = jax.tree.map(
            jnp.append, (boxes.ravel(), matches), (gt_boxes.ravel(), gt_matches)
        )
        indices, matches = geometry.sample_boxes(key, matches, sample_count, sample_count // 4)
        return indices, SampledBoxes(boxes.reshape(-1, 4)[indices], matches)

    gt_mask = batch["classes"] >= 0
    return map_examples(
        sample_image_proposals, None, keys, proposals, valid_mask, batch["boxes"], gt_mask
    )


def _compute_mask_loss(
    head: rcnn.MaskHead, fpn_features: list[jax.Array], samples: SampledBoxes, batch: Batch
) -> jax.Array:
    """Returns the mean binary cross-entropy of the masks of the positive `samples`."""
    boxes, (gt_indices, positive_mask, _) = samples
    roi_features = multiscale_roi_align(
        fpn_features, boxes * positive_mask[..., None], rcnn.MASK_ROI_SIZE
    )
    labels = jnp.maximum(gather_rows(batch["classes"], gt_indices), 0)
    logits = head(roi_features, labels, positive_mask)
    gt_masks = gather_rows(batch["masks"], gt_indices)
    gt_boxes = gather_rows(batch["boxes"], gt_indices)
    targets = compute_mask_targets(gt_masks, gt_boxes, boxes, logits.shape[-1])
    sample_mask = positive_mask & gt_masks.any(axis=(-2, -1))  # an object may have no mask
    mask_losses = optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=(-2, -1))
    return _compute_masked_mean(mask_losses, sample_mask, sample_mask)


def compute_mask_targets(
    gt_masks: jax.Array, gt_boxes: jax.Array, boxes: jax.Array, output_size: int
) -> jax.Array:
    """Crops and resizes each ground-truth mask to its sampled box.

    Args:
        gt_masks: (..., mask_size, mask_size) values from 0 to 255. Each spans its ground-truth box.
        gt_boxes: (..., 4) XYXY ground-truth boxes.
        boxes: (..., 4) XYXY sampled boxes.
        output_size: The height and width of a target.

    Returns:
        (..., output_size, output_size) boolean targets.
    """
    mask_size = gt_masks.shape[-1]
    origin = jnp.tile(gt_boxes[..., :2], 2)
    extent = jnp.tile(gt_boxes[..., 2:] - gt_boxes[..., :2], 2)
    # `boxes` in the pixel coordinates of the mask, zero-padded by one pixel on each side.
    rois = (boxes - origin) / jnp.maximum(extent, 1e-6) * mask_size + 1
    padded_size = mask_size + 2
    x_weights, y_weights = (
        compute_axis_weights(rois[..., i], rois[..., i + 2], output_size, padded_size)[..., 1:-1]
        for i in (0, 1)
    )
    resized_masks = jnp.einsum(
        "...iy,...yx,...jx->...ij", y_weights, gt_masks / 255, x_weights, precision="highest"
    )
    return resized_masks >= 0.5
