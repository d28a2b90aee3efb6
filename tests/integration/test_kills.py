"""Full-recipe runs interrupted by signals or write failures, compared with uninterrupted runs."""

import functools
import os
import resource
import signal
import time

import numpy as np
import psutil
import pytest
from cluster import SINGLE_STAGE_OVERRIDES, Cluster, read_last_logged_step, run_cluster

from helpers import create_tiny_flags, read_checkpoint_bytes, read_deterministic_metrics
from swin_jax.training.workdir import Workdir

STEP_COUNT = 480
SETTINGS = {"steps": STEP_COUNT, "log_every": 7, "eval_every": 60, "checkpoint_every": 20}


@pytest.fixture(scope="module")
def create_flags(photo_directory):
    return functools.partial(
        create_tiny_flags, photo_directory, ema_decay=0.9, **SETTINGS, **SINGLE_STAGE_OVERRIDES
    )


@pytest.fixture(scope="module")
def get_uninterrupted_workdir(create_flags, tmp_path_factory):
    @functools.cache
    def run_once(host_count):
        workdir = tmp_path_factory.mktemp("uninterrupted")
        run_cluster(create_flags(workdir), host_count)
        return workdir

    return run_once


def assert_same_run(workdir, expected_workdir):
    assert read_deterministic_metrics(workdir) == read_deterministic_metrics(expected_workdir)
    assert read_checkpoint_bytes(workdir) == read_checkpoint_bytes(expected_workdir)
    actual_names = sorted(path.name for path in (workdir / "checkpoints").iterdir())
    expected_names = sorted(path.name for path in (expected_workdir / "checkpoints").iterdir())
    assert actual_names == expected_names


def has_partial_checkpoint(workdir):
    return any((workdir / "checkpoints").glob("*.orbax-checkpoint-tmp*"))


@pytest.mark.parametrize("host_count", [1, 2])
def test_run_killed_ten_times_resumes_bit_exactly(
    create_flags, get_uninterrupted_workdir, tmp_path, host_count
):
    rng = np.random.default_rng(host_count)
    kills_during_save = 0
    for kill_index in range(10):
        step = max(kill_index * 40 + int(rng.integers(1, 40)), read_last_logged_step(tmp_path) + 1)
        with Cluster(create_flags(tmp_path), host_count) as cluster:
            cluster.wait_until(
                lambda step=step: read_last_logged_step(tmp_path) >= min(step, STEP_COUNT - 60)
            )
            cluster.wait_until(lambda: "images/s" in cluster.read_output())
            time.sleep(rng.uniform(0, 0.1))
            if kill_index % 2:
                cluster.wait_until(lambda: has_partial_checkpoint(tmp_path))
            killed_host = kill_index // 2 % host_count
            cluster.processes[killed_host].kill()
            exit_codes = cluster.wait(timeout=120)  # the other host must exit by itself
            assert exit_codes[killed_host] == -signal.SIGKILL
            assert 0 not in exit_codes
        kills_during_save += has_partial_checkpoint(tmp_path)
    assert kills_during_save >= 2
    assert "Resuming at step" in run_cluster(create_flags(tmp_path), host_count)[0]
    assert_same_run(tmp_path, get_uninterrupted_workdir(host_count))


@pytest.mark.parametrize("host_count", [1, 2])
def test_sigterm_and_sigint_save_checkpoint_at_last_step(
    create_flags, get_uninterrupted_workdir, tmp_path, host_count
):
    overrides = {"checkpoint_every": 1000, "data.workers": 2 - host_count}
    for signal_number, step in ((signal.SIGTERM, 100), (signal.SIGINT, 250)):
        with Cluster(create_flags(tmp_path, **overrides), host_count) as cluster:
            cluster.wait_until(lambda step=step: read_last_logged_step(tmp_path) >= step)
            os.killpg(cluster.processes[-1].pid, signal_number)  # one host and its workers
            assert cluster.wait(timeout=120) == [128 + signal_number] * host_count
            latest_step = max(Workdir(tmp_path).list_checkpoint_steps())
            assert step <= read_last_logged_step(tmp_path) <= latest_step < STEP_COUNT
            assert f"Saved step {latest_step} " in cluster.read_output()
            assert not any("Traceback" in cluster.read_output(host) for host in range(host_count))
    run_cluster(create_flags(tmp_path), host_count)
    assert_same_run(tmp_path, get_uninterrupted_workdir(host_count))


def test_concurrent_run_is_rejected_and_workers_exit_with_parent(create_flags, tmp_path):
    with Cluster(create_flags(tmp_path, steps=10**6, **{"data.workers": 1})) as first_run:
        first_run.wait_until(lambda: read_last_logged_step(tmp_path))
        with Cluster([f"--workdir={tmp_path}"]) as second_run:
            assert second_run.wait() == [1]
            assert f"another run is using {tmp_path}" in second_run.read_output()
        step = read_last_logged_step(tmp_path)
        first_run.wait_until(lambda: read_last_logged_step(tmp_path) > step)
        workers = first_run.list_worker_processes()
        assert workers
        first_run.processes[0].kill()
        _, remaining_workers = psutil.wait_procs(workers, timeout=10)
        assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in remaining_workers)


@pytest.mark.parametrize("host_count", [1, pytest.param(2, marks=pytest.mark.long)])
def test_failed_save_aborts_run_and_preserves_last_checkpoint(
    create_flags, get_uninterrupted_workdir, tmp_path, host_count
):
    # Only checkpoint files exceed this size, so the failure occurs in the asynchronous save.
    max_file_bytes = 8_000
    overrides = {"log_every": 1000, "eval_every": 1000}
    with Cluster(create_flags(tmp_path, **overrides), host_count) as cluster:
        cluster.wait_until(lambda: Workdir(tmp_path).list_checkpoint_steps())
        resource.prlimit(
            cluster.processes[0].pid, resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)
        )
        assert 0 not in cluster.wait(timeout=120)
        assert "error: cannot save" in cluster.read_output()
        assert "Traceback" not in cluster.read_output()
    latest_step = max(Workdir(tmp_path).list_checkpoint_steps())
    assert f"Resuming at step {latest_step} " in run_cluster(create_flags(tmp_path), host_count)[0]
    assert read_checkpoint_bytes(tmp_path) == read_checkpoint_bytes(
        get_uninterrupted_workdir(host_count)
    )
