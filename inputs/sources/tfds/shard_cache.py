"""A bounded local cache of a bucket's shards, shared by all processes of a host.

Training reads records in uniformly random order, for which no replacement policy has a higher hit
rate than keeping the first shards downloaded. A shard that is in use is therefore never evicted,
and a shard that exceeds the remaining capacity is not downloaded.
"""

import contextlib
import hashlib
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import filelock

from swin_jax import storage
from swin_jax.disk_cache import compute_size_limit, evict_idle_files, get_data_cache_settings
from swin_jax.errors import UserError

_REQUEST_BYTES = 2**24
_IDLE_SECONDS = 600  # a shard unused for this long may be evicted by another dataset
_TOUCH_SECONDS = 60  # minimum interval between updates of a cached shard's mtime
# Downloads pause for this long after a shard does not fit, because each attempt lists the cache.
_RETRY_SECONDS = 60
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32}\.partial)?")

# Each request in flight holds a connection, and the HTTP client keeps it open afterwards.
_request_semaphore = threading.BoundedSemaphore(12)


class Shard(NamedTuple):
    """A file of records, of which a split uses `take` records starting at index `skip`."""

    file: str
    byte_count: int
    version: str
    record_count: int
    skip: int
    take: int


def read_range(file: str, start: int, stop: int) -> bytes:
    """Returns bytes [start, stop) of `file`. Limits the process's concurrent GCS requests."""
    if not storage.is_gcs_path(file):
        return storage.read_bytes(file, start, stop)
    try:
        with _request_semaphore:
            return storage.read_bytes(file, start, stop)
    except Exception as error:  # gcsfs, aiohttp and google-auth share no other base class
        raise UserError(f"cannot read {file}: {type(error).__name__}: {error}") from error


class ShardCache:
    """The cached copies of `shards`. Picklable and thread-safe."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        root, self._max_bytes = get_data_cache_settings()
        self.directory = root / "shards"
        self._entry_names = {shard: _get_entry_name(shard) for shard in shards}
        self._retry_time = 0.0

    def fetch_shard(self, shard: Shard) -> str | None:
        """Returns the path of the cached copy of `shard`, downloading it if necessary.

        Returns None if the cache is full or unusable. The file may be deleted at any time.
        """
        path = f"{self.directory}/{self._entry_names[shard]}"
        if _touch_if_complete(path, shard):
            return path
        if time.monotonic() < self._retry_time:
            return None
        # An OSError here is a cache failure: a full disk, a deleted directory or no lock support.
        with contextlib.suppress(OSError), self._hold_lock(self._entry_names[shard][:2]):
            if _touch_if_complete(path, shard) or self._download_shard(shard):
                return path
        self._retry_time = time.monotonic() + _RETRY_SECONDS
        return None

    def discard_shard(self, shard: Shard) -> None:
        """Deletes the cached copy of `shard`, if there is one."""
        with contextlib.suppress(OSError):
            (self.directory / self._entry_names[shard]).unlink()

    def get_limit(self) -> float:
        """Returns the cache capacity in bytes, or 0 if the cache directory is unusable."""
        try:
            self._create_directories()
            used_bytes = sum(status.st_size for status in self._list_entries().values())
            return compute_size_limit(self.directory, used_bytes, self._max_bytes)
        except OSError:
            return 0

    def _download_shard(self, shard: Shard) -> bool:
        """Downloads `shard` and returns True, or returns False if it does not fit."""
        name = self._entry_names[shard]
        partial_file = self.directory / f"{name}.{uuid.uuid4().hex}.partial"
        try:
            with self._hold_lock("space"):
                if not self._evict_for_shard(shard):
                    return False
                # Preallocate the file, so that concurrent downloads count its size.
                with partial_file.open("wb") as stream:
                    os.posix_fallocate(stream.fileno(), 0, shard.byte_count)
            with partial_file.open("r+b") as stream:
                for start in range(0, shard.byte_count, _REQUEST_BYTES):
                    stop = min(start + _REQUEST_BYTES, shard.byte_count)
                    stream.write(read_range(shard.file, start, stop))
            # Without the lock, a concurrent listing could miss the file under both of its names.
            with self._hold_lock("space"):
                partial_file.replace(self.directory / name)
        finally:
            partial_file.unlink(missing_ok=True)
        return True

    def _evict_for_shard(self, shard: Shard) -> bool:
        """Evicts idle shards of other splits, least recently used first, until `shard` fits.

        Returns False, and evicts none of them, if that cannot free enough space.
        """
        entries = self._list_entries()
        for name in [name for name in entries if name.startswith(self._entry_names[shard])]:
            del entries[name]  # an incomplete copy, left by a killed process
            (self.directory / name).unlink(missing_ok=True)
        used_bytes = sum(status.st_size for status in entries.values())
        limit = compute_size_limit(self.directory, used_bytes, self._max_bytes)
        excess_bytes = used_bytes + shard.byte_count - limit
        other_names = entries.keys() - self._entry_names.values()
        other_files = {self.directory / name: entries[name] for name in other_names}
        return evict_idle_files(other_files, excess_bytes, _IDLE_SECONDS)

    def _list_entries(self) -> dict[str, os.stat_result]:
        """Returns the `stat` of each cache entry. Other files are never counted or deleted."""
        entries = {}
        for name in filter(_ENTRY_NAME_PATTERN.fullmatch, storage.list_entry_names(self.directory)):
            with contextlib.suppress(FileNotFoundError):  # deleted since the listing
                entries[name] = (self.directory / name).stat()
        return entries

    def _create_directories(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # the data may be private
        (self.directory / "locks").mkdir(exist_ok=True)

    @contextlib.contextmanager
    def _hold_lock(self, name: str) -> Iterator[None]:
        """Locks `name` against other threads and processes. The kernel unlocks on process exit."""
        self._create_directories()
        with filelock.FileLock(self.directory / "locks" / name, poll_interval=0.01):
            yield


def _get_entry_name(shard: Shard) -> str:
    return hashlib.sha256(f"{shard.file} {shard.version}".encode()).hexdigest()[:32]


def _touch_if_complete(path: str, shard: Shard) -> bool:
    """Returns whether `path` has the size of `shard`, and updates its mtime for LRU eviction."""
    try:
        status = os.stat(path)  # noqa: PTH116 (once per record, and a Path is slower)
        if status.st_mtime < time.time() - _TOUCH_SECONDS:
            os.utime(path)
    except OSError:
        return False
    return status.st_size == shard.byte_count
