"""Compiler options, the selection of kernels across hosts, and the compilation cache."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache
from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.disk_cache import get_cache_directory
from swin_jax.errors import UserError
from swin_jax.logging_setup import get_logger
from swin_jax.models.kernels import dispatch, selection
from swin_jax.models.kernels.trial import Workload
from swin_jax.models.numerics import resolve_compute_dtype
from swin_jax.models.variants import Architecture
from swin_jax.progress import report_progress
from swin_jax.training import hosts

logger = get_logger(__name__)


def get_compiler_options(kernels: str, deterministic: bool = False) -> dict[str, bool]:
    # Without this, each step on a CPU copies the weights and Adam's moments.
    options = {"xla_cpu_copy_insertion_use_region_analysis": True}
    options |= dispatch.get_backend_options(kernels)
    if deterministic:  # this also disables autotuning, whose choices differ between starts
        options["xla_gpu_deterministic_ops"] = True
    return options


class KernelSelection(NamedTuple):
    """A back end, and each candidate's milliseconds per image on the primary host, if timed."""

    kernels: str
    milliseconds: dict[str, float]


def select_kernels(
    config: ConfigDict, architecture: Architecture, is_training: bool, previous: str | None = None
) -> KernelSelection:
    """Returns the back end that `config.kernels` selects for all hosts. Every host must call this.

    With "auto", a resumed run keeps its `previous` back end if that still passes validation.
    """
    dtype = resolve_compute_dtype(config.dtype)
    device_batch_size = config.batch_size // jax.device_count() // (config.accumulation or 1)
    workload = Workload(max(device_batch_size, 1), is_training)

    def measure_backends(requested: str) -> dict[str, float | None]:
        return selection.measure_backends(
            requested, architecture, dtype, config.deterministic, workload
        )

    with (
        report_progress("Checking and timing the kernels on this device"),
        hosts.propagate_errors(),
    ):
        timings = None
        if previous and config.kernels == "auto":
            with contextlib.suppress(ValueError):
                timings = measure_backends(previous)
        try:
            timings = timings or measure_backends(config.kernels)
        except ValueError as error:
            raise UserError(str(error)) from error
    host_timings = hosts.all_gather_json(timings)
    kernels = selection.select_fastest(host_timings)
    if kernels == "fused":
        dispatch.import_fused_kernels()  # a stored executable is loaded without tracing
    milliseconds = {name: round(1e3 * time, 4) for name, time in host_timings[0].items() if time}
    if milliseconds:
        listing = ", ".join(f"{name} {time:.3g}" for name, time in milliseconds.items())
        logger.info(f"Milliseconds per image in the backbone's blocks: {listing}")
    return KernelSelection(kernels, milliseconds)


def enable_compilation_cache(shared_directory: Path | None = None) -> None:
    """Caches compiled programs for later starts, unless JAX already has a cache directory.

    Several hosts use a cache only in a `shared_directory`.
    """
    is_multi_host = jax.process_count() > 1
    if is_multi_host and jax.default_backend() == "cpu":
        # Only the primary host would find its programs, and they deadlock with new ones.
        jax.config.update("jax_enable_compilation_cache", False)
    elif not jax.config.jax_compilation_cache_dir:
        directory: Path | None = get_cache_directory()
        if is_multi_host:  # only the primary host writes, and all must find what it wrote
            directory = shared_directory and shared_directory / "compiled"
        if directory:
            compilation_cache.set_cache_dir(str(directory))
    if storage.is_gcs_path(jax.config.jax_compilation_cache_dir or ""):
        # XLA's GPU autotuner would keep its own files there, and cannot open gs://.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache.reset_cache()  # an earlier compilation has fixed the previous directory
