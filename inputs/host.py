"""Queries and configures host resources: CPU cores, open file limits and memory."""

import ctypes
import os
import resource

import joblib

_OPEN_FILE_LIMIT = 10_240  # the maximum on macOS
_BYTES_PER_WORKER = 2**30
# `mallopt` parameters from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def get_cpu_count() -> int:
    """Returns the number of usable cores, given the affinity mask and the container's quota."""
    return joblib.cpu_count()


def get_cpu_affinity() -> list[int]:
    """Returns the cores in this process's affinity mask, or [] if the OS has no such mask."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def get_max_worker_count(process_count: int) -> int:
    """Returns the maximum number of workers for each of `process_count` processes on this host."""
    core_count = get_cpu_count() // process_count
    if core_count > 4:
        core_count -= 1  # reserved for the main process
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // process_count
    return max(min(core_count, memory_bytes // _BYTES_PER_WORKER), 1)


def configure_malloc() -> None:
    """Sets glibc's malloc thresholds so that resident memory does not grow during a run.

    glibc creates up to eight arenas per core. By default each can retain 64 MB that `malloc_trim`
    cannot free. Every evaluation and checkpoint starts new threads, which eventually use them all.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**17)
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the maximum of glibc's dynamic threshold


def release_memory() -> None:
    """Returns freed heap memory to the OS.

    glibc retains memory freed by other threads: after a checkpoint, more than three times the size
    of the training state.
    """
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def raise_open_file_limit() -> None:
    """Raises the soft limit (typically 1,024): ImageNet's 1,024 ArrayRecord shards stay open."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _OPEN_FILE_LIMIT
    if hard_limit != resource.RLIM_INFINITY:
        new_limit = min(new_limit, hard_limit)
    if 0 <= soft_limit < new_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
