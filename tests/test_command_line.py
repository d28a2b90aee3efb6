"""Tests for the absl, JAX and ml_collections flags, and for progress messages at startup."""

import re
import subprocess
import time

import pytest

from helpers import create_tiny_flags, launch_process
from swin_jax import command_line, configs, progress
from swin_jax.training.workdir import Workdir


@pytest.mark.parametrize(
    ("flags", "key", "expected"),
    [
        (["--config.rate_drops[0]=0.5"], "rate_drops", (0.5, 33 / 36)),
        (["--config.rate_drops[-1]=1", "--config.rate_drops=0.2,0.4"], "rate_drops", (0.2, 1)),
        (["--config.model.depths[1]=6"], "model.depths", (2, 6)),
        (["--config.batch_size", "8"], "batch_size", 8),
        (["--config.remat"], "remat", True),
        (["--config.remat", "--noconfig.remat"], "remat", False),
    ],
)
def test_config_flags_override_values(flags, key, expected):
    config, remaining = command_line.apply_config_flags(configs.load("quickstart"), flags)
    assert (config[key], remaining) == (expected, [])
    assert command_line.find_overridden_keys(flags) == {key}


def test_flagfile_applies_logging_and_jax_flags(tmp_path):
    flags = create_tiny_flags("digits", tmp_path / "run", steps=1, **{"rate_drops[0]": 0.5})
    flags += ["--jax_debug_nans", "--jax_log_compiles=true", "--nojax_enable_x64"]
    (tmp_path / "flags.txt").write_text("\n".join(flags))
    logging_flags = ["--alsologtostderr", "-v", "0", f"--log_dir={tmp_path}"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = launch_process(f"--flagfile={tmp_path / 'flags.txt'}", *logging_flags, **streams)
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 0, stderr
    assert "Compiling jit(train_step)" in stderr
    assert re.search(r"^I\d{4} ", stderr, re.MULTILINE)
    assert re.search(r"^I\d{4} ", (tmp_path / "swin-jax.INFO").read_text(), re.MULTILINE)
    assert Workdir(tmp_path / "run").read_config().rate_drops[0] == 0.5


def test_report_progress_logs_only_slow_operations(monkeypatch, capsys):
    with progress.report_progress("Listing"):
        pass
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.01)
    output = ""
    with progress.report_progress("Compiling"):
        while output.count("\n") < 2:
            time.sleep(0.01)
            output += capsys.readouterr().out
    assert re.match(r"(Compiling\.\.\. \d+ s\n){2}", output)


def test_jax_debug_nans_raises_at_failing_operation(tmp_path):
    settings = {"data.std": (1e-45,) * 3, "model.depths": (1,), "model.heads": (1,)}
    flags = create_tiny_flags("digits", tmp_path, **settings)
    process = launch_process(
        *flags, "--jax_debug_nans", stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 1
    assert re.search(r"FloatingPointError: invalid value \(nan\) encountered in \w+", stderr)
    assert "on_device.py" in stderr
