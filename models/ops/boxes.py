"""Box operations with mmdetection's conventions. A box is (left, top, right, bottom) in pixels.

All shapes are static: box lists are padded, and a mask marks the valid entries.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

ANCHOR_RATIOS = (0.5, 1, 2)  # height / width
_ANCHOR_SCALE = 8  # the side of a square anchor, in units of the stride
_MAX_LOG_SIZE_RATIO = math.log(1000 / 16)


def compute_area(boxes: jax.Array) -> jax.Array:
    """Returns the area of each box in `boxes`, (..., 4). Inverted boxes have area 0."""
    sizes = jnp.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    return sizes[..., 0] * sizes[..., 1]


def _compute_intersection_and_union(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    # XLA vectorizes single coordinates much better than (x, y) pairs.
    width, height = (
        jnp.maximum(
            jnp.minimum(a[..., i + 2], b[..., i + 2]) - jnp.maximum(a[..., i], b[..., i]), 0
        )
        for i in (0, 1)
    )
    return width * height, jnp.maximum(compute_area(a) + compute_area(b) - width * height, 1e-6)


def compute_iou(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the elementwise IoU of the broadcastable box arrays `a` and `b`, (..., 4)."""
    return jnp.divide(*_compute_intersection_and_union(a, b))


def compute_giou(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the elementwise generalized IoU of the box arrays `a` and `b`, (..., 4)."""
    intersection, union = _compute_intersection_and_union(a, b)
    enclosing = jnp.concatenate([jnp.minimum(a, b)[..., :2], jnp.maximum(a, b)[..., 2:]], axis=-1)
    return intersection / union - 1 + union / jnp.maximum(compute_area(enclosing), 1e-6)


def _compute_centers_and_sizes(boxes: jax.Array) -> tuple[jax.Array, jax.Array]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode_boxes(
    boxes: jax.Array, targets: jax.Array, delta_stds: Sequence[float] = (1,) * 4
) -> jax.Array:
    """Returns the deltas (dx, dy, dw, dh) from `boxes` to `targets`, divided by `delta_stds`.

    All arrays are (..., 4). The deltas are finite even for empty boxes.
    """
    centers, sizes = _compute_centers_and_sizes(boxes)
    target_centers, target_sizes = _compute_centers_and_sizes(targets)
    sizes = jnp.maximum(sizes, 1e-6)
    target_sizes = jnp.maximum(target_sizes, 1e-6)
    deltas = [(target_centers - centers) / sizes, jnp.log(target_sizes / sizes)]
    return jnp.concatenate(deltas, axis=-1) / jnp.array(delta_stds)


def decode_boxes(
    boxes: jax.Array, deltas: jax.Array, delta_stds: Sequence[float] = (1,) * 4
) -> jax.Array:
    """Applies `deltas` to `boxes`, both (..., 4). Inverts `encode_boxes`, but clips dw and dh."""
    centers, sizes = _compute_centers_and_sizes(boxes)
    deltas = deltas * jnp.array(delta_stds)
    centers += sizes * deltas[..., :2]
    log_size_ratios = deltas[..., 2:].clip(-_MAX_LOG_SIZE_RATIO, _MAX_LOG_SIZE_RATIO)
    half_sizes = sizes * jnp.exp(log_size_ratios) / 2
    return jnp.concatenate([centers - half_sizes, centers + half_sizes], axis=-1)


def clip_boxes(boxes: jax.Array, image_size: jax.Array) -> jax.Array:
    """Clips `boxes`, (..., 4), to an image whose (width, height) is `image_size`."""
    return boxes.clip(0, jnp.tile(image_size, 2))


def generate_anchors(height: int, width: int, stride: int) -> jax.Array:
    """Returns the anchors of a feature map, (height * width * len(ANCHOR_RATIOS), 4).

    Anchors are centered on the top left corner of each `stride` x `stride` cell.
    """
    sqrt_ratios = np.sqrt(np.array(ANCHOR_RATIOS, np.float32))
    unit_sizes = np.stack([1 / sqrt_ratios, sqrt_ratios], axis=1)
    half_sizes = unit_sizes * np.float32(_ANCHOR_SCALE * stride / 2)
    x, y = jnp.meshgrid(jnp.arange(width), jnp.arange(height))
    centers = (stride * jnp.stack([x, y, x, y], axis=-1)).astype(jnp.float32)
    return (centers[:, :, None] + np.concatenate([-half_sizes, half_sizes], axis=1)).reshape(-1, 4)


class AssignResult(NamedTuple):
    """The assignment of boxes to ground-truth boxes. Each field has one entry per box."""

    gt_indices: jax.Array
    positive_mask: jax.Array
    negative_mask: jax.Array


def assign_boxes(
    boxes: jax.Array,
    valid_mask: jax.Array,
    gt_boxes: jax.Array,
    gt_valid_mask: jax.Array,
    thresholds: tuple[float, float],
    match_low_quality: bool,
) -> AssignResult:
    """Assigns each box to the ground-truth box with which it has the highest IoU.

    Args:
        boxes: (boxes, 4).
        valid_mask: (boxes,), False for padding.
        gt_boxes: (objects, 4).
        gt_valid_mask: (objects,), False for padding.
        thresholds: A box is negative if its IoU is below `thresholds[0]`, and positive if it is at
            least `thresholds[1]`.
        match_low_quality: Whether each ground-truth box is also assigned its highest-IoU boxes, if
            their IoU is at least `thresholds[0]`.
    """
    negative_threshold, positive_threshold = thresholds
    ious = jnp.where(gt_valid_mask[:, None] & valid_mask, compute_iou(gt_boxes[:, None], boxes), -1)
    # If XLA recomputed `ious` in two fusions, rounding could break the equality test below.
    ious = jax.lax.optimization_barrier(ious)
    gt_indices = ious.argmax(axis=0)
    max_ious = ious.max(axis=0)
    positive_mask = max_ious >= positive_threshold
    if match_low_quality:
        is_best_match = (ious == ious.max(axis=1, keepdims=True)) & (ious >= negative_threshold)
        last_match = jnp.where(is_best_match, jnp.arange(len(gt_boxes))[:, None], -1).max(axis=0)
        gt_indices = jnp.where(last_match >= 0, last_match, gt_indices)
        positive_mask |= last_match >= 0
    return AssignResult(gt_indices, positive_mask, valid_mask & (max_ious < negative_threshold))


def sample_boxes(
    key: jax.Array, assignment: AssignResult, sample_count: int, max_positive_count: int
) -> tuple[jax.Array, AssignResult]:
    """Randomly samples up to `max_positive_count` positive boxes, followed by negative boxes.

    Returns:
        The box indices, (sample_count,), and their assignment. If there are too few boxes, the
        remaining entries are neither positive nor negative.
    """
    random_priority = jax.random.uniform(key, assignment.gt_indices.shape, jnp.float32)
    random_priority, is_positive, is_negative = (
        jnp.pad(x, (0, sample_count))
        for x in (random_priority, assignment.positive_mask, assignment.negative_mask)
    )
    positive_priority, positive_indices = jax.lax.top_k(
        jnp.where(is_positive, random_priority, -1), sample_count
    )
    negative_priority, negative_indices = jax.lax.top_k(
        jnp.where(is_negative, random_priority, -1), sample_count
    )
    slots = jnp.arange(sample_count)
    positive_count = jnp.minimum((positive_priority >= 0).sum(), max_positive_count)
    positive_mask = slots < positive_count
    negative_mask = ~positive_mask & (negative_priority[slots - positive_count] >= 0)
    indices = jnp.where(negative_mask, negative_indices[slots - positive_count], 0)
    indices = jnp.where(positive_mask, positive_indices, indices)
    return indices, AssignResult(assignment.gt_indices[indices], positive_mask, negative_mask)


def nms(boxes: jax.Array, valid_mask: jax.Array, iou_threshold: float) -> jax.Array:
    """Returns the mask, (boxes,), of the boxes that non-maximum suppression keeps.

    Each iteration tests all boxes in parallel against those that the previous iteration kept, and
    finalizes at least one more box. The fixed point equals the result of greedy NMS, and typically
    takes about ten iterations.

    Args:
        boxes: (boxes, 4), sorted by descending score.
        valid_mask: (boxes,), False for padding.
        iou_threshold: A kept box suppresses later boxes whose IoU with it exceeds this value.
    """
    ranks = jnp.arange(len(boxes))
    overlaps = compute_iou(boxes[:, None], boxes) > iou_threshold
    suppression_matrix = overlaps & (ranks[:, None] > ranks)

    def has_changed(masks: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.not_equal(*masks).any()

    def run_nms_step(masks: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        _, keep_mask = masks
        return keep_mask, valid_mask & ~(suppression_matrix & keep_mask).any(axis=1)

    _, keep_mask = jax.lax.while_loop(has_changed, run_nms_step, (~valid_mask, valid_mask))
    return keep_mask


def multiclass_nms(
    boxes: jax.Array, scores: jax.Array, iou_threshold: float, max_detections: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Selects the highest-scoring boxes that per-class non-maximum suppression keeps.

    The selection is sequential, because `max_detections` is small.

    Args:
        boxes: (boxes, classes, 4).
        scores: (boxes, classes), 0 for entries that are not candidates.
        iou_threshold: A selected box suppresses boxes of its class whose IoU exceeds this value.
        max_detections: The length of the results.

    Returns:
        The selected boxes, (max_detections, 4), and their scores and class indices.
    """

    def select_best_box(scores: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        box_index, class_index = jnp.divmod(scores.argmax(), scores.shape[1])
        ious = compute_iou(boxes[:, class_index], boxes[box_index, class_index])
        suppressed = (ious > iou_threshold) | (jnp.arange(len(boxes)) == box_index)
        suppressed = suppressed[:, None] & (jnp.arange(scores.shape[1]) == class_index)
        remaining_scores = jnp.where(suppressed, 0, scores)
        detection = (boxes[box_index, class_index], scores[box_index, class_index], class_index)
        return remaining_scores, detection

    _, detections = jax.lax.scan(select_best_box, scores, length=max_detections)
    selected_boxes, selected_scores, class_indices = detections
    return selected_boxes, selected_scores, class_indices
