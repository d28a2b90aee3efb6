"""Import and export without PyTorch: round trips, new heads, window resizing and errors."""

import dataclasses
import errno
import http.server
import json
import pickle
import subprocess
import sys
import threading
import zipfile

import jax
import numpy as np
import pytest
import safetensors.numpy

from helpers import create_random_weights, export_random_weights, generate_photos, launch_process
from swin_jax import main, pretrained
from swin_jax.errors import UserError
from swin_jax.inputs import imagenet
from swin_jax.inputs.dataset import create_placeholder_names
from swin_jax.inputs.preprocessing import Preprocessing, compute_crop_fraction
from swin_jax.pretrained import pth
from swin_jax.pretrained.formats import FORMATS

CLASS_NAMES = ("café", "$x^2$", 'a "b"\n', "=1+1")
CLASSIFIER_FORMATS = ("timm", "official", "torchvision", "transformers")


def edit_tensors(directory, edit):
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    edit(tensors)
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")


def edit_config(directory, name="config.json", **changes):
    (directory / name).write_text(json.dumps(json.loads((directory / name).read_text()) | changes))


@pytest.mark.parametrize("layout", CLASSIFIER_FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_export_round_trips_params_classes_and_preprocessing(tmp_path, layout, seed):
    rng = np.random.default_rng(seed)
    stage_count = seed + 1
    window = int(rng.integers(2, 6))
    patch = int(rng.integers(1, 5))
    size = window * patch * 2 ** (stage_count - 1) * int(rng.integers(1, 3))
    preprocessing = Preprocessing(
        size,
        compute_crop_fraction(size, size + 3),
        seed == 1,
        "bilinear",
        (0.1, 0.2, 0.3),
        (1.0, 0.5, 2.0),
    )
    weights = create_random_weights(
        CLASS_NAMES,
        preprocessing,
        width=6,
        depths=tuple(rng.integers(1, 4, stage_count).tolist()),
        heads=tuple(rng.choice([1, 2, 3], stage_count).tolist()),
        window=window,
        patch=patch,
        mlp_ratio=float(rng.choice([1.5, 4])),
        image_size=size,
    )
    pretrained.export(weights, layout, tmp_path)
    for source in (tmp_path, *tmp_path.glob("model.*")):
        restored = pretrained.read_weights(source)
        np.testing.assert_equal(restored.params, weights.params)
        assert (restored.architecture, restored.class_names) == (weights.architecture, CLASS_NAMES)
        assert restored.preprocessing == preprocessing


@pytest.mark.parametrize("layout", CLASSIFIER_FORMATS)
@pytest.mark.parametrize("prefix", ["", "module.", "model._orig_mod.", "encoder."])
@pytest.mark.parametrize("has_head", [True, False])
def test_layout_is_detected_from_keys(tmp_path, layout, prefix, has_head):
    weights = create_random_weights(depths=(1, 2, 1), heads=(1, 2, 4), image_size=32)
    params = {k: v for k, v in weights.params.items() if has_head or not k.startswith("head.")}
    tensors = FORMATS[layout].table.convert_to_torch(
        params, weights.architecture.patch, weights.head
    )
    pth.write_state_dict(
        {prefix + key: tensor for key, tensor in tensors.items()}, tmp_path / "best.pth"
    )
    (tmp_path / "config.json").write_text("DATA:\n")  # the official trainer writes YAML here
    restored = pretrained.read_weights(tmp_path)
    np.testing.assert_equal(restored.params, params)
    assert restored.architecture == weights.architecture
    assert restored.class_names == create_placeholder_names(3 if has_head else 0)
    if not has_head:
        with pytest.raises(UserError, match="no classifier head"):
            pretrained.load(tmp_path)
        assert pretrained.load(tmp_path, 2).head.kernel.shape == (32, 2)


@pytest.mark.parametrize("layout", CLASSIFIER_FORMATS)
def test_missing_or_misshapen_tensor_error_names_key(tmp_path, layout):
    weights = create_random_weights(depths=(2, 2))
    table = FORMATS[layout].table
    tensors = table.convert_to_torch(weights.params, weights.architecture.patch, weights.head)
    for key, tensor in tensors.items():
        remaining_tensors = {other: value for other, value in tensors.items() if other != key}
        for invalid_tensors in (remaining_tensors, remaining_tensors | {key: tensor[..., None]}):
            pth.write_state_dict(invalid_tensors, tmp_path / "swin.pth")
            with pytest.raises(UserError) as exc_info:
                pretrained.read_weights(tmp_path / "swin.pth")
            assert repr(key) in str(exc_info.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.update(absolute_pos_embed=np.zeros(3)), r"'absolute_pos_embed' is \(3,\)"),
        (lambda t: t.update({"norm.bias": np.zeros(3)}), r"'norm.bias' is \(3,\), not \(16,\)"),
        (
            lambda t: t.update({"norm.bias": np.full(16, np.nan)}),
            "'norm.bias' does not hold finite",
        ),
        (lambda t: t.update({"norm.bias": np.ones(16, np.int8)}), "'norm.bias' does not hold"),
        (lambda t: [t.pop(k) for k in list(t) if ".blocks.1." in k], "missing 'layers.0.blocks.1."),
        (lambda t: t.update({"layers.0.blocks.0.attn.logit_scale": np.ones(1)}), "logit_scale"),
        (lambda t: t.clear() or t.update({"conv1.weight": np.ones(3)}), "not a Swin.*conv1.weight"),
    ],
)
def test_load_rejects_invalid_tensors(tmp_path, edit, message):
    edit_tensors(export_random_weights(tmp_path), edit)
    with pytest.raises(UserError, match=message):
        pretrained.load(tmp_path)


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("timm", {"architecture": "resnet18"}, "is a resnet18, not a Swin"),
        ("timm", {"global_pool": "max"}, "global_pool 'max'"),
        ("timm", {"label_names": ["a"]}, "names 1 classes, but its head has 3"),
        ("timm", {"pretrained_cfg": {"input_size": [3, 16, 16], "std": [0, 1, 1]}}, "data.std"),
        ("transformers", {"model_type": "vit"}, "is a vit, not a Swin"),
        ("transformers", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("transformers", {"layer_norm_eps": 1e-12}, "layer_norm_eps"),
        ("transformers", {"depths": 2}, "cannot use the config"),
    ],
)
def test_load_rejects_unsupported_configs(tmp_path, layout, changes, message):
    edit_config(export_random_weights(tmp_path, layout), **changes)
    with pytest.raises(UserError, match=message):
        pretrained.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth"])
def test_truncated_weights_file_is_rejected(tmp_path, name):
    path = export_random_weights(tmp_path, "official") / name
    content = path.read_bytes()
    for length in (
        0,
        1,
        *np.random.default_rng(0).integers(len(content), size=20),
        len(content) - 1,
    ):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match="truncated"):
            pretrained.read_weights(path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="git lfs pull"):
        pretrained.read_weights(path)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
def test_pickle_with_code_is_rejected_without_execution(tmp_path, is_zip, protocol):
    marker = tmp_path / "ran"
    path = tmp_path / "swin.pth"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    data = pickle.dumps({"model": {}, "config": Payload()}, protocol)
    path.write_bytes(data)
    if is_zip:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("swin/data.pkl", data)
    with pytest.raises(UserError, match=r"references the global '_?io.open'.*never runs code"):
        pretrained.load(path)
    assert not marker.exists()
    pickle.loads(data)["config"].close()  # control: plain pickle does execute the payload
    assert marker.exists()


def test_loaded_model_supports_preprocess_jit_and_export(tmp_path):
    model = pretrained.load(export_random_weights(tmp_path / "a"))
    (photo,) = generate_photos(1)
    photo.save(tmp_path / "photo.png")
    batch = model.preprocess([photo, tmp_path / "photo.png"])
    logits = jax.jit(lambda model, images: model(images))(model, batch)
    np.testing.assert_array_equal(logits[0], logits[1])
    assert (logits.shape, model.class_names) == ((2, 3), ("ant", "bee", "cat"))
    pretrained.export(model, "timm", tmp_path / "b")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "b" / name).read_bytes() == (tmp_path / "a" / name).read_bytes()


def test_new_head_keeps_matching_classes_and_logs_change(tmp_path, capsys):
    original_head = pretrained.load(export_random_weights(tmp_path), 3).head
    assert not capsys.readouterr().out
    new_head = pretrained.load(tmp_path, class_names=["cat", "dog"]).head
    assert "1 rows selected by name, 1 reset to zero" in capsys.readouterr().out
    np.testing.assert_array_equal(
        new_head.kernel[...], original_head.kernel[...][:, [2, 2]] * np.array([1, 0])
    )
    np.testing.assert_array_equal(new_head.bias[...], [original_head.bias[2], 0])
    new_head = pretrained.load(tmp_path, num_classes=10).head
    assert "for 10 classes instead of 3: reset to zero" in capsys.readouterr().out
    np.testing.assert_array_equal(new_head.kernel[...], np.zeros((16, 10)))


def test_class_names_are_assigned_only_in_unambiguous_order():
    weights = create_random_weights(create_placeholder_names(3))
    assert weights.assign_class_names(("a", "b", "c")).class_names == ("a", "b", "c")
    for ambiguous in (("1", "10", "2"), ("Zebra", "ant", "bee")):
        assert weights.assign_class_names(ambiguous).class_names == create_placeholder_names(3)


def test_22k_head_remapping_requires_class_list(tmp_path, monkeypatch):
    monkeypatch.setattr(imagenet, "load_synsets_22k", lambda: None)
    directory = export_random_weights(
        tmp_path, "official", class_names=create_placeholder_names(imagenet.NUM_CLASSES_22K)
    )
    path = (directory / "model.pth").rename(directory / "swin_22k.pth")
    with pytest.raises(UserError, match="pip install --no-deps timm"):
        pretrained.load(path, 1000)
    assert pretrained.load(path, 2).head.bias.shape == (2,)


@pytest.mark.parametrize(
    ("layout", "size", "message"),
    [
        ("timm", 22, r"pads after rolling.*use --format=torchvision or transformers"),
        ("official", 20, "cannot pad"),
        ("torchvision", 8, "cannot shrink.*use --format=timm or official"),
        ("transformers", 17, "pads the image"),
        ("timm", 10, "no format is exact at this size; timm is at image_size 9"),
        ("onnx", 16, "unknown format"),
    ],
)
def test_export_rejects_inexact_format(tmp_path, layout, size, message):
    with pytest.raises(UserError, match=message):
        export_random_weights(tmp_path / "out", layout, image_size=size)
    assert not (tmp_path / "out").exists()


def test_inexact_import_requires_explicit_image_size(tmp_path, capsys):
    export_random_weights(tmp_path)
    arguments = json.loads((tmp_path / "config.json").read_text())["model_args"]
    edit_config(tmp_path, model_args=arguments | {"img_size": 22})
    with pytest.raises(UserError, match="timm pads after rolling"):
        pretrained.load(tmp_path)
    assert pretrained.load(tmp_path, image_size=22).preprocess.size == 22
    assert "Results differ" in capsys.readouterr().out


def test_config_applies_to_only_weights_file_in_directory(tmp_path, capsys):
    export_random_weights(tmp_path)
    weights_file = (tmp_path / "model.safetensors").rename(tmp_path / "best.safetensors")
    for source in (tmp_path, weights_file):
        assert pretrained.read_weights(source).class_names == ("ant", "bee", "cat")
    (tmp_path / "other.pth").touch()
    assert pretrained.read_weights(weights_file).class_names == create_placeholder_names(3)
    assert "Not using" in capsys.readouterr().out


def test_interrupted_download_prints_one_line_error(tmp_path, monkeypatch):
    class TruncatingHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"Content-Length": 99, "ETag": "a", "X-Repo-Commit": "b"}.items():
                self.send_header(name, value)
            self.end_headers()

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), TruncatingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        flags = ["--mode=export", "--format=timm", f"--output={tmp_path}", "--config.init_from=a/b"]
        stderr = launch_process(*flags, stderr=subprocess.PIPE).communicate(timeout=120)[1]
        server.shutdown()
    assert stderr.splitlines()[-1].startswith("error: 'a/b' is not a local file or directory")
    assert "Traceback" not in stderr


def test_config_accepts_missing_model_type_and_integral_floats(tmp_path):
    expected = pretrained.read_weights(export_random_weights(tmp_path, "transformers"))
    config = json.loads((tmp_path / "config.json").read_text(), parse_int=float)
    del config["model_type"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    for field in ("architecture", "class_names", "preprocessing"):
        assert getattr(pretrained.read_weights(tmp_path), field) == getattr(expected, field)


def test_export_replaces_files_only_with_overwrite(tmp_path):
    (tmp_path / "notes.txt").write_text("user notes")
    original_files = {path: path.read_bytes() for path in export_random_weights(tmp_path).iterdir()}
    with pytest.raises(UserError, match=r"already holds.*config\.json.*--overwrite"):
        export_random_weights(tmp_path, "transformers")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files
    pretrained.export(create_random_weights(class_names="xy"), "timm", tmp_path, overwrite=True)
    assert pretrained.read_weights(tmp_path).class_names == ("x", "y")
    assert (tmp_path / "notes.txt").read_text() == "user notes"


def test_full_disk_leaves_no_partial_export(tmp_path):
    source = export_random_weights(tmp_path / "source")
    output = tmp_path / "out"
    program = (
        "import resource, sys; from swin_jax.main import main;"
        " resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)); sys.exit(main())"
    )
    flags = ["--mode=export", f"--config.init_from={source}", "--format=timm", f"--output={output}"]
    result = subprocess.run(
        [sys.executable, "-B", "-c", program, *flags], text=True, capture_output=True, check=False
    )
    assert result.returncode == 1
    assert f"error: [Errno {errno.EFBIG}]" in result.stderr
    assert list(output.iterdir()) == []
    assert main.main(flags) == 0


def test_export_applies_size_flags_without_importing_torch(tmp_path):
    program = (
        "import sys; from swin_jax.main import main; code = main();"
        " sys.exit(code or sorted({'torch', 'tensorflow'} & sys.modules.keys()) or 0)"
    )
    flags = [
        *("--mode=export", "--format=official", f"--output={tmp_path / 'out'}"),
        f"--config.init_from={export_random_weights(tmp_path / 'source')}",
        *("--config.image_size=24", "--config.model.window=6"),
    ]
    output = subprocess.check_output([sys.executable, "-c", program, *flags], text=True)
    assert "bias tables from window 4 to 6" in output
    assert pretrained.read_weights(tmp_path / "out").architecture == dataclasses.replace(
        create_random_weights().architecture, image_size=24, window=6
    )


def test_short_name_that_is_also_a_path_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_random_weights(tmp_path / "swin_t")
    with pytest.raises(UserError, match=r"write \./swin_t"):
        pretrained.read_weights("swin_t")
    assert len(pretrained.read_weights("./swin_t").class_names) == 3


@pytest.mark.parametrize("problem_type", ["regression", "multi_label_classification"])
def test_non_softmax_head_loads_only_for_finetuning(tmp_path, problem_type):
    file = export_random_weights(tmp_path, "transformers") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"problem_type": problem_type}))
    with pytest.raises(UserError, match=f"problem_type '{problem_type}'"):
        pretrained.load(tmp_path, image_size=16)
    assert pretrained.load(tmp_path, class_names=["ant", "bee", "cat"]).num_classes == 3


def test_deeply_nested_config_raises_user_error(tmp_path):
    (export_random_weights(tmp_path) / "config.json").write_text(
        '{"a":' * 200_000 + "0" + "}" * 200_000
    )
    with pytest.raises(UserError, match=r"config\.json"):
        pretrained.read_weights(tmp_path)
