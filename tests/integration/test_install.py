"""Installs the committed tree into a new environment, and runs it from another directory."""

import subprocess
import sys

import pytest
from conftest import FAST_COMPILE_ENV
from uv import find_uv_bin

from helpers import REPOSITORY_ROOT, read_metric


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, text=True, capture_output=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_command_trains(tmp_path, monkeypatch, origin):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    for name, value in FAST_COMPILE_ENV.items():
        monkeypatch.setenv(name, value)
    uv = find_uv_bin()
    python = tmp_path / "env" / "bin" / "python"
    requirement = f"git+{REPOSITORY_ROOT.as_uri()}"
    if origin == "wheel":
        run_command("git", "clone", REPOSITORY_ROOT, "clone", cwd=tmp_path)
        run_command(uv, "build", "--python", sys.executable, "clone", cwd=tmp_path)
        (requirement,) = (tmp_path / "clone" / "dist").glob("*.whl")
    run_command(uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    run_command(uv, "pip", "install", "--python", python, requirement, cwd=tmp_path)

    run_command(
        python.with_name("swin-jax"), "--config=quickstart", "--config.steps=20", cwd=tmp_path
    )
    assert read_metric(tmp_path / "runs" / "quickstart", "eval/count") == [(20, 360)]
    unexpected_modules = "models", "train", "configs", "tests", "torch", "tensorflow"
    program = (
        "from importlib.util import find_spec\n"
        f"print(list(filter(find_spec, {unexpected_modules})))"
    )
    assert run_command(python, "-c", program, cwd=tmp_path).strip() == "[]"
