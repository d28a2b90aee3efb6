"""End-to-end runs of the built-in configs through main.py."""

import signal
import time

import numpy as np
import pytest
from cluster import Cluster, read_last_logged_step

from helpers import read_metric, run_main, write_tfds
from swin_jax.inputs import imagenet


@pytest.mark.parametrize("dtype", ["auto", pytest.param("bfloat16", marks=pytest.mark.long)])
def test_quickstart_reaches_95_percent_top1(tmp_path, dtype):
    run_main("--config=configs/quickstart.py", f"--workdir={tmp_path}", f"--config.dtype={dtype}")
    assert read_metric(tmp_path, "eval/count")[-1][1] == 360
    assert read_metric(tmp_path, "eval/top1")[-1][1] >= 0.95


@pytest.mark.long
def test_swin_b_trains_on_small_imagenet_and_resumes_without_recompiling(tmp_path):
    counts = {"train": 12, "validation": 5}
    write_tfds(tmp_path, "imagenet2012", imagenet.load_synsets_1k(), counts, size_range=(200, 400))
    flags = [
        "--config=configs/swin_b.py",
        f"--workdir={tmp_path / 'run'}",
        f"--config.data.tfds_dir={tmp_path}",
        "--config.batch_size=4",
        "--config.epochs=1",
        "--config.log_every=1",
        "--config.data.workers=2",
    ]
    # Restore the user defaults: the default compilation cache directory and full XLA optimization.
    env = {"JAX_COMPILATION_CACHE_DIR": "", "XLA_FLAGS": "", "JAX_LOG_COMPILES": "1"}
    outputs = []
    for should_terminate in (True, False):
        last_step = read_last_logged_step(tmp_path / "run")
        start_time = time.monotonic()
        with Cluster(flags, devices=2, get_host_env=lambda _: env) as cluster:
            cluster.wait_until(
                lambda step=last_step: read_last_logged_step(tmp_path / "run") > step, 600
            )
            print(f"First step after {time.monotonic() - start_time:.0f} s")
            if should_terminate:
                cluster.processes[0].terminate()
            assert cluster.wait() == [128 + signal.SIGTERM if should_terminate else 0]
            outputs.append(cluster.read_output())
    assert ["cache hit for 'jit_train_step'" in output for output in outputs] == [False, True]
    assert "87,768,224 parameters" in outputs[0]
    steps, losses = zip(*read_metric(tmp_path / "run", "train/loss"), strict=True)
    assert steps == (1, 2, 3)
    np.testing.assert_allclose(losses, np.log(1000), atol=1)
    assert all(norm > 0 for _, norm in read_metric(tmp_path / "run", "train/grad_norm"))
    assert read_metric(tmp_path / "run", "eval/count") == [(3, 5)]


@pytest.mark.long
def test_synthetic_source_trains_without_data_files(tmp_path):
    flags = ["--config.data.source=synthetic", "--config.batch_size=2", "--config.steps=2"]
    assert "28,288,354 parameters" in run_main("--config=swin_t", f"--workdir={tmp_path}", *flags)
    assert read_metric(tmp_path, "train/loss") == [(2, pytest.approx(np.log(1000), abs=1))]
