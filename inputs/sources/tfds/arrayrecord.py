"""Random access to ArrayRecord files.

The array_record library's gs:// reader keeps a client and a connection for each open shard, so it
is only given local files. An uncached shard becomes a sparse file with the required byte ranges.
"""

import ctypes
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

from array_record.python.array_record_module import ArrayRecordReader

from swin_jax import storage
from swin_jax.errors import UserError
from swin_jax.inputs.sources.tfds import riegeli
from swin_jax.inputs.sources.tfds.records import ShardedRecords
from swin_jax.inputs.sources.tfds.shard_cache import Shard, read_range


class ArrayRecordSource(ShardedRecords):
    """The records of ArrayRecord shards. Readers are opened lazily and are not pickled."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        super().__init__(shards)
        self._readers: dict[Shard, tuple[int, ArrayRecordReader]] = {}  # (inode, reader)
        self._footers: dict[Shard, riegeli.Footer] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def read_record(self, shard: Shard, position: int, file: str) -> bytes:
        if storage.is_gcs_path(file):
            self._readers.pop(shard, None)  # a deleted file uses disk space until it is closed
            return self.read_by_range(shard, position)
        inode = os.stat(file).st_ino if self.cache else 0  # noqa: PTH116 (a Path is slower)
        entry = self._readers.get(shard)
        if entry is None or entry[0] != inode:
            entry = (inode, _open_reader(file))
            self._readers[shard] = entry
        return entry[1].read([position])[0]

    def read_by_range(self, shard: Shard, position: int) -> bytes:
        """Reads record `position` with one range request, plus one per shard for the footer."""
        if shard not in self._footers:
            try:
                self._footers[shard] = riegeli.read_footer(
                    lambda start, stop: read_range(shard.file, start, stop), shard.byte_count
                )
            except ValueError as error:
                raise UserError(f"cannot read {shard.file}: {error}") from error
        footer = self._footers[shard]
        start, stop = footer.locate_record(position)
        byte_ranges = {start: read_range(shard.file, start, stop), **footer.byte_ranges}
        with _create_memory_file() as sparse_file:
            sparse_file.truncate(shard.byte_count)
            for offset, content in byte_ranges.items():
                os.pwrite(sparse_file.fileno(), content, offset)
            return _open_reader(f"/proc/self/fd/{sparse_file.fileno()}").read([position])[0]


def _create_memory_file() -> BinaryIO:
    """Returns an anonymous in-memory file, which also works when the disk is full.

    Uses ctypes because portable builds of Python do not have `os.memfd_create`.
    """
    return os.fdopen(ctypes.CDLL(None).memfd_create(b"shard", 0), "wb")


def _open_reader(file: str) -> ArrayRecordReader:
    reader = ArrayRecordReader(file, "readahead_buffer_size:0", file_reader_buffer_size=2**15)
    if not reader.ok():
        reader.close()  # the constructor does not raise on failure, but close() does
    return reader
