"""Tests which programs a second start of main.py traces and compiles."""

import re
import shutil

import pytest

from helpers import (
    create_tiny_flags,
    export_random_weights,
    read_checkpoint_bytes,
    read_deterministic_metrics,
    run_main,
)
from swin_jax.models import fingerprint

SMALL = {"model.depths": (1,), "model.heads": (1,), "steps": 3}


@pytest.fixture(autouse=True)
def log_compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_LOG_COMPILES", "1")
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))


def list_traced_steps(output):
    return set(re.findall(r"Finished tracing.* (train_step|evaluate_batch|forward) ", output))


def test_second_start_traces_nothing_and_another_schedule_compiles_no_step(
    photo_directory, tmp_path
):
    def run_training(name, **overrides):
        flags = create_tiny_flags(photo_directory, tmp_path / name, **SMALL | overrides)
        return run_main(*flags, devices=2)

    assert list_traced_steps(run_training("first")) == {"train_step", "evaluate_batch"}
    assert not list_traced_steps(run_training("second"))
    for read_results in (read_checkpoint_bytes, read_deterministic_metrics):
        assert read_results(tmp_path / "second") == read_results(tmp_path / "first")

    overrides = {"seed": 1, "learning_rate": 3e-3, "steps": 5, "schedule": "linear"}
    run_training("third", **overrides)
    assert len(list((tmp_path / "compiled").glob("jit_train_step*cache"))) == 1
    assert not list_traced_steps(run_training("fourth", **overrides))
    assert read_checkpoint_bytes(tmp_path / "fourth") == read_checkpoint_bytes(tmp_path / "third")
    assert read_checkpoint_bytes(tmp_path / "third", 3) != read_checkpoint_bytes(tmp_path / "first")


def test_edited_or_patched_code_never_runs_a_stored_executable(
    photo_directory, tmp_path, monkeypatch
):
    package = tmp_path / "fork" / "swin_jax"
    for file in fingerprint.list_source_files():
        copy = package / file.relative_to(fingerprint._PACKAGE_DIRECTORY)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    monkeypatch.setenv("PYTHONPATH", str(package.parent))
    weights = export_random_weights(tmp_path / "weights")
    image = next(photo_directory.rglob("*.jpg"))

    def run_prediction(*flags):
        """Returns whether the model was traced, and the scores."""
        output = run_main("--mode=predict", f"--config.init_from={weights}", str(image), *flags)
        return bool(list_traced_steps(output)), re.findall(r"[\d.]+% \w+", output)

    layers = package / "models" / "layers.py"
    edit = "\nimport os\n_gelu = gelu\ngelu = lambda x: _gelu(x) * int(os.getenv('GAIN', '1'))\n"
    _, scores = run_prediction()
    assert run_prediction() == (False, scores)
    layers.write_text(layers.read_text() + edit)
    assert run_prediction() == (True, scores)
    with monkeypatch.context() as patch:
        patch.setenv("GAIN", "9")
        _, changed_scores = run_prediction()
    assert changed_scores != scores

    shutil.rmtree(tmp_path / "cache")
    for _ in range(2):  # the program is in JAX's cache, whose executables cannot be stored again
        assert run_prediction() == (True, scores)

    config_file = tmp_path / "config.py"
    config_file.write_text(
        "import os\nfrom swin_jax.configs.base import get_config\n"
        "from swin_jax.models import layers\n"
        "if os.path.exists(__file__ + '.patch'):\n"
        "    layers.gelu = lambda x: layers._gelu(x) * 9\n"
    )
    assert run_prediction(f"--config={config_file}") == (True, scores)
    config_file.with_suffix(".py.patch").touch()
    assert run_prediction(f"--config={config_file}") == (True, changed_scores)
