"""Exports, loaded by the code in their README files, compared with the JAX model."""

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
import timm
import torch
import transformers
from oracles import (
    compute_torch_logits,
    convert_to_torch,
    create_photo_batch,
    get_numpy_state_dict,
    load_export_via_readme,
)
from PIL import ExifTags, Image

from helpers import (
    TIMM_SWIN_T,
    TRANSFORMERS_SWIN_T,
    create_random_weights,
    export_random_weights,
    generate_photos,
    run_main,
    write_image_directory,
)
from swin_jax import pretrained
from swin_jax.inputs import imagenet
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.pretrained import formats
from swin_jax.pretrained.formats.pytorch import PyTorchFormat

LIBRARIES = ["timm", "transformers", "torchvision"]
forward = jax.jit(lambda model, images: model(images))


@pytest.fixture(scope="module", params=["published", "fine-tuned", "random"])
def source(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    if request.param == "published":
        return "swin_t"
    if request.param == "random":
        preprocessing = Preprocessing(96, 0.8, True, "bilinear", (0.5, 0.4, 0.3), (0.2, 0.3, 0.4))
        fields = {"depths": (2, 1, 3, 2), "heads": (1, 2, 4, 8), "window": 6, "mlp_ratio": 2.5}
        weights = create_random_weights("aé$d'", preprocessing, image_size=96, **fields)
        pretrained.export(weights, "timm", root)
        return str(root)
    write_image_directory(root / "photos", list("abcdefghij"), 20, size_range=(200, 400))
    flags = [f"--config.data.source={root / 'photos'}", "--config.batch_size=2", "--config.steps=4"]
    run_main("--config=configs/finetune.py", f"--workdir={root / 'run'}", *flags)
    return str(root / "run")


def test_export_matches_jax_logits_in_each_library(source, tmp_path):
    jax_model = pretrained.load(source)
    sizes = [(500, 375), (640, 427)]  # at 640x427, transformers' own crop is offset by 1 px
    images = [photo.resize(size) for photo, size in zip(generate_photos(2), sizes, strict=True)]
    expected = forward(jax_model, jax_model.preprocess(images))
    assert np.ptp(expected) > 0.1
    for layout in LIBRARIES:
        pretrained.export(source, layout, tmp_path / layout)
        model, preprocess, labels = load_export_via_readme(tmp_path / layout)
        logits = compute_torch_logits(model, torch.cat([preprocess(image) for image in images]))
        print(f"{layout}: {np.abs(logits - expected).max():.1e}")
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
        display_names = [imagenet.get_display_name(name) for name in jax_model.class_names]
        assert [labels[row] for row in range(len(labels))] == display_names

    _, loading_info = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "transformers", output_loading_info=True
    )
    assert not any(loading_info.values())
    processor = transformers.AutoImageProcessor.from_pretrained(
        tmp_path / "transformers", backend="pil"
    )
    pixels = processor(images[0], return_tensors="pt").pixel_values
    np.testing.assert_allclose(
        pixels, convert_to_torch(jax_model.preprocess(images[:1])), atol=1e-5
    )


@pytest.mark.parametrize("hub_id", [TIMM_SWIN_T, TRANSFORMERS_SWIN_T])
def test_published_tensors_round_trip_through_all_layouts_bit_exactly(hub_id, tmp_path):
    original_path = huggingface_hub.hf_hub_download(hub_id, "model.safetensors")
    source = hub_id
    original_layout = "timm" if hub_id == TIMM_SWIN_T else "transformers"
    for index, layout in enumerate(
        ["timm", "official", "torchvision", "transformers", original_layout]
    ):
        output_directory = tmp_path / str(index)
        pretrained.export(source, layout, output_directory)
        source = output_directory
    assert pretrained.read_weights(source).class_names == imagenet.load_synsets_1k()
    expected_pixels = pretrained.read_weights(hub_id).preprocessing(generate_photos(2))
    actual_pixels = pretrained.read_weights(source).preprocessing(generate_photos(2))
    np.testing.assert_array_equal(actual_pixels, expected_pixels)

    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    if original_layout == "timm":
        # The published file contains the official buffers, which current timm does not load.
        official = torch.load(tmp_path / "1" / "model.pth", weights_only=True)["model"]
        tensors |= {k: v.numpy() for k, v in official.items() if k.endswith(("_index", "_mask"))}
    expected = safetensors.numpy.load_file(original_path)
    assert tensors.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (tensors[key].shape, tensors[key].tobytes()) == (tensor.shape, tensor.tobytes()), key


def test_official_export_loads_in_timm(tmp_path):
    pretrained.export("swin_t", "official", tmp_path)
    name = TIMM_SWIN_T.removeprefix("timm/")
    overlay = {"file": str(tmp_path / "model.pth")}
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay)
    expected = timm.create_model(f"hf-hub:{TIMM_SWIN_T}", pretrained=True)
    np.testing.assert_equal(get_numpy_state_dict(model), get_numpy_state_dict(expected))


@pytest.mark.parametrize(
    ("size", "window"), [*((size, 4) for size in (8, 10, 12, 16, 17, 18, 20, 22)), (14, 3), (16, 3)]
)
def test_export_is_rejected_if_and_only_if_logits_differ(tmp_path, monkeypatch, size, window):
    weights = create_random_weights(image_size=size, window=window)
    exact_formats = formats.list_exact_formats(weights.architecture, weights.head)
    rejected_layouts = set(LIBRARIES) - set(exact_formats)
    monkeypatch.setattr(PyTorchFormat, "find_size_mismatch", lambda *arguments: "")
    images = create_photo_batch(2, size, size)
    mismatched_layouts = set()
    for layout in LIBRARIES:
        pretrained.export(weights, layout, tmp_path / layout)
        expected = forward(pretrained.load(tmp_path / "timm"), images)
        try:
            logits = compute_torch_logits(
                load_export_via_readme(tmp_path / layout)[0], convert_to_torch(images)
            )
            np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
        except (AssertionError, RuntimeError):
            mismatched_layouts.add(layout)
    assert mismatched_layouts == rejected_layouts


@pytest.mark.parametrize("layout", LIBRARIES)
def test_loading_code_matches_preprocessing_of_exif_rotated_and_16_bit_images(layout, tmp_path):
    weights = create_random_weights()
    (photo,) = generate_photos(1, size_range=(200, 400))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo.resize((40, 32)).save(tmp_path / "rotated.png", exif=exif)
    Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257).save(tmp_path / "uint16.png")
    pretrained.export(weights, layout, tmp_path / "export")
    preprocess = load_export_via_readme(tmp_path / "export")[1]
    for file in tmp_path.glob("*.png"):
        expected = convert_to_torch(weights.preprocessing([file]))
        np.testing.assert_allclose(preprocess(Image.open(file)), expected, atol=1e-5)


@pytest.mark.parametrize("layout", ["timm", "transformers"])
def test_loading_code_matches_training_conversion_of_alpha_and_16_bit_images(tmp_path, layout):
    preprocessing = Preprocessing(16, value_range=(0, 2047))
    export_random_weights(tmp_path / "export", layout, preprocessing=preprocessing)
    rng = np.random.default_rng(0)
    rgba_image = Image.new("RGBA", (40, 30))
    rgba_image.paste((255, 255, 255, 255), (5, 5, 20, 25))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rgba_image.save(tmp_path / "rgba.png", exif=exif)
    Image.fromarray(rng.integers(2048, size=(30, 40), dtype=np.uint16)).save(
        tmp_path / "uint16.tif"
    )
    _, preprocess, _ = load_export_via_readme(tmp_path / "export")
    model = pretrained.load(tmp_path / "export")
    assert model.preprocess.value_range == (0, 2047)
    for file in (tmp_path / "rgba.png", tmp_path / "uint16.tif"):
        expected = preprocess(Image.open(file))
        assert expected.std() > 0.3
        np.testing.assert_allclose(convert_to_torch(model.preprocess([file])), expected, atol=1e-5)
