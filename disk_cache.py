"""A bounded directory of values that are slow to compute, shared by all processes of a user."""

import contextlib
import hashlib
import math
import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import filelock
import google_crc32c

from swin_jax.errors import UserError

# This fraction of the file system, up to `_MAX_RESERVED_BYTES`, is always left free.
_RESERVED_FRACTION = 0.05
_MAX_RESERVED_BYTES = 10 * 10**9
_CHECKSUM_SIZE = 4
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}")


class DiskCache:
    """Maps strings to bytes. A missing, corrupt, full or read-only cache only causes misses.

    Args:
        directory: A local directory, which is created on the first write.
        max_bytes: The size limit.
        partition_count: Subdirectories that share `max_bytes` equally. A write lists only one.
        min_idle_seconds: An entry that was used more recently than this is never evicted.
    """

    def __init__(
        self,
        directory: Path,
        max_bytes: float,
        partition_count: int = 1,
        min_idle_seconds: float = 0,
    ) -> None:
        self.directory = directory
        self._max_bytes = max_bytes
        self._partition_count = partition_count
        self._min_idle_seconds = min_idle_seconds

    def read_value(self, key: str) -> bytes | None:
        """Returns the value of `key`, or None if it is missing or corrupt."""
        path = self._get_path(key)
        try:
            with path.open("rb", buffering=0) as file:
                checksum = file.read(_CHECKSUM_SIZE)
                value = file.read()
            os.utime(path)
        except OSError:
            return None
        return value if checksum == _compute_checksum(value) else None

    def write_value(self, key: str, value: bytes) -> None:
        """Stores `value` if it fits after evicting the least recently used entries."""
        path = self._get_path(key)
        with contextlib.suppress(OSError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # values may be private
            path.parent.mkdir(exist_ok=True)
            with filelock.FileLock(path.with_name("lock"), timeout=10, poll_interval=0.01):
                path.unlink(missing_ok=True)
                if self._evict_entries(path.parent, _CHECKSUM_SIZE + len(value)):
                    # The checksum rejects a file that is still being written, or was truncated.
                    with path.open("wb") as file:
                        file.writelines([_compute_checksum(value), value])

    def _get_path(self, key: str) -> Path:
        name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return self.directory / str(int(name, 16) % self._partition_count) / name

    def _evict_entries(self, partition: Path, new_bytes: int) -> bool:
        """Frees space for `new_bytes`. Returns False, and deletes nothing, if it cannot."""
        paths = (path for path in partition.iterdir() if _ENTRY_NAME_PATTERN.fullmatch(path.name))
        entries = {path: path.stat() for path in paths}
        used_bytes = sum(status.st_size for status in entries.values())
        limit = compute_size_limit(partition, used_bytes * self._partition_count, self._max_bytes)
        excess_bytes = used_bytes + new_bytes - limit / self._partition_count
        return evict_idle_files(entries, excess_bytes, self._min_idle_seconds)


def evict_idle_files(
    files: Mapping[Path, os.stat_result], excess_bytes: float, min_idle_seconds: float
) -> bool:
    """Deletes the least recently used of `files` until `excess_bytes` are freed.

    Returns False, and deletes nothing, if those idle for `min_idle_seconds` are not enough.
    """
    idle_cutoff = time.time() - min_idle_seconds
    evicted_paths = []
    for path in sorted(files, key=lambda path: files[path].st_mtime):
        if excess_bytes > 0 and files[path].st_mtime < idle_cutoff:
            evicted_paths.append(path)
            excess_bytes -= files[path].st_size
    if excess_bytes > 0:
        return False
    for path in evicted_paths:
        path.unlink(missing_ok=True)
    return True


def get_cache_directory() -> Path:
    """Returns the directory for files that are slow to create and safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "swin-jax").expanduser()


def get_data_cache_settings() -> tuple[Path, float | None]:
    """Returns the directory of the caches of datasets, and the limit of each in bytes, if set."""
    directory = Path(os.environ.get("SWIN_JAX_DATA_CACHE") or get_cache_directory())
    directory = directory.expanduser().absolute()
    if not (gigabytes := os.environ.get("SWIN_JAX_DATA_CACHE_GB")):
        return directory, None
    with contextlib.suppress(ValueError):
        if 0 <= float(gigabytes) < math.inf:
            return directory, float(gigabytes) * 1e9
    raise UserError(f"SWIN_JAX_DATA_CACHE_GB must be a non-negative number, not {gigabytes!r}")


def compute_size_limit(directory: Path, used_bytes: int, max_bytes: float | None) -> float:
    """Returns the bytes that a cache in `directory` may hold, if it holds `used_bytes` now.

    `max_bytes` defaults to half of the space that the rest of the file system leaves.
    """
    disk_usage = shutil.disk_usage(directory)
    available_bytes = disk_usage.free + used_bytes
    reserved_bytes = min(_RESERVED_FRACTION * disk_usage.total, _MAX_RESERVED_BYTES)
    limit = available_bytes / 2 if max_bytes is None else max_bytes
    return max(min(limit, available_bytes - reserved_bytes), 0)


def _compute_checksum(value: bytes) -> bytes:
    return google_crc32c.value(value).to_bytes(_CHECKSUM_SIZE)
