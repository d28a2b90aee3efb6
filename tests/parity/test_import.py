"""Importing files written by PyTorch and its libraries, with readers that do not use them."""

import argparse

import jax
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from oracles import (
    compute_torch_logits,
    convert_to_torch,
    create_photo_batch,
    create_timm_model,
    create_torchvision_model,
    create_transformers_model,
    get_numpy_state_dict,
    save_timm_model,
)
from timm.data import ImageNetInfo
from timm.scheduler import CosineLRScheduler
from yacs.config import CfgNode

from helpers import (
    TRANSFORMERS_SWIN_T,
    create_tiny_config,
    export_random_weights,
    generate_photos,
    write_image_directory,
)
from swin_jax import evaluation, pretrained
from swin_jax.errors import UserError
from swin_jax.inputs import imagenet
from swin_jax.inputs.dataset import create_placeholder_names
from swin_jax.pretrained import files, pth
from swin_jax.pretrained.formats import FORMATS

forward = jax.jit(lambda model, images: model(images))


def assert_same_logits(jax_model, torch_model, size):
    images = create_photo_batch(2, size, size)
    difference = np.abs(
        forward(jax_model, images) - compute_torch_logits(torch_model, convert_to_torch(images))
    ).max()
    print(f"max absolute difference: {difference:.1e}")
    assert difference < 1e-4


def test_short_names_cover_all_official_checkpoints_in_timm():
    published = timm.list_pretrained(["swin_[tsbl]*_patch4_*.ms_*", "swinv2_*.ms_*"])
    assert set(files.SHORT_NAMES.values()) == {f"timm/{name}" for name in published}


def test_published_transformers_model_matches_logits_with_its_preprocessing():
    jax_model = pretrained.load(TRANSFORMERS_SWIN_T)
    images = list(generate_photos(3, size_range=(200, 400)))
    torch_model = transformers.AutoModelForImageClassification.from_pretrained(TRANSFORMERS_SWIN_T)
    processor = transformers.AutoImageProcessor.from_pretrained(TRANSFORMERS_SWIN_T, backend="pil")
    expected = compute_torch_logits(
        torch_model, processor(images, return_tensors="pt").pixel_values
    )
    np.testing.assert_allclose(
        forward(jax_model, jax_model.preprocess(images)), expected, atol=1e-4, rtol=0
    )
    assert jax_model.class_names == imagenet.load_synsets_1k()


@pytest.mark.parametrize(
    "processor",
    [
        transformers.ViTImageProcessorPil(size={"height": 128, "width": 128}),
        transformers.ViTImageProcessorPil(size=128, do_rescale=False, do_normalize=False),
        transformers.DeiTImageProcessorPil(size=144, crop_size=128),
        transformers.BitImageProcessorPil(size={"shortest_edge": 160}, crop_size=128),
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 128}, crop_pct=0.8),
    ],
)
def test_load_matches_saved_transformers_model_and_image_processor(tmp_path, processor):
    torch_model = create_transformers_model(3, id2label={0: "b", 1: "a", 2: "b"})
    torch_model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    jax_model = pretrained.load(tmp_path)
    images = [photo.resize((300, 200)) for photo in generate_photos(2)]
    assert_same_logits(jax_model, torch_model, 128)
    assert jax_model.class_names == ("b (0)", "a", "b (2)")
    expected = processor(images, return_tensors="pt").pixel_values.float()
    np.testing.assert_allclose(
        convert_to_torch(jax_model.preprocess(images)), expected, atol=1e-5, rtol=1e-6
    )


@pytest.mark.parametrize("use_zipfile", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("create_model", "size"),
    [(create_timm_model, 64), (create_torchvision_model, 32), (create_transformers_model, 128)],
)
def test_load_reads_torch_state_dict(tmp_path, create_model, size, dtype, use_zipfile):
    torch_model = create_model(3).to(dtype).to(memory_format=torch.channels_last)
    state_dict = torch.nn.DataParallel(torch_model).state_dict()
    torch.save(state_dict, tmp_path / "swin.pt", _use_new_zipfile_serialization=use_zipfile)
    jax_model = pretrained.load(tmp_path / "swin.pt")
    assert jax_model.preprocess.size == size
    assert_same_logits(jax_model, torch_model.float(), size)


@pytest.mark.parametrize("use_zipfile", [True, False])
def test_read_state_dict_ignores_optimizer_and_pickled_config(tmp_path, use_zipfile):
    model = create_timm_model(3)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 3, 64, 64)).sum().backward()
    optimizer.step()
    config = CfgNode({"DATA": {"IMG_SIZE": 64}, "TAG": "default"})
    config.freeze()
    checkpoint = {
        "model": model.state_dict(keep_vars=True),
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": CosineLRScheduler(optimizer, 5).state_dict(),
        "max_accuracy": np.float64(81.2),
        "config": config,
        "args": argparse.Namespace(output=tmp_path, device=torch.device("cpu")),
        "random": (torch.get_rng_state(), np.random.get_state()),
    }
    path = tmp_path / "ckpt.pth"
    torch.save(checkpoint, path, _use_new_zipfile_serialization=use_zipfile)
    np.testing.assert_equal(pth.read_state_dict(path), get_numpy_state_dict(model))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="truncated"):
        pretrained.read_weights(path)


def test_read_weights_rejects_pickled_modules_and_other_architectures(tmp_path):
    path = tmp_path / "model.pth"
    torch.save(create_torchvision_model(3), path)
    with pytest.raises(UserError, match=r"torchvision.*SwinTransformer.*state_dict\(\)"):
        pretrained.read_weights(path)
    for name, message in [
        ("resnet10t", "is not a Swin"),
        ("test_vit", "is not a Swin"),
        ("swinv2_cr_tiny_224", "is not a Swin"),
        ("swin_s3_tiny_224", "layers.2.blocks.0.attn.relative_position_bias_table"),
    ]:
        torch.save(timm.create_model(name).state_dict(), path)
        with pytest.raises(UserError, match=message):
            pretrained.read_weights(path)


def transfer_weights(source, target):
    """Loads `source` into `target` by the official procedure, and returns `target`.

    Each head's position bias table is resized bicubically, followed by a strict `load_state_dict`.
    """
    tensors = source.state_dict()
    for key, target_tensor in target.state_dict().items():
        if tensors[key].shape != target_tensor.shape:
            old_side, new_side = (
                round(len(table) ** 0.5) for table in (tensors[key], target_tensor)
            )
            grid = tensors[key].T.reshape(1, -1, old_side, old_side)
            grid = torch.nn.functional.interpolate(grid, (new_side, new_side), mode="bicubic")
            tensors[key] = grid.flatten(2)[0].T
    target.load_state_dict(tensors)
    return target.eval()


def test_window_transfer_7_to_12_matches_timm_for_published_swin_t():
    source = timm.create_model(f"hf-hub:{files.SHORT_NAMES['swin_t']}", pretrained=True)
    torch_model = timm.create_model("swin_tiny_patch4_window7_224", img_size=384, window_size=12)
    jax_model = pretrained.load("swin_t", image_size=384, window=12)
    assert_same_logits(jax_model, transfer_weights(source, torch_model), 384)


@pytest.mark.parametrize(("size", "window"), [(384, 12), (96, 3), (112, 7), (32, 2)])
def test_window_transfer_matches_timm_with_random_weights(tmp_path, size, window):
    source = create_timm_model(5, 224, window_size=7)
    jax_model = pretrained.load(save_timm_model(source, tmp_path), image_size=size, window=window)
    assert_same_logits(
        jax_model, transfer_weights(source, create_timm_model(5, size, window_size=window)), size
    )


def test_22k_to_1k_remapping_selects_rows_by_wordnet_id(tmp_path, capsys):
    export_directory = export_random_weights(
        tmp_path / "22k", "official", class_names=create_placeholder_names(imagenet.NUM_CLASSES_22K)
    )
    path = (export_directory / "model.pth").rename(tmp_path / "swin_22k.pth")
    rows = torch.load(path)["model"][FORMATS["official"].table.get_key("head.kernel")].numpy()
    kernel = pretrained.load(path, num_classes=1000).head.kernel[...]
    assert "999 rows selected by name, 1 reset to zero" in capsys.readouterr().out
    row_by_synset = {
        name: row for row, name in enumerate(ImageNetInfo("imagenet-21k").label_names())
    }
    for column, name in enumerate(imagenet.load_synsets_1k()):
        is_teddy_bear = name == "n04399382"
        np.testing.assert_array_equal(
            kernel[:, column], 0 if is_teddy_bear else rows[row_by_synset[name]]
        )
    assert sorted(imagenet.load_synsets_22k()) == ImageNetInfo("imagenet-22k").label_names()

    write_image_directory(tmp_path / "val", ["n01440764", "n04399382"], 4)
    evaluation.evaluate(create_tiny_config(tmp_path / "val", init_from=str(path)), tmp_path / "run")
    assert "1,000 classes" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["state_dict_ema", "model_ema"])
def test_read_weights_prefers_ema_weights_like_timm(tmp_path, capsys, key):
    tensors = safetensors.torch.load_file(
        export_random_weights(tmp_path / "export") / "model.safetensors"
    )
    ema_tensors = {name: tensor + 1 for name, tensor in tensors.items()}
    file = tmp_path / "last.pth.tar"
    torch.save({"state_dict": tensors, key: ema_tensors, "epoch": 3}, file)
    expected = timm.models.load_state_dict(str(file))["head.fc.bias"]
    np.testing.assert_array_equal(expected, ema_tensors["head.fc.bias"])
    np.testing.assert_array_equal(pretrained.read_weights(file).params["head.bias"], expected)
    assert "Using the EMA weights" in capsys.readouterr().out


def test_read_weights_preserves_21841_custom_class_names(tmp_path):
    class_names = tuple(f"part {index}" for index in range(imagenet.NUM_CLASSES_22K))
    for layout in ("timm", "transformers", "official"):
        export = export_random_weights(tmp_path / layout, layout, class_names=class_names)
        assert pretrained.read_weights(export).class_names == class_names
