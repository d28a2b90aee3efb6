"""Tests for cluster detection and the workdir lock."""

import errno
import fcntl
import time
from types import SimpleNamespace

import jax
import pytest

from swin_jax.errors import UserError
from swin_jax.training import hosts, lock

ALL_GPUS = {"local_device_ids": []}
SRUN = "SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NUM_NODES=2"
TPU = "TPU_ML_PLATFORM=JAX"


def parse_variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("SLURM_JOB_ID=1 SLURM_NTASKS=16 SLURM_PROCID=0", None),  # a batch script without srun
        (f"{SRUN} SLURM_PTY_PORT=4000", None),  # an interactive shell
        ("SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1", None),
        (SRUN, {}),
        (f"{SRUN} CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7", {}),
        (f"{SRUN} CUDA_VISIBLE_DEVICES=0", ALL_GPUS),  # --gpus-per-task=1
        ("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2", ALL_GPUS),
        ("SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 JAX_LOCAL_DEVICE_IDS=0,1", {}),
        ("OMPI_COMM_WORLD_SIZE=1", None),
        ("OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_SIZE=4", {}),
        ("OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1", ALL_GPUS),
        (TPU, {}),  # a TPU VM
        (f"{TPU} TPU_SKIP_MDS_QUERY=1 TPU_WORKER_HOSTNAMES=a,b", {}),  # Kubernetes
        (f"{TPU} TPU_WORKER_HOSTNAMES=a MEGASCALE_NUM_SLICES=2", {}),
        (f"{TPU} TPU_SKIP_MDS_QUERY=1 TPU_PROCESS_ADDRESSES=local", None),  # Kaggle
        (f"{TPU} TPU_SKIP_MDS_QUERY=1", None),
        (f"{TPU} JAX_PLATFORMS=tpu,cpu", {}),  # set by importing JAX
        (f"{TPU} JAX_PLATFORMS=cpu", None),
        (f"{TPU} TPU_PROCESS_BOUNDS=1,1,1", None),
        (f"{TPU} TPU_HOST_BOUNDS=1,1,1 MEGASCALE_NUM_SLICES=2", {}),
        (f"{TPU} TPU_VISIBLE_CHIPS=0 TPU_PROCESS_BOUNDS=2,2,1", {}),  # a process per chip
    ],
)
def test_detect_cluster_returns_initialize_options(variables, expected):
    assert hosts.detect_cluster(parse_variables(variables)) == expected


@pytest.mark.parametrize(
    ("variables", "process_count", "expected"),
    [
        (f"{SRUN} SLURM_JOB_ID=1", 1, ""),
        (TPU, 1, "TPU_PROCESS_BOUNDS=1,1,1"),
        (
            f"{TPU} TPU_VISIBLE_CHIPS=0,1,2,3",
            None,
            "TPU_PROCESS_BOUNDS=1,1,1 TPU_CHIPS_PER_PROCESS_BOUNDS=2,2,1",
        ),
        (
            f"{TPU} TPU_VISIBLE_CHIPS=0,1 TPU_CHIPS_PER_PROCESS_BOUNDS=1,2,1",
            None,
            "TPU_PROCESS_BOUNDS=1,1,1",
        ),
    ],
)
def test_join_skips_initialization_for_single_process(
    monkeypatch, variables, process_count, expected
):
    environment = parse_variables(variables)
    monkeypatch.setattr(hosts, "os", SimpleNamespace(environ=environment))
    monkeypatch.setattr(
        jax.distributed,
        "initialize",
        lambda *_, **__: pytest.fail("jax.distributed.initialize was called"),
    )
    hosts.join(num_processes=process_count)
    assert environment == parse_variables(f"{variables} {expected}")


@pytest.fixture
def flock_unsupported(monkeypatch):
    def raise_enosys(*arguments):
        raise OSError(errno.ENOSYS, "flock is not supported, as on Lustre")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 2)


@pytest.mark.parametrize("use_lease", [False, True])
def test_lock_is_exclusive_until_released(tmp_path, request, use_lease):
    if use_lease:
        request.getfixturevalue("flock_unsupported")
    for _ in range(2):
        with lock.acquire_lock(tmp_path / "run") as check_lock:
            with pytest.raises(UserError, match="another run"), lock.acquire_lock(tmp_path / "run"):
                pass
            check_lock()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("flock_unsupported")
def test_expired_lease_is_acquired_and_lost_lease_raises(tmp_path):
    (tmp_path / "lease").write_text("killed")
    with lock.acquire_lock(tmp_path) as check_lock:

        def overwrite_lease_and_check():
            for _ in range(200):
                (tmp_path / "lease").write_text("successor")
                time.sleep(0.05)
                check_lock()

        check_lock()
        with pytest.raises(UserError, match="another run"):
            overwrite_lease_and_check()
    assert (tmp_path / "lease").read_text() == "successor"
