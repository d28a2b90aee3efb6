"""Swin V2 with random weights, compared with timm, transformers and torchvision."""

import jax
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from oracles import (
    SMALL_MODEL_ARGS,
    compute_torch_logits,
    convert_to_jax_params,
    convert_to_torch,
    create_photo_batch,
    get_numpy_state_dict,
    infer_timm_architecture,
    load_export_via_readme,
    randomize_parameters,
    save_timm_model,
)
from torchvision.models.swin_transformer import PatchMergingV2, SwinTransformerBlockV2

from helpers import compute_relative_error, create_random_weights
from swin_jax import pretrained
from swin_jax.errors import UserError
from swin_jax.models import ClassifierSpec, parameters
from swin_jax.pretrained import formats
from swin_jax.pretrained.formats.pytorch import PyTorchFormat

forward = jax.jit(lambda model, images: model(images))


def randomize_v2_parameters(model):
    """Randomizes `model`, with attention logit scales between 5 and 20.

    One scale exceeds the clamp. It is in an unshifted block, because at that scale PyTorch's finite
    shift mask would not exclude the masked positions.
    """
    randomize_parameters(model)
    scales = [parameter for name, parameter in model.named_parameters() if "logit_scale" in name]
    with torch.no_grad():
        for scale in scales:
            scale.uniform_(1.6, 3)
        scales[-2][0] = 5
    return model


def create_timm_v2_model(size=64, **overrides):
    options = (
        SMALL_MODEL_ARGS | {"img_size": size, "drop_path_rate": 0.0, "num_classes": 5} | overrides
    )
    model = timm.create_model("swinv2_tiny_window8_256", **options)
    model.pretrained_cfg["input_size"] = (3, size, size)
    return randomize_v2_parameters(model), options


def save_with_model_args(model, options, directory):
    timm.models._hub.save_for_hf(model, directory, model_args=options, safe_serialization=True)
    return directory


def assert_same_logits(jax_model, torch_model, size):
    images = create_photo_batch(2, size, size)
    expected = compute_torch_logits(torch_model, convert_to_torch(images))
    difference = np.abs(forward(jax_model, images) - expected).max()
    print(f"max absolute difference: {difference:.1e}")
    assert difference < 1e-4 < 0.01 < np.ptp(expected, axis=0).max()


def test_logits_match_timm_before_and_after_window_transfer(tmp_path):
    source, options = create_timm_v2_model()
    assert_same_logits(pretrained.load(save_with_model_args(source, options, tmp_path)), source, 64)
    target, _ = create_timm_v2_model(96, window_size=6, pretrained_window_sizes=(4, 4, 4, 2))
    target.load_state_dict(source.state_dict())
    assert_same_logits(pretrained.load(tmp_path, image_size=96, window=6), target, 96)


def test_published_architecture_with_pretrained_windows_matches_timm(tmp_path):
    name = "swinv2_base_window12to16_192to256"
    torch_model = randomize_v2_parameters(
        timm.create_model(name, embed_dim=16, depths=(2, 2, 18, 2), num_classes=5)
    )
    jax_model = pretrained.load(save_timm_model(torch_model, tmp_path))
    assert jax_model.backbone.architecture.pretrained_windows == (12, 12, 12, 6)
    assert_same_logits(jax_model, torch_model, 256)


@pytest.mark.parametrize("windows", [(), (3, 3, 3, 2)])
def test_gradients_match_timm_in_float64(windows):
    torch_model = create_timm_v2_model(pretrained_window_sizes=windows or (0,) * 4)[0].double()
    images = create_photo_batch(2, 64, 64).astype(np.float64)
    logit_weights = np.arange(5.0)
    (torch_model(convert_to_torch(images)) * torch.from_numpy(logit_weights)).sum().backward()
    architecture = infer_timm_architecture(
        torch_model, image_size=64, window=4, pretrained_windows=windows
    )
    gradients = {name: parameter.grad.numpy() for name, parameter in torch_model.named_parameters()}
    params, expected = (
        convert_to_jax_params(tensors, "timm", architecture)
        for tensors in (get_numpy_state_dict(torch_model), gradients)
    )
    with jax.enable_x64():
        graph, _ = parameters.create_abstract_model(architecture, ClassifierSpec(), 5, "float64")

        def compute_loss(params):
            return (parameters.merge_model(graph, params)(images) * logit_weights).sum()

        actual = jax.jit(jax.grad(compute_loss))(params)
    actual = jax.device_get(actual)
    clamped_gradient = actual["backbone.stages.3.blocks.0.attention.logit_scale"][0]
    max_error = max(compute_relative_error(actual[name], expected[name]) for name in expected)
    print(f"max relative gradient error: {max_error:.1e}")
    assert clamped_gradient == 0
    assert max_error < 1e-5  # timm stores its relative coordinate table in float32


def test_load_matches_transformers_and_torchvision_checkpoints(tmp_path):
    options = SMALL_MODEL_ARGS | {
        "image_size": 64,
        "num_labels": 5,
        "pretrained_window_sizes": (3, 3, 3, 2),
    }
    torch_model = transformers.Swinv2ForImageClassification(transformers.Swinv2Config(**options))
    randomize_v2_parameters(torch_model).save_pretrained(tmp_path / "transformers")
    assert_same_logits(pretrained.load(tmp_path / "transformers"), torch_model, 64)

    v2_layers = {"block": SwinTransformerBlockV2, "downsample_layer": PatchMergingV2}
    torch_model = torchvision.models.SwinTransformer(
        [4, 4], 8, [2, 2], [1, 2], [4, 4], num_classes=5, **v2_layers
    )
    torch.save(randomize_v2_parameters(torch_model).state_dict(), tmp_path / "swin.pth")
    assert_same_logits(pretrained.load(tmp_path / "swin.pth"), torch_model, 45)  # padded


def test_timm_state_dict_without_config_requires_window(tmp_path):
    torch_model, _ = create_timm_v2_model()
    path = tmp_path / "swin.pth"
    torch.save(torch_model.state_dict(), path)
    with pytest.raises(UserError, match="do not show its window"):
        pretrained.load(path)
    assert_same_logits(pretrained.load(path, window=4, image_size=64), torch_model, 64)


@pytest.mark.parametrize(
    ("size", "windows"), [(16, ()), (16, (3, 2)), (12, ()), (18, ()), (20, (6, 6))], ids=str
)
def test_export_matches_logits_or_is_rejected(tmp_path, monkeypatch, size, windows):
    fields = {"mixer": "cosine", "post_norm": True, "pretrained_windows": windows, "depths": (2, 2)}
    weights = create_random_weights(image_size=size, **fields)
    libraries = ["timm", "transformers", "torchvision"]
    exact_formats = formats.list_exact_formats(weights.architecture, weights.head)
    rejected_layouts = set(libraries) - set(exact_formats)
    assert size != 16 or not rejected_layouts
    monkeypatch.setattr(PyTorchFormat, "find_size_mismatch", lambda *arguments: "")
    images = create_photo_batch(2, size, size)
    mismatched_layouts = set()
    graph, _ = parameters.create_abstract_model(weights.architecture, weights.head, 3)
    expected = forward(parameters.merge_model(graph, weights.params), images)
    for layout in libraries:
        pretrained.export(weights, layout, tmp_path / layout)
        restored = pretrained.read_weights(tmp_path / layout)
        assert restored.architecture == weights.architecture
        np.testing.assert_equal(restored.params, weights.params)
        try:
            model = load_export_via_readme(tmp_path / layout)[0]
            np.testing.assert_allclose(
                compute_torch_logits(model, convert_to_torch(images)), expected, atol=1e-4, rtol=0
            )
        except (AssertionError, RuntimeError):
            mismatched_layouts.add(layout)
    assert mismatched_layouts == rejected_layouts


def test_torchvision_swin_v2_t_round_trips_with_its_builder_and_resize_size(tmp_path):
    torch_model = torchvision.models.swin_v2_t()
    torch.save(torch_model.state_dict(), tmp_path / "swin.pth")
    weights = pretrained.read_weights(tmp_path / "swin.pth")
    assert weights.preprocessing.resize_size == 260
    assert "swin_v2_t(" in pretrained.export(weights, "torchvision", tmp_path / "out")
    exported_tensors = get_numpy_state_dict(load_export_via_readme(tmp_path / "out")[0])
    for key, tensor in get_numpy_state_dict(torch_model).items():
        tolerance = 2e-7 if "coords" in key else 0
        np.testing.assert_allclose(exported_tensors[key], tensor, atol=tolerance, rtol=0)


def test_absolute_position_embedding_matches_transformers(tmp_path):
    weights = create_random_weights(position="both")
    pretrained.export(weights, "transformers", tmp_path)
    assert_same_logits(pretrained.load(tmp_path), load_export_via_readme(tmp_path)[0], 16)
