"""Multi-host support: cluster detection, initialization, JSON collectives and shutdown."""

import contextlib
import json
import os
import platform
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from swin_jax.errors import UserError
from swin_jax.logging_setup import get_logger
from swin_jax.progress import report_progress

logger = get_logger(__name__)

_HEARTBEAT_TIMEOUT_SECONDS = 60  # when one host times out, JAX terminates the others
_SHUTDOWN_TIMEOUT_SECONDS = 10
_SINGLE_PROCESS_BOUNDS = "1,1,1"
_CHIP_BOUNDS = {1: "1,1,1", 4: "2,2,1"}  # by chip count; those of 2 and 8 depend on the TPU


def join(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
) -> None:
    """Initializes `jax.distributed` if the arguments or the launcher specify several processes.

    Call this before any JAX computation.

    Args:
        coordinator_address: HOST:PORT of process 0. If None, the cluster is detected.
        num_processes: Total process count. With 1, the process runs alone even on a cluster host.
        process_id: Index of this process.
    """
    environment = {**os.environ, "JAX_PLATFORMS": jax.config.jax_platforms or ""}
    if num_processes == 1 or (not coordinator_address and _has_standalone_tpu_chips(environment)):
        os.environ.update(get_single_host_tpu_variables(environment))
        return
    options: dict[str, Any] | None = detect_cluster(environment)
    if coordinator_address:
        options = {"cluster_detection_method": "deactivate"}
        if coordinator_address.startswith(("localhost:", "127.0.0.1:")):
            options["coordinator_bind_address"] = coordinator_address  # bind to loopback only
    if options is None or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would intercept SIGTERM
    # tqdm's default lock is a semaphore, which is reported as leaked after `abort_process`.
    tqdm.set_lock(threading.RLock())
    try:
        with report_progress(f"{platform.node()} is waiting for the other hosts"):
            jax.distributed.initialize(
                coordinator_address,
                num_processes,
                process_id,
                heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
                **options,
            )
    except (ValueError, RuntimeError, ImportError) as error:
        raise UserError(
            f"cannot join the other hosts ({error}): see Launching in docs/scaling.md"
        ) from error


def detect_cluster(environment: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the options for `jax.distributed.initialize`, or None for a single process.

    JAX's own detection also classifies a batch script or an interactive shell as a cluster.
    """

    def get_count(name: str) -> int:
        return int(environment.get(name) or 1)

    if get_count("OMPI_COMM_WORLD_SIZE") > 1:
        is_only_local_process = get_count("OMPI_COMM_WORLD_LOCAL_SIZE") == 1
    elif get_count("SLURM_STEP_NUM_TASKS") > 1 and "SLURM_PTY_PORT" not in environment:
        is_only_local_process = get_count("SLURM_STEP_NUM_TASKS") == get_count(
            "SLURM_STEP_NUM_NODES"
        )
    elif "TPU_ML_PLATFORM" in environment:  # set by importing JAX on a TPU machine
        if not _is_on_tpu_slice(environment):
            return None
        # Kubernetes, Colab and Kaggle list the hosts. A TPU VM must query its metadata server.
        host_list = environment.get("TPU_PROCESS_ADDRESSES") or environment.get(
            "TPU_WORKER_HOSTNAMES"
        )
        is_multi_host = (
            get_count("MEGASCALE_NUM_SLICES") > 1
            or "TPU_PROCESS_ADDRESSES_PATH" in environment
            or ("," in host_list if host_list else "TPU_SKIP_MDS_QUERY" not in environment)
        )
        return {} if is_multi_host else None
    else:
        return None
    # By default, JAX assigns a process the GPU at its local rank. [] selects all visible GPUs.
    uses_all_visible_gpus = is_only_local_process or "," not in environment.get(
        "CUDA_VISIBLE_DEVICES", ","
    )
    has_explicit_device_ids = "JAX_LOCAL_DEVICE_IDS" in environment
    return {"local_device_ids": []} if uses_all_visible_gpus and not has_explicit_device_ids else {}


def _has_standalone_tpu_chips(environment: Mapping[str, str]) -> bool:
    """Returns whether `environment` selects TPU chips without setting TPU_PROCESS_BOUNDS."""
    has_visible_chips = "TPU_VISIBLE_CHIPS" in environment or "TPU_VISIBLE_DEVICES" in environment
    return has_visible_chips and "TPU_PROCESS_BOUNDS" not in environment


def _is_on_tpu_slice(environment: Mapping[str, str]) -> bool:
    if "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu").split(","):
        return False
    bounds = environment.get("TPU_PROCESS_BOUNDS") or environment.get("TPU_HOST_BOUNDS")
    is_multislice = int(environment.get("MEGASCALE_NUM_SLICES") or 1) > 1
    return is_multislice or bounds != _SINGLE_PROCESS_BOUNDS


def get_single_host_tpu_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables without which libtpu would wait for the slice's other hosts."""
    if "TPU_ML_PLATFORM" not in environment:
        return {}
    variables = {"TPU_PROCESS_BOUNDS": _SINGLE_PROCESS_BOUNDS}
    chips = environment.get("TPU_VISIBLE_CHIPS") or environment.get("TPU_VISIBLE_DEVICES")
    chip_bounds = chips and _CHIP_BOUNDS.get(len(chips.split(",")))
    if chip_bounds and "TPU_CHIPS_PER_PROCESS_BOUNDS" not in environment:
        variables["TPU_CHIPS_PER_PROCESS_BOUNDS"] = chip_bounds
    return variables


def describe_process() -> str:
    return f"Host: {platform.node()}, process {jax.process_index()} of {jax.process_count()}"


def log_process_summary(metrics_file: Path) -> None:
    """In a multi-host run, logs this host's name, its process index and where progress is logged.

    On a TPU slice, process 0 need not be worker 0. Every host must call this.
    """
    if jax.process_count() == 1:
        return
    primary_host = broadcast_from_primary(platform.node())
    location = "this log" if is_primary_process() else f"the log of process 0, on {primary_host},"
    # scripts/tpu_worker.sh matches "Progress is in the log of".
    logger.info(f"{describe_process()}. Progress is in {location} and in {metrics_file}")


def is_primary_process() -> bool:
    """Returns whether this is process 0, which logs progress and writes to the workdir."""
    return jax.process_index() == 0


def all_gather_json(value: Any) -> list[Any]:
    """Returns every host's JSON-serializable `value`.

    All hosts must make their calls in the same order.
    """
    payload = json.dumps(value).encode()
    if jax.process_count() == 1:
        return [json.loads(payload)]
    max_length = int(multihost_utils.process_allgather(np.int32(len(payload))).max())
    # Pad to a power of two, because each distinct length triggers a compilation.
    padded = payload.ljust(max(4096, 2 ** max_length.bit_length()))
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def broadcast_from_primary(value: Any) -> Any:
    return all_gather_json(value)[0]


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Raises on every host, with the message, if the block raises UserError or OSError on any."""
    try:
        yield
    except (UserError, OSError) as error:
        all_gather_json(str(error))
        raise
    for process_index, message in enumerate(all_gather_json(None)):
        if message is not None:
            raise UserError(f"on host {process_index}: {message}")


def abort_process(exit_code: int) -> None:
    """Exits with `exit_code` in a multi-host run, and does nothing otherwise.

    JAX's exit handler would block for minutes while the other hosts wait for this one.
    """
    if not jax.distributed.is_initialized():
        return

    def shutdown_distributed() -> None:
        with contextlib.suppress(RuntimeError):
            jax.distributed.shutdown()

    # The shutdown barrier gives hosts that raised the same error time to report it.
    thread = threading.Thread(target=shutdown_distributed, daemon=True)
    thread.start()
    thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(exit_code)
