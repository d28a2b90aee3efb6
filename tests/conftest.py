"""Configures eight CPU devices and isolates the tests from the user's data and the network."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

ON_GPU = os.environ.get("JAX_PLATFORMS") == "cuda"  # supported only by tests/models/kernels
if not ON_GPU:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
# For tiny models, optimising the machine code takes far longer than running it.
FAST_COMPILE_ENV = {} if ON_GPU else {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


def pytest_configure(config):
    if not any("parity" in path or "integration" in path for path in config.args):
        os.environ.update(FAST_COMPILE_ENV)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the directory
        temporary_directory = tempfile.mkdtemp(prefix="swin-jax-tests-")
        config.add_cleanup(lambda: shutil.rmtree(temporary_directory, ignore_errors=True))
        os.environ.update(
            TFDS_DATA_DIR=str(Path(temporary_directory, "tfds")),
            XDG_CACHE_HOME=str(Path(temporary_directory, "cache")),
            HF_HOME=os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            # Many tests and subprocesses compile the same tiny model.
            JAX_COMPILATION_CACHE_DIR=str(Path(temporary_directory, "compiled")),
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )


@pytest.fixture
def fast_compile(monkeypatch):
    """Disables XLA's backend optimization for one test in the parity or integration suite."""
    from swin_jax.training import compilation

    get_default_options = compilation.get_compiler_options

    def get_unoptimized_options(*arguments):
        return get_default_options(*arguments) | {"xla_backend_optimization_level": 0}

    monkeypatch.setattr(compilation, "get_compiler_options", get_unoptimized_options)


@pytest.fixture
def gcs(monkeypatch, tmp_path):
    """A Cloud Storage stub for subprocesses. This process's clients may be configured already."""
    from fake_gcs import FakeGcs

    monkeypatch.setenv("SWIN_JAX_DATA_CACHE", str(tmp_path / "data-cache"))
    with FakeGcs() as server:
        for name, value in server.get_client_environment().items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()
    assert not server.unhandled_requests


@pytest.fixture(scope="session")
def photo_directory(tmp_path_factory):
    """An ImageFolder dataset of JPEG photos: 3 classes, 50 training and 101 validation images."""
    from helpers import write_image_directory

    root = tmp_path_factory.mktemp("photos")
    write_image_directory(root / "train", ["ant", "bee", "cat"], 50, seed=0)
    write_image_directory(root / "val", ["ant", "bee", "cat"], 101, seed=1)
    return root
