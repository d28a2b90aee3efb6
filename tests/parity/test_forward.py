"""Logits and feature maps, compared with timm and torchvision."""

import jax
import numpy as np
import pytest
import timm
import torch
import torchvision
from oracles import (
    convert_to_torch,
    create_photo_batch,
    create_timm_model,
    randomize_parameters,
    save_timm_model,
)

from helpers import TIMM_SWIN_T
from swin_jax import pretrained

compute_logits_and_features = jax.jit(lambda model, images: (model(images), model.features(images)))


@pytest.fixture(autouse=True)
def _disable_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("size", "overrides"),
    [
        (64, {}),
        (224, {"window_size": 7}),
        (96, {"window_size": 6, "mlp_ratio": 2.0}),
        (32, {"patch_size": 2}),
    ],
)
def test_forward_with_random_weights_matches_timm_at_every_stage(tmp_path, size, overrides):
    torch_model = create_timm_model(5, size, **overrides)
    images = create_photo_batch(2, size, size)
    logits, features = compute_logits_and_features(
        pretrained.load(save_timm_model(torch_model, tmp_path)), images
    )
    np.testing.assert_allclose(logits, torch_model(convert_to_torch(images)), atol=1e-4, rtol=0)
    expected = torch_model.forward_intermediates(convert_to_torch(images), intermediates_only=True)
    for feature_map, expected_map in zip(features, expected, strict=True):
        max_error = (convert_to_torch(feature_map) - expected_map).abs().max()
        assert max_error < 1e-5 * expected_map.abs().max()


def test_published_swin_t_matches_timm():
    torch_model = timm.create_model(f"hf-hub:{TIMM_SWIN_T}", pretrained=True).eval()
    images = create_photo_batch(8, 224, 224)
    logits, _ = compute_logits_and_features(pretrained.load(TIMM_SWIN_T), images)
    np.testing.assert_allclose(logits, torch_model(convert_to_torch(images)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("size", "window", "stage_count"),
    [
        ((256, 256), 7, 4),
        ((260, 324), 7, 4),
        ((250, 335), 7, 4),  # not a multiple of the patch size
        ((40, 52), 7, 1),  # a 10x13 feature map
        ((28, 32), 3, 2),  # 7x8 and 8x7 feature maps: patch merging pads one odd dimension
        ((32, 28), 3, 2),
    ],
)
def test_forward_at_padded_sizes_matches_torchvision(tmp_path, size, window, stage_count):
    depths = [2] * stage_count
    heads = [1, 2, 4, 4][:stage_count]
    torch_model = randomize_parameters(
        torchvision.models.SwinTransformer([4, 4], 8, depths, heads, [window] * 2, num_classes=5)
    )
    torch.save(torch_model.state_dict(), tmp_path / "swin.pth")
    images = create_photo_batch(2, *size)
    logits, features = compute_logits_and_features(pretrained.load(tmp_path / "swin.pth"), images)
    np.testing.assert_allclose(logits, torch_model(convert_to_torch(images)), atol=1e-4, rtol=0)
    for stage, feature_map in enumerate(features):
        expected = torch_model.features[: 2 * stage + 2](convert_to_torch(images))
        np.testing.assert_allclose(feature_map, expected, atol=1e-4, rtol=0)
