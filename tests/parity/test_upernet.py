"""UperNet compared with transformers, and multi-scale sliding-window inference with PyTorch."""

import jax
import numpy as np
import pytest
import torch
from oracles import (
    compute_torch_logits,
    convert_to_jax_params,
    convert_to_torch,
    create_photo_batch,
    get_numpy_state_dict,
    load_export_via_readme,
)
from torch.nn import functional
from torchvision.transforms import functional as image_functional

from dense_helpers import CLASS_NAMES, create_random_task
from helpers import compute_relative_error, generate_photos
from swin_jax import pretrained
from swin_jax.inputs.decoding import images
from swin_jax.inputs.transforms import on_device
from swin_jax.models import parameters
from swin_jax.models.heads import upernet
from swin_jax.models.ops import resampling

MODEL_OVERRIDES = {"model.depths": (2, 2, 2, 2), "model.heads": (1, 2, 4, 4), "model.window": 7}


@pytest.fixture(scope="module")
def exported_task(tmp_path_factory):
    """Returns a segmentation task, its weights, and the directory of their transformers export."""
    task, weights = create_random_task("segmentation", image_size=512, **MODEL_OVERRIDES)
    export_directory = tmp_path_factory.mktemp("upernet")
    pretrained.export(weights, "transformers", export_directory)
    return task, weights, export_directory


@pytest.mark.parametrize("size", [(512, 512), (333, 451), (61, 90)], ids=str)
def test_export_matches_jax_logits(exported_task, size):
    task, weights, export_directory = exported_task
    batch = create_photo_batch(1, *size)
    actual = jax.jit(lambda params: task.build_model(params)(batch))(weights.params)
    expected = compute_torch_logits(
        load_export_via_readme(export_directory)[0], convert_to_torch(batch)
    ).transpose(0, 2, 3, 1)
    print(f"{size}: max error {np.abs(actual - expected).max():.1e}, range {np.ptp(expected):.1f}")
    assert np.ptp(expected) > 1
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [(600, 300), (1600, 200)], ids=["2:1", "8:1"])
def test_evaluation_preserves_aspect_ratio_and_matches_transformers(tmp_path, size):
    task, weights = create_random_task("segmentation", image_size=128, **MODEL_OVERRIDES)
    pretrained.export(weights, "transformers", tmp_path)
    model, preprocess, _ = load_export_via_readme(tmp_path)
    photo = next(generate_photos(1, size_range=(200, 400))).resize(size)
    expected = compute_torch_logits(model, preprocess(photo)).transpose(0, 2, 3, 1)
    assert expected.shape[2] / expected.shape[1] == size[0] / size[1]
    (inputs,), _ = task.create_inference_inputs(images.LazyImage(photo))
    coarse_logits = jax.jit(task.forward)(
        weights.params, {key: row[None] for key, row in inputs.items()}
    )
    actual = resampling.resize_bilinear(coarse_logits, inputs["image"].shape[:2])
    print(f"{size}: {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def test_transformers_round_trip_is_bit_exact(exported_task, tmp_path):
    _, weights, export_directory = exported_task
    model, preprocess, labels = load_export_via_readme(export_directory)
    assert tuple(labels.values()) == CLASS_NAMES
    _, loading_info = type(model).from_pretrained(export_directory, output_loading_info=True)
    assert not any(loading_info.values())
    model.save_pretrained(tmp_path)
    restored = pretrained.read_weights(tmp_path)
    assert (restored.head, restored.class_names) == (weights.head, CLASS_NAMES)
    np.testing.assert_equal(restored.params, weights.params)
    (photo,) = generate_photos(1, size_range=(200, 400))
    np.testing.assert_allclose(
        preprocess(photo), convert_to_torch(restored.preprocessing([photo])), atol=1e-5
    )


def test_loss_gradients_and_batch_stats_match_transformers(exported_task, monkeypatch):
    task, weights, export_directory = exported_task
    monkeypatch.setattr(upernet, "_DROPOUT", 0)  # transformers' UperNet has no dropout
    rng = np.random.default_rng(0)
    model = load_export_via_readme(export_directory)[0].double()
    batch = {"image": rng.integers(256, size=(3, 64, 96, 3), dtype=np.uint8)}
    batch |= {"label": rng.integers(-1, 3, (3, 64, 96)), "size": np.array([[96, 64]] * 3)}

    def compute_loss(params, batch, keys):
        output = task.compute_loss(params, batch, keys)
        return output.loss, output.batch_stats

    with jax.enable_x64():
        graph, _ = parameters.create_abstract_model(
            task.spec.architecture, task.spec.head, len(CLASS_NAMES), "float64"
        )
        monkeypatch.setattr(task, "graph", graph)
        (loss, batch_stats), gradients = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))(
            jax.tree.map(np.float64, weights.params), batch, jax.random.split(jax.random.key(0), 3)
        )
        pixels = convert_to_torch(on_device.normalize_images(batch["image"], task.preprocessing))
    for head in (model.decode_head, model.auxiliary_head):
        head.train()
    # transformers averages the loss over labeled pixels; the recipe averages over all pixels.
    labels = torch.from_numpy(batch["label"]) % 256
    expected = model(pixels, labels=labels).loss * (labels != 255).double().mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-6)

    updated_params = convert_to_jax_params(
        get_numpy_state_dict(model), "transformers", task.spec.architecture
    )
    assert (
        max(
            compute_relative_error(value, updated_params[name])
            for name, value in batch_stats.items()
        )
        < 1e-6
    )
    for parameter in model.parameters():
        parameter.data = parameter.data if parameter.grad is None else parameter.grad
    model.save_pretrained(export_directory / "gradients")
    expected_gradients = pretrained.read_weights(export_directory / "gradients").params
    for name in gradients.keys() - batch_stats.keys():
        np.testing.assert_allclose(
            gradients[name], expected_gradients[name], rtol=1e-4, atol=1e-6, err_msg=name
        )


def test_multiscale_flipped_sliding_window_inference_matches_pytorch():
    settings = {"segmentation.slide": True, "segmentation.flip": True}
    task, _ = create_random_task("segmentation", **settings, **{"segmentation.scales": (1.0, 1.75)})
    lazy_image = images.LazyImage(
        next(generate_photos(1, size_range=(200, 400))).resize((150, 100))
    )

    def compute_stub_logits(tile):
        """Returns stride-4 logits that depend on each pixel's position within `tile`."""
        coarse_logits = tile[::4, ::4] / np.float32(64)
        return coarse_logits * np.cos(np.arange(coarse_logits.size, dtype=np.float32)).reshape(
            coarse_logits.shape
        )

    def resize_logits(logits, size):
        return functional.interpolate(logits, size, mode="bilinear")

    probability_sum = 0
    for size in ((48, 32), (84, 56)):
        for flip in ([], [3]):
            image = convert_to_torch([lazy_image.image().resize(size, 2)]).flip(flip)
            logits, counts = torch.zeros(image.shape), torch.zeros(image.shape)
            for y, x in {
                (min(y, size[1] - 32), min(x, size[0] - 32))
                for y in range(0, size[1], 21)
                for x in range(0, size[0], 21)
            }:
                region = np.s_[..., y : y + 32, x : x + 32]
                coarse_logits = convert_to_torch(
                    [compute_stub_logits(image[region][0].permute(1, 2, 0).numpy())]
                )
                logits[region] += resize_logits(coarse_logits, (32, 32))
                counts[region] += 1
            probability_sum += resize_logits(logits / counts, (100, 150)).softmax(1).flip(flip)
    tiles, postprocess = task.create_inference_inputs(lazy_image)
    actual = postprocess([compute_stub_logits(tile["image"]) for tile in tiles])
    assert len(np.unique(actual)) == 3
    assert (actual == probability_sum[0].argmax(0).numpy()).mean() > 0.999


def test_color_jitter_matches_torchvision_hue_and_scaled_saturation():
    (photo,) = generate_photos(1, size_range=(100, 200))
    pixels = np.asarray(photo)[None]
    image = ((convert_to_torch(pixels) + 20.0).clamp(0, 255) * 1.3).clamp(0, 255) / 255
    image = image_functional.adjust_hue(image, -0.08)
    value = image.amax(1, keepdim=True)
    expected = (value - 0.6 * (value - image)) * 0.9 * 255
    actual = on_device.apply_color_jitter(pixels, np.float32([[20, 1.3, 0.6, -0.08, 0.9]]))
    np.testing.assert_allclose(convert_to_torch(actual), expected, atol=0.01)
