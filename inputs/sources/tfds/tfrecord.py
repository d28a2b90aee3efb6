"""Random access to TFRecord files, through an index of record offsets.

Record layout: data length (8 bytes), length checksum (4 bytes), data, data checksum (4 bytes).
"""

import contextlib
import functools
import hashlib
import io
import sys
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import google_crc32c
import numpy as np
from tqdm import tqdm

from swin_jax import storage
from swin_jax.disk_cache import get_cache_directory
from swin_jax.errors import UnreadableImageError, UserError
from swin_jax.inputs import host
from swin_jax.inputs.loader.workers import WorkerPool
from swin_jax.inputs.sources.tfds.records import ShardedRecords
from swin_jax.inputs.sources.tfds.shard_cache import Shard, ShardCache, read_range

_HEADER_BYTES = 12
_FOOTER_BYTES = 4
_MAX_SCAN_WORKERS = 16  # scanning is I/O-bound


class TfRecordSource(ShardedRecords):
    """The records of TFRecord shards. Each read verifies the data checksum."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(shards)
        self._offsets = dict(zip(shards, _load_or_build_index(shards, self.cache), strict=True))

    def read_record(self, shard: Shard, position: int, file: str) -> bytes:
        start, stop = self._offsets[shard][position : position + 2].tolist()
        record = read_range(file, start, stop)
        data = record[_HEADER_BYTES:-_FOOTER_BYTES]
        if record[-_FOOTER_BYTES:] != _compute_checksum(data):
            location = f"at byte {start:,} of {shard.file}"
            raise UnreadableImageError(location, "record checksum mismatch")
        return data


def _load_or_build_index(shards: Sequence[Shard], cache: ShardCache | None) -> list[np.ndarray]:
    """Returns each shard's record offsets, from a saved index or else by scanning the shards."""
    files = [shard.file for shard in shards]
    record_counts = [shard.record_count for shard in shards]
    key = repr((files, record_counts, [shard.version for shard in shards]))
    index_name = f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz"
    index_files = [get_cache_directory() / "tfrecord" / index_name]
    if storage.is_gcs_path(files[0]):  # an index in the bucket is shared by all hosts and runs
        index_files.insert(0, storage.parse_path(files[0]).parent / "swin-jax-index" / index_name)
    offsets = _load_index(index_files)
    if offsets is None:
        offsets = _scan_shards(shards, cache)
        _save_index(index_files, offsets)
    return np.split(offsets, np.cumsum(np.add(record_counts, 1))[:-1])


def _scan_shards(shards: Sequence[Shard], cache: ShardCache | None) -> np.ndarray:
    """Returns the concatenated offsets of `shards`. Uses processes to avoid GIL contention."""
    worker_count = min(len(shards), 4 * host.get_cpu_count(), _MAX_SCAN_WORKERS)
    workers = WorkerPool(functools.partial(_scan_shard, cache), worker_count)
    with ThreadPoolExecutor(len(workers)) as pool, contextlib.closing(workers):
        shard_offsets = tqdm(
            pool.map(workers, shards),
            "Indexing TFRecord files (first use only)",
            len(shards),
            file=sys.stdout,
            delay=2,
            mininterval=0.1 if sys.stdout.isatty() else 30,
        )
        return np.concatenate(list(shard_offsets))


def _scan_shard(cache: ShardCache | None, shard: Shard) -> np.ndarray:
    """Scans the cached copy of `shard` if it can be cached, so that it is downloaded once."""
    if cache and (cached_file := cache.fetch_shard(shard)):
        with contextlib.suppress(OSError, UserError):
            return _scan_file(cached_file, shard.record_count)
    return _scan_file(shard.file, shard.record_count)


def _scan_file(file: str, record_count: int) -> np.ndarray:
    """Returns the start offset of each record, followed by the end offset of the last one."""
    offsets = [0]
    with storage.open_for_reading(file) as stream:
        while (header := stream.read(_HEADER_BYTES))[8:] == _compute_checksum(header[:8]):
            data_bytes = int.from_bytes(header[:8], "little")
            offsets.append(offsets[-1] + _HEADER_BYTES + data_bytes + _FOOTER_BYTES)
            stream.seek(offsets[-1])
        if offsets[-1] != stream.seek(0, io.SEEK_END) or len(offsets) != record_count + 1:
            raise UserError(
                f"{file} is corrupt or truncated: expected {record_count:,} complete records."
                " Copy or prepare it again"
            )
    return np.array(offsets, np.int64)


def _load_index(index_files: Sequence[Path]) -> np.ndarray | None:
    """Returns the offsets in the first valid file of `index_files`, or None."""
    for index_file in index_files:
        # The zip checksum detects an index corrupted by concurrent writes from two hosts.
        with contextlib.suppress(OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            return np.load(io.BytesIO(storage.read_bytes(index_file)))["offsets"]
    return None


def _save_index(index_files: Sequence[Path], offsets: np.ndarray) -> None:
    """Writes `offsets` to the first writable path of `index_files`."""
    archive = io.BytesIO()
    np.savez(archive, offsets=offsets)
    for index_file in index_files:
        with contextlib.suppress(OSError, UserError):  # without an index, the next run rescans
            storage.make_directory(index_file.parent)
            storage.write_atomically(index_file, archive.getvalue())
            return


def _compute_checksum(data: bytes) -> bytes:
    """Returns the masked CRC-32C of `data`, as TFRecord stores it."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")
