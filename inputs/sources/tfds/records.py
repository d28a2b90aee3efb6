"""Random access to the records of a split's shards, on a local disk or in a GCS bucket."""

import abc
import contextlib
from collections.abc import Sequence

import numpy as np

from swin_jax import storage
from swin_jax.errors import UserError
from swin_jax.inputs.sources.tfds.shard_cache import Shard, ShardCache

# Raised for a corrupt, truncated or missing file. ArrayRecord's reader raises RuntimeError.
_READ_ERRORS = (OSError, RuntimeError, UserError)


class ShardedRecords(abc.ABC):
    """A sequence of serialized records. Each subclass implements one file format."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self.cache = ShardCache(shards) if storage.is_gcs_path(shards[0].file) else None
        self._first_indices = np.cumsum([0, *(shard.take for shard in shards)])

    def __len__(self) -> int:
        return int(self._first_indices[-1])

    def __getitem__(self, index: int) -> bytes:
        shard_index = int(self._first_indices.searchsorted(index, "right")) - 1
        shard = self.shards[shard_index]
        position = shard.skip + int(index - self._first_indices[shard_index])
        cached_file = self.cache and self.cache.fetch_shard(shard)
        if cached_file:
            with contextlib.suppress(*_READ_ERRORS):
                return self.read_record(shard, position, cached_file)
        try:
            record = self.read_record(shard, position, shard.file)
        except (OSError, RuntimeError) as error:
            raise UserError(f"cannot read {shard.file}: {error}") from error
        if self.cache and cached_file:  # only the cached copy failed, so it is invalid
            self.cache.discard_shard(shard)
        return record

    def describe_cache(self) -> str:
        """Returns a status message with the cache directory, and a hint if the limit is too low."""
        assert self.cache is not None
        total_bytes = sum({shard.file: shard.byte_count for shard in self.shards}.values())
        limit_bytes = self.cache.get_limit()
        summary = (
            f"Caching {total_bytes / 1e9:.1f} GB of shards in {self.cache.directory}"
            f" (limit {limit_bytes / 1e9:.1f} GB) as they are first read"
        )
        if total_bytes <= limit_bytes:
            return summary
        return (
            f"{summary}. Each uncached image requires one request: set SWIN_JAX_DATA_CACHE to a"
            " larger disk, or raise SWIN_JAX_DATA_CACHE_GB"
        )

    @abc.abstractmethod
    def read_record(self, shard: Shard, position: int, file: str) -> bytes:
        """Reads record `position` of `shard` from `file`: `shard.file` or its cached copy."""
