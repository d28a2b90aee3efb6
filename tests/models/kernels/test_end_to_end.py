"""Tests a reduced training run with fused kernels end to end, on a GPU or in the interpreter."""

import json
import re
import signal

import numpy as np
from cluster import Cluster, run_cluster
from conftest import ON_GPU

from helpers import (
    read_checkpoint_bytes,
    read_deterministic_metrics,
    read_metric,
    write_image_directory,
)

STEP_COUNT = 200 if ON_GPU else 4
CONFIG_OVERRIDES = {
    "image_size": 32,
    "model.width": 32,
    "model.depths": (2, 1),
    "model.heads": (1, 2),
    "model.window": 4,
    "batch_size": 4,
    "accumulation": 2,
    "learning_rate": 1e-3,
    "dtype": "bfloat16",
    "deterministic": True,
    "steps": STEP_COUNT,
    "log_every": STEP_COUNT // 4,
    "eval_every": STEP_COUNT,
    "checkpoint_every": STEP_COUNT // 4,
}
PROGRAM = "main.py" if ON_GPU else "tests/models/kernels/interpreted_main.py"


def test_fused_training_resumes_bitwise_identically(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # two runs share the GPU
    write_image_directory(tmp_path / "data" / "train", ["ant", "bee"], 12)
    # With 5 validation images, the last batch is partial.
    write_image_directory(tmp_path / "data" / "val", ["ant", "bee"], 5, seed=1)
    uninterrupted = tmp_path / "uninterrupted"
    killed = tmp_path / "killed"
    plain = tmp_path / "plain"

    def create_flags(workdir, **overrides):
        settings = (
            CONFIG_OVERRIDES | {"data.source": tmp_path / "data", "kernels": "fused"} | overrides
        )
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        return ["--config=configs/swin_b.py", f"--workdir={workdir}", *flags]

    with (
        Cluster(create_flags(uninterrupted), program=PROGRAM) as uninterrupted_run,
        Cluster(create_flags(killed), program=PROGRAM) as killed_run,
    ):
        killed_run.wait_until((killed / "checkpoints" / str(STEP_COUNT // 2)).exists, 600)
        killed_run.processes[0].kill()
        assert uninterrupted_run.wait(600) == [0], uninterrupted_run.read_output()
        assert killed_run.wait() == [-signal.SIGKILL], killed_run.read_output()
        if not ON_GPU:
            assert int(re.search(r"Interpreted (\d+)", uninterrupted_run.read_output())[1]) > 0
    assert len(read_deterministic_metrics(killed)) < len(read_deterministic_metrics(uninterrupted))
    (output,) = run_cluster(create_flags(killed), program=PROGRAM)
    assert "Resuming at step" in output
    assert read_checkpoint_bytes(killed) == read_checkpoint_bytes(uninterrupted)
    assert read_deterministic_metrics(killed) == read_deterministic_metrics(uninterrupted)
    assert read_metric(killed, "eval/count") == [(STEP_COUNT, 5)]
    starts = json.loads((killed / "run.json").read_text())["starts"]
    assert [start["kernels"] for start in starts] == ["fused", "fused"]

    if not ON_GPU:  # the GPU run has enough steps for bfloat16 and float32 to diverge
        run_cluster(create_flags(plain, kernels="plain", dtype="float32"))
        assert read_deterministic_metrics(plain) != read_deterministic_metrics(killed)
        for name in ("train/loss", "train/grad_norm", "eval/loss"):
            np.testing.assert_allclose(
                read_metric(killed, name), read_metric(plain, name), rtol=2e-2
            )
