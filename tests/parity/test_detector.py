"""The detector compared with the torchvision-based implementation that its export includes."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from jax.sharding import AxisType, Mesh
from oracles import convert_to_torch, create_photo_batch, load_export_via_readme
from torch.nn import functional
from torchvision import ops
from torchvision.models.detection import _utils as detection_utils
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

from dense_helpers import CLASS_NAMES, create_random_task
from helpers import build_random_model, compute_relative_error
from swin_jax import pretrained
from swin_jax.models.heads import rcnn
from swin_jax.models.ops import boxes as box_ops
from swin_jax.models.ops import roi_align
from swin_jax.pretrained.formats import torch_detector
from swin_jax.tasks.detection.losses import compute_losses
from swin_jax.tasks.detection.results import paste_mask
from swin_jax.training.mesh import bind_mesh

SEEDS = pytest.mark.parametrize("seed", range(3))


@pytest.fixture(params=["plain", "cpu_kernels"])
def jit_compile(request):
    """Returns `jax.jit`, with or without a bound CPU mesh, which selects the CPU kernels."""
    mesh = Mesh(jax.devices()[:1], "data", axis_types=(AxisType.Auto,))
    if request.param == "plain":
        return jax.jit
    return lambda function: jax.jit(bind_mesh(mesh, function))


def to_tensor(array):
    return torch.from_numpy(np.array(array))


def sample_random_boxes(rng, count, max_size, min_size=1):
    """Returns (count, 4) xyxy boxes with log-uniform sizes and centers in [0, max_size)."""
    sizes = np.exp(rng.uniform(np.log(min_size), np.log(max_size), (count, 2)))
    corners = rng.uniform(0, max_size, (count, 2)) - sizes / 2
    return np.hstack([corners, corners + sizes]).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "output_size"), [((20, 33), 7), ((47, 12), 14), ((3, 2), 7)], ids=str
)
def test_roi_align_output_and_gradient_match_torchvision(shape, output_size, jit_compile):
    rng = np.random.default_rng(output_size)
    feature_map = rng.standard_normal((1, *shape, 5), np.float32)
    boxes = sample_random_boxes(rng, 200, 60, 0.05)
    boxes[:2] = [(4, 4, 4, 9), (0, 0, *shape[::-1])]
    actual, vjp_fn = jax.vjp(
        jit_compile(lambda x: roi_align.roi_align(x, boxes[None], output_size)), feature_map
    )
    torch_map = convert_to_torch(feature_map).requires_grad_()
    expected = ops.roi_align(
        torch_map, [to_tensor(boxes)], output_size, sampling_ratio=0, aligned=True
    )
    cotangent = rng.standard_normal(actual.shape, np.float32)
    expected.backward(convert_to_torch(cotangent[0]))
    np.testing.assert_allclose(convert_to_torch(actual[0]), expected.detach(), atol=3e-5)
    np.testing.assert_allclose(convert_to_torch(vjp_fn(cotangent)[0]), torch_map.grad, atol=2e-4)


def test_multiscale_roi_align_pools_each_box_from_its_assigned_level(jit_compile):
    rng = np.random.default_rng(0)
    levels = [rng.standard_normal((2, 96 >> i, 160 >> i, 3), np.float32) for i in range(4)]
    boxes = sample_random_boxes(rng, 600, 900, 20).reshape(2, -1, 4)
    boxes[0, :3] = [(0, 0, 640, 4), (0, 0, 640, 384), (9, 0, 30, 384)]
    boxes = boxes.clip(0, [640, 384] * 2).astype(np.float32)
    actual, vjp_fn = jax.vjp(
        jit_compile(lambda levels: roi_align.multiscale_roi_align(levels, boxes, 7)), levels
    )
    torch_levels = [convert_to_torch(level).requires_grad_() for level in levels]
    roi_features = [
        torch_detector.pool_roi_features(
            [level[index, None] for level in torch_levels], to_tensor(boxes[index]), 7
        )
        for index in range(2)
    ]
    expected = torch.stack(roi_features).permute(0, 1, 3, 4, 2)
    cotangent = rng.standard_normal(actual.shape, np.float32)
    expected.backward(to_tensor(cotangent))
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    for gradient, level in zip(vjp_fn(cotangent)[0], torch_levels, strict=True):
        np.testing.assert_allclose(convert_to_torch(gradient), level.grad, atol=3e-4)


@SEEDS
def test_nms_matches_torchvision(seed):
    rng = np.random.default_rng(seed)
    boxes = sample_random_boxes(rng, 1000, 100, 30)
    valid_mask = rng.random(1000) < 0.9
    # Each of these boxes can suppress the next, so each result depends on the previous one.
    boxes[:40] = np.float32([0, 0, 20, 20]) + np.arange(40)[:, None] * [3, 0, 3, 0]
    kept = ops.nms(to_tensor(boxes[valid_mask]), -torch.arange(valid_mask.sum()).float(), 0.7)
    assert 50 < len(kept) < 800
    keep_mask = box_ops.nms(boxes, valid_mask, 0.7)
    assert np.flatnonzero(keep_mask[valid_mask]).tolist() == kept.tolist()

    boxes = boxes.reshape(-1, 4, 4)
    scores = rng.random((250, 4), np.float32)
    classes = torch.arange(1000) % 4
    kept = ops.batched_nms(to_tensor(boxes).view(-1, 4), to_tensor(scores).view(-1), classes, 0.5)
    kept = kept[:100]
    expected = boxes.reshape(-1, 4)[kept], scores.ravel()[kept], classes[kept].numpy()
    actual = jax.jit(box_ops.multiclass_nms, static_argnums=(2, 3))(boxes, scores, 0.5, 100)
    np.testing.assert_equal(jax.device_get(actual), expected)


def test_anchors_match_torchvision():
    generator = AnchorGenerator(((8 * 16,),), ((0.5, 1.0, 2.0),))
    images = ImageList(torch.zeros(1, 3, 80, 112), [(80, 112)])
    (expected,) = generator(images, [torch.zeros(1, 1, 5, 7)])
    anchors = box_ops.generate_anchors(5, 7, 16)
    # torchvision rounds anchors; mmdetection, which `generate_anchors` follows, does not.
    np.testing.assert_array_equal(np.round(anchors), expected)
    np.testing.assert_allclose(box_ops.compute_area(anchors), 128**2, rtol=1e-6)


@pytest.mark.parametrize("stds", [(1, 1, 1, 1), *rcnn.BBOX_DELTA_STDS], ids=str)
def test_box_coding_and_iou_match_torchvision(stds):
    rng = np.random.default_rng(0)
    coder = detection_utils.BoxCoder([1 / std for std in stds])
    boxes = sample_random_boxes(rng, 300, 200, 5)
    targets = sample_random_boxes(rng, 300, 200, 5)
    deltas = coder.encode_single(to_tensor(targets), to_tensor(boxes))
    np.testing.assert_allclose(
        box_ops.encode_boxes(boxes, targets, stds), deltas, rtol=1e-4, atol=1e-4
    )
    deltas[:, 2:] += 1.5 / stds[2]  # some size deltas now exceed the clamp
    expected = coder.decode_single(deltas, to_tensor(boxes))
    actual = box_ops.decode_boxes(boxes, deltas.numpy(), stds)
    np.testing.assert_allclose(actual, expected, atol=2e-3)
    for jax_fn, torch_fn in (
        (box_ops.compute_iou, ops.box_iou),
        (box_ops.compute_giou, ops.generalized_box_iou),
    ):
        expected = torch_fn(to_tensor(boxes), to_tensor(targets))
        np.testing.assert_allclose(jax_fn(boxes[:, None], targets), expected, atol=1e-5)


@SEEDS
@pytest.mark.parametrize(
    ("thresholds", "match_low_quality"), [((0.3, 0.7), True), ((0.6, 0.6), False)]
)
def test_box_assignment_and_sampling_match_torchvision(seed, thresholds, match_low_quality):
    rng = np.random.default_rng(seed)
    boxes = sample_random_boxes(rng, 3000, 100, 10)
    gt_boxes = sample_random_boxes(rng, 12, 100, 20)
    gt_mask = np.arange(12) < 9
    ious = ops.box_iou(to_tensor(gt_boxes[:9]), to_tensor(boxes))
    assignment = box_ops.assign_boxes(
        boxes, np.ones(3000, bool), gt_boxes, gt_mask, thresholds, match_low_quality
    )
    expected = detection_utils.Matcher(*thresholds[::-1], match_low_quality)(ious).numpy()
    if match_low_quality:
        # mmdetection assigns a low-quality match to the ground-truth box that selected it.
        expected[ious.argmax(1)] = range(9)
    np.testing.assert_array_equal(assignment.negative_mask, expected == -1)
    np.testing.assert_array_equal(
        np.where(assignment.positive_mask, assignment.gt_indices, -1), expected.clip(-1)
    )

    for count, max_positives in ((32, 8), (4000, 1000)):
        indices, sampled = box_ops.sample_boxes(
            jax.random.key(seed), assignment, count, max_positives
        )
        labels = to_tensor(np.where(expected >= 0, 1, expected + 1))
        sampler = detection_utils.BalancedPositiveNegativeSampler(count, max_positives / count)
        # Checks the positive samples, then the negative samples.
        for sample_mask, candidate_mask, (expected_mask,) in zip(
            sampled[1:], assignment[1:], sampler([labels]), strict=True
        ):
            assert candidate_mask[indices[sample_mask]].all()
            unique_count = len(set(indices[sample_mask].tolist()))
            assert unique_count == sample_mask.sum() == expected_mask.sum().item()


def test_paste_mask_matches_grid_sample():
    mask = np.random.default_rng(0).random((28, 28), np.float32)
    box = np.array([3.3, 10.8, 71.2, 50.0])
    left, top, right, bottom = box
    x, y = torch.meshgrid(torch.arange(90) + 0.5, torch.arange(50) + 0.5, indexing="xy")
    grid = torch.stack([(x - left) / (right - left), (y - top) / (bottom - top)], -1) * 2 - 1
    expected = functional.grid_sample(to_tensor(mask)[None, None], grid[None], align_corners=False)
    np.testing.assert_array_equal(paste_mask(mask, box, (90, 50)), expected[0, 0] >= 0.5)


@pytest.fixture(scope="module", params=[False, True], ids=["mask_rcnn", "cascade"])
def exported_task(request, tmp_path_factory):
    """Returns a detection task, its weights, and the directory of their torchvision export."""
    settings = {"detection.cascade": request.param, "detection.masks": True}
    settings |= {"detection.proposals": 200, "detection.max_detections": 30}
    settings |= {"model.depths": (2, 1, 1, 2), "model.window": 3}
    task, weights = create_random_task("detection", image_size=160, **settings)
    export_directory = tmp_path_factory.mktemp("detector")
    pretrained.export(weights, "torchvision", export_directory)
    return task, weights, export_directory


def test_export_matches_jax_detections(exported_task, jit_compile):
    task, weights, export_directory = exported_task
    batch = create_photo_batch(1, 150, 230)
    detections = jit_compile(lambda params: task.build_model(params)(batch))(weights.params)
    with torch.no_grad():
        expected = load_export_via_readme(export_directory)[0](convert_to_torch(batch))
    assert len(expected["scores"]) == 30
    np.testing.assert_array_equal(detections.classes[0], expected["labels"])
    for name, tolerance in (("boxes", 1e-2), ("scores", 1e-4), ("masks", 1e-4)):
        actual = getattr(detections, name)[0]
        print(f"{name}: {np.abs(actual - expected[name].numpy()).max():.1e}")
        np.testing.assert_allclose(actual, expected[name], atol=tolerance, rtol=0)


@pytest.mark.parametrize("layout", ["torchvision", "mmdetection"])
def test_export_round_trip_is_bit_exact(exported_task, layout, tmp_path):
    _, weights, _ = exported_task
    pretrained.export(weights, layout, tmp_path)
    restored = pretrained.read_weights(tmp_path)
    assert (restored.head, restored.architecture) == (weights.head, weights.architecture)
    assert (restored.class_names, restored.preprocessing) == (CLASS_NAMES, weights.preprocessing)
    np.testing.assert_equal(restored.params, weights.params)


def test_losses_match_pytorch_for_same_samples(exported_task):
    task, weights, export_directory = exported_task
    rng = np.random.default_rng(0)
    is_cascade = task.head.cascade
    mask_size = 112
    image_size = (160, 224)
    images = create_photo_batch(2, *image_size)
    gt_boxes = (sample_random_boxes(rng, 12, 120, 25) + 20).clip(0, 160).round().reshape(2, 6, 4)
    batch = {"size": np.array([image_size[::-1]] * 2), "boxes": gt_boxes}
    batch["classes"] = np.array([[0, 1, 2, 1, -1, -1], [2, 2, 0, 1, 0, -1]])
    batch["masks"] = np.kron(rng.random((2, 6, 4, 4)) < 0.5, np.full((28, 28), 255, np.uint8))

    @jax.jit
    def compute_jax_losses(params):
        model = task.build_model(params)
        keys = jax.random.split(jax.random.key(0))
        return compute_losses(model, model.features(images), batch, keys, 32)

    actual, (rpn_samples, *stage_samples) = jax.tree.map(
        to_tensor, compute_jax_losses(weights.params)
    )
    model = load_export_via_readme(export_directory)[0].train().requires_grad_(False)
    levels = list(model.fpn(model.backbone(convert_to_torch(images))).values())
    levels_by_image = [[level[index, None] for level in levels] for index in range(2)]
    gt_boxes, gt_classes, gt_masks = (
        to_tensor(batch[key]) for key in ("boxes", "classes", "masks")
    )

    def select_valid_samples(samples):
        """Returns the image index, box, ground-truth index and positive flag of each valid row."""
        boxes, (gt_indices, positive_mask, negative_mask) = samples
        valid_mask = positive_mask | negative_mask
        assert positive_mask.sum(1).min() > 0
        image_indices = valid_mask.nonzero()[:, 0]
        return image_indices, boxes[valid_mask], gt_indices[valid_mask], positive_mask[valid_mask]

    def pool_features(image_indices, boxes, output_size):
        roi_features = [
            torch_detector.pool_roi_features(
                levels_by_image[index], boxes[image_indices == index], output_size
            )
            for index in range(2)
        ]
        return torch.cat(roi_features)

    image_indices, boxes, gt_indices, positive_mask = select_valid_samples(rpn_samples)
    rpn_outputs = [
        list(map(torch.cat, zip(*model.compute_rpn_outputs(image_levels, image_size), strict=True)))
        for image_levels in levels_by_image
    ]
    anchors, logits, deltas = map(torch.stack, zip(*rpn_outputs, strict=True))
    anchor_indices = torch.cdist(boxes, anchors[0], p=1).argmin(1)
    target_deltas = detection_utils.BoxCoder((1, 1, 1, 1)).encode_single(
        gt_boxes[image_indices, gt_indices], boxes
    )
    expected = {}
    expected["rpn_cls"] = functional.binary_cross_entropy_with_logits(
        logits[image_indices, anchor_indices], positive_mask.float()
    )
    expected["rpn_bbox"] = functional.smooth_l1_loss(
        deltas[image_indices, anchor_indices][positive_mask],
        target_deltas[positive_mask],
        reduction="sum",
        beta=1 / 9 if is_cascade else 0.0,
    ) / len(boxes)

    for stage, samples in enumerate(stage_samples):
        image_indices, boxes, gt_indices, positive_mask = select_valid_samples(samples)
        sample_count = len(positive_mask)
        stds = rcnn.BBOX_DELTA_STDS[stage]
        iou_threshold = (0.5, 0.6, 0.7)[stage]
        target_boxes = gt_boxes[image_indices, gt_indices]
        for box, index, is_positive in zip(boxes, image_indices, positive_mask, strict=True):
            max_iou = ops.box_iou(box[None], gt_boxes[index][gt_classes[index] >= 0]).max()
            assert (max_iou >= iou_threshold) == is_positive
        logits, deltas = model.box_heads[stage](pool_features(image_indices, boxes, 7))
        labels = torch.where(positive_mask, gt_classes[image_indices, gt_indices], len(CLASS_NAMES))
        losses = {"cls": functional.cross_entropy(logits, labels)}

        image_indices, boxes, gt_indices, target_boxes, labels = (
            rows[positive_mask] for rows in (image_indices, boxes, gt_indices, target_boxes, labels)
        )
        deltas = deltas[positive_mask, labels]
        if is_cascade:
            decoded_boxes = torch_detector.decode_boxes(boxes, deltas[:, None], stds)[:, 0]
            giou_loss = ops.generalized_box_iou_loss(decoded_boxes, target_boxes, "sum")
            losses["bbox"] = 10 * giou_loss / sample_count
        else:
            coder = detection_utils.BoxCoder([1 / std for std in stds])
            target_deltas = coder.encode_single(target_boxes, boxes)
            losses["bbox"] = (deltas - target_deltas).abs().sum() / sample_count

        # Each mask spans its ground-truth box, so the boxes are converted to mask coordinates.
        target_sizes = (target_boxes[:, 2:] - target_boxes[:, :2]).repeat(1, 2)
        mask_boxes = (boxes - target_boxes[:, [0, 1] * 2]) / target_sizes * mask_size
        masks = gt_masks[image_indices, gt_indices, None] / 255
        padded_masks = functional.pad(masks, [mask_size] * 4)
        mask_targets = ops.roi_align(
            padded_masks, list(mask_boxes[:, None] + mask_size), 28, 1, 0, aligned=True
        )
        mask_logits = model.mask_heads[stage](pool_features(image_indices, boxes, 14))
        losses["mask"] = functional.binary_cross_entropy_with_logits(
            mask_logits[range(len(labels)), labels], (mask_targets[:, 0] >= 0.5).float()
        )
        expected |= {f"{name}_{stage + 1}": loss / 2**stage for name, loss in losses.items()}
    assert actual.keys() == expected.keys()
    print(max(abs(actual[name] / loss - 1) for name, loss in expected.items()))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_mask_head_gradients_are_unchanged_when_cpu_kernel_skips_padding():
    head = build_random_model(lambda: rcnn.MaskHead(4, 3, rngs=nnx.Rngs(0)))
    roi_features = np.random.default_rng(0).standard_normal((2, 32, 14, 14, 4), np.float32)
    classes = np.arange(64).reshape(2, 32) % 3
    valid_mask = np.arange(32) < np.array([[3], [11]])

    def compute_loss(head, roi_features):
        return (head(roi_features, classes, valid_mask) ** 2 * valid_mask[..., None, None]).sum()

    grad_fn = jax.value_and_grad(compute_loss, (0, 1))
    mesh = Mesh(jax.devices()[:2], "data", axis_types=(AxisType.Auto,))
    actual = jax.jit(bind_mesh(mesh, grad_fn))(head, roi_features)
    expected = jax.jit(grad_fn)(head, roi_features)
    assert max(jax.tree.leaves(jax.tree.map(compute_relative_error, actual, expected))) < 1e-5
