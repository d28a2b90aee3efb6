"""Selects the fastest back end that is correct for a model on this device."""

import dataclasses
import functools
import json
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np

from swin_jax.disk_cache import DiskCache, get_cache_directory
from swin_jax.models import fingerprint
from swin_jax.models.kernels.trial import TrialResult, Workload, run_trial
from swin_jax.models.numerics import get_compute_capability
from swin_jax.models.variants import Architecture

CHOICES = ("auto", "plain", "fused", "cudnn")
_TIMEOUT_SECONDS = 600
_MAX_CACHE_BYTES = 1e6

Trial = Callable[[], TrialResult]


class _TrialError(Exception):
    """A trial ended without a result. The cause may be temporary, so it is not cached."""


def select_kernels(
    requested: str, architecture: Architecture, dtype: np.dtype, deterministic: bool = False
) -> str:
    """Returns "plain", "fused" or "cudnn" for training. The arguments are `measure_backends`'."""
    return select_fastest([measure_backends(requested, architecture, dtype, deterministic)])


def select_fastest(host_timings: Sequence[Mapping[str, float | None]]) -> str:
    """Returns the back end whose slowest host is fastest, of those that all hosts can use."""
    names = [name for name in host_timings[0] if all(name in host for host in host_timings)]
    return min(names, key=lambda name: max(t[name] or 0 for t in host_timings), default="plain")


def measure_backends(
    requested: str,
    architecture: Architecture,
    dtype: np.dtype,
    deterministic: bool = False,
    workload: Workload = Workload(),  # noqa: B008 (it is immutable)
) -> dict[str, float | None]:
    """Returns the seconds per image of each usable back end, or None where there is no choice.

    Args:
        requested: One of `CHOICES`. "auto" tries every back end that the device supports.
        architecture: The backbone to validate and time.
        dtype: The compute dtype.
        deterministic: Whether to exclude back ends whose results vary between runs.
        workload: What to time.

    Raises:
        ValueError: If `requested` names a back end that is unsupported or that fails validation.
    """
    if requested not in CHOICES:
        raise ValueError(f"kernels must be one of {', '.join(CHOICES)}, not {requested!r}")
    if requested not in ("auto", "plain"):
        error_message = _check_device_support(requested, dtype, deterministic)
        if error_message := error_message or _load_or_run_trial(requested, architecture, None)[0]:
            raise ValueError(f"kernels={requested} {error_message}")
        return {requested: None}
    names = ["fused", "cudnn"] if requested == "auto" else []
    names = [name for name in names if not _check_device_support(name, dtype, deterministic)]
    if not names:
        return {"plain": None}
    timings = {}
    for name in (*names, "plain"):
        error_message, seconds = _load_or_run_trial(name, architecture, workload)
        if error_message:
            warnings.warn(f"kernels={name} {error_message}; it is not selected", stacklevel=2)
        else:
            timings[name] = seconds
    return timings


def _check_device_support(kernels: str, dtype: np.dtype, deterministic: bool) -> str:
    """Returns the reason why `kernels` are unsupported, or "" if they are supported."""
    if kernels == "cudnn" and deterministic:
        return "cannot be deterministic: it sums the position bias's gradient in no fixed order"
    device = jax.local_devices()[0]
    capability = get_compute_capability(device)
    if kernels == "fused" and capability != 9:
        return f"needs a Hopper GPU, such as an H100, but the device is {device.device_kind}"
    if capability < 8:
        return f"needs an NVIDIA GPU (A100 or newer), but the device is {device.device_kind}"
    return "" if dtype == jnp.bfloat16 else f"needs bfloat16, not {dtype}"


def _load_or_run_trial(
    kernels: str, architecture: Architecture, workload: Workload | None
) -> TrialResult:
    architecture = dataclasses.replace(architecture, drop_path=0.0)
    # Neither the disk cache nor a subprocess would see a user's mixer or a patched layer.
    run = _run_cached_trial if fingerprint.is_code_unmodified() else _run_local_trial
    try:
        return run(kernels, architecture, workload)
    except _TrialError as error:
        return TrialResult(f"failed to run on this device ({error})")


@functools.cache
def _run_local_trial(
    kernels: str, architecture: Architecture, workload: Workload | None
) -> TrialResult:
    return _run_in_thread(functools.partial(run_trial, kernels, architecture, workload))


def _run_cached_trial(
    kernels: str, architecture: Architecture, workload: Workload | None
) -> TrialResult:
    """Runs a trial, unless the disk cache has its result. A timed trial also validates."""
    cache = DiskCache(get_cache_directory() / "kernels", _MAX_CACHE_BYTES)
    untimed_key = repr([fingerprint.compute_fingerprint(), kernels, architecture])
    key = untimed_key + (repr(workload) if workload else "")
    if content := cache.read_value(key):
        return TrialResult(*json.loads(content))
    run = _run_in_subprocess if _can_subprocess_use_device() else _run_in_thread
    result = run(functools.partial(run_trial, kernels, architecture, workload))
    for result_key in {key, untimed_key}:
        cache.write_value(result_key, json.dumps(result).encode())
    return result


@functools.cache
def _can_subprocess_use_device() -> bool:
    """Whether a second process can use the GPU, which the exclusive compute mode prevents."""

    def use_device() -> TrialResult:
        jnp.zeros(2**28).block_until_ready()  # a gigabyte
        return TrialResult()

    try:
        _run_in_subprocess(use_device)
    except _TrialError:
        return False
    return True


def _run_in_subprocess(trial: Trial) -> TrialResult:
    """Runs `trial` on this process's first device, where a crash or a hang cannot end the run."""
    import cloudpickle

    device = jax.local_devices()[0]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "JAX_PLATFORMS": "cuda" if device.platform == "gpu" else device.platform,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._serve_trial()"],
            input=cloudpickle.dumps((device.local_hardware_id, trial)),
            env=environment,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise _TrialError(f"timed out after {_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _TrialError(f"exit code {process.returncode}: {last_line[:200]}")
    return TrialResult(*json.loads(process.stdout.splitlines()[-1]))


def _serve_trial() -> None:
    """The subprocess's side of `_run_in_subprocess`."""
    device_id, trial = pickle.load(sys.stdin.buffer)
    jax.config.update("jax_cuda_visible_devices", str(device_id))
    try:
        print("\n" + json.dumps(trial()))
    except Exception as error:  # compilers and drivers raise many exception types
        sys.exit(_summarize_error(error))


def _run_in_thread(trial: Trial) -> TrialResult:
    """Runs `trial` without the caller's mesh or trace. A hung kernel would block the device."""
    future: Future[TrialResult] = Future()

    def set_result() -> None:
        try:
            future.set_result(trial())
        except Exception as error:
            future.set_exception(_TrialError(_summarize_error(error)))

    threading.Thread(target=set_result, daemon=True).start()
    try:
        return future.result(_TIMEOUT_SECONDS)
    except TimeoutError:
        raise _TrialError(f"timed out after {_TIMEOUT_SECONDS} s") from None


def _summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
