"""Tests for the shard cache's limit and eviction, and ArrayRecord range reads, on local files."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

from swin_jax.errors import UserError
from swin_jax.inputs.sources.tfds import shard_cache
from swin_jax.inputs.sources.tfds.arrayrecord import ArrayRecordSource
from swin_jax.inputs.sources.tfds.shard_cache import Shard, ShardCache


@pytest.fixture(autouse=True)
def five_kilobyte_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIN_JAX_DATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SWIN_JAX_DATA_CACHE_GB", "5e-6")
    monkeypatch.setattr(shard_cache, "_REQUEST_BYTES", 300)
    monkeypatch.setattr(shard_cache, "_RETRY_SECONDS", 0)


def write_shards(directory, shard_count, version="1"):
    directory.mkdir(exist_ok=True)
    for index in range(shard_count):
        (directory / str(index)).write_bytes(os.urandom(1000))
    return [
        Shard(str(directory / str(index)), 1000, version, 1, 0, 1) for index in range(shard_count)
    ]


def test_cache_limit_holds_with_concurrent_readers(tmp_path):
    shards = write_shards(tmp_path / "data", 20)
    with ThreadPoolExecutor(16) as pool:
        cached_files = list(
            pool.map(lambda shard: ShardCache(shards).fetch_shard(shard), shards * 4)
        )
    assert len(set(cached_files) - {None}) == 5
    for shard, cached_file in zip(shards * 4, cached_files, strict=True):
        assert (
            cached_file is None or Path(cached_file).read_bytes() == Path(shard.file).read_bytes()
        )


def test_cache_evicts_only_idle_shards_of_other_splits(tmp_path):
    old_shards = write_shards(tmp_path / "old", 6)
    new_shards = write_shards(tmp_path / "new", 3)
    old_cache = ShardCache(old_shards)
    new_cache = ShardCache(new_shards)
    cached_files = [Path(old_cache.fetch_shard(shard)) for shard in old_shards[:5]]
    unrelated_file = old_cache.directory / "notes.txt"
    unrelated_file.write_bytes(bytes(2000))
    assert new_cache.fetch_shard(new_shards[0]) is None

    for hours, file in enumerate([*cached_files[:3], unrelated_file], 1):
        os.utime(file, (0, time.time() - 3600 * hours))
    assert old_cache.fetch_shard(old_shards[5]) is None
    assert old_cache.fetch_shard(old_shards[2])  # updates its mtime, so it is no longer idle
    assert new_cache.fetch_shard(new_shards[0])
    assert [cached_file.exists() for cached_file in cached_files] == [True, False, True, True, True]
    assert new_cache.fetch_shard(new_shards[1])
    assert new_cache.fetch_shard(new_shards[2]) is None
    assert unrelated_file.exists()


def test_cache_downloads_new_shard_version(tmp_path):
    for version in ("1", "2"):
        (shard,) = write_shards(tmp_path / "data", 1, version)
        cached_file = Path(ShardCache([shard]).fetch_shard(shard))
        assert cached_file.read_bytes() == Path(shard.file).read_bytes()


def test_cache_deletes_partial_file_of_killed_download(tmp_path):
    shards = write_shards(tmp_path / "data", 5)
    cache = ShardCache(shards)
    cached_files = [Path(cache.fetch_shard(shard)) for shard in shards]
    partial_file = cached_files[0].rename(cached_files[0].with_suffix(f".{'0' * 32}.partial"))
    assert cache.fetch_shard(shards[0]) == str(cached_files[0])
    assert not partial_file.exists()


@pytest.mark.parametrize(
    ("gigabytes", "free_gigabytes", "expected"),
    [("", 60, 30), ("", 8, 3), ("", 1, 0), ("40", 60, 40), ("500", 60, 55), ("0", 60, 0)],
)
def test_cache_limit_reserves_free_disk_space(monkeypatch, gigabytes, free_gigabytes, expected):
    monkeypatch.setenv("SWIN_JAX_DATA_CACHE_GB", gigabytes)
    disk_usage = SimpleNamespace(total=100e9, free=free_gigabytes * 1e9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk_usage)
    assert ShardCache([]).get_limit() == expected * 1e9


def test_cache_is_disabled_by_unusable_directory(tmp_path):
    (tmp_path / "cache").touch()
    shards = write_shards(tmp_path / "data", 1)
    assert ShardCache(shards).fetch_shard(shards[0]) is None
    assert ShardCache(shards).get_limit() == 0


@pytest.mark.parametrize("gigabytes", ["100GB", "-1", "nan"])
def test_cache_rejects_invalid_limit(monkeypatch, gigabytes):
    monkeypatch.setenv("SWIN_JAX_DATA_CACHE_GB", gigabytes)
    with pytest.raises(UserError, match=f"SWIN_JAX_DATA_CACHE_GB .* not '{gigabytes}'"):
        ShardCache([])


def write_array_record(file, records, options):
    writer = ArrayRecordWriter(str(file), options)
    for record in records:
        writer.write(record)
    writer.close()
    return Shard(str(file), file.stat().st_size, "", len(records), 0, len(records))


@pytest.mark.parametrize(
    ("options", "record_count", "max_record_bytes"),
    [
        ("group_size:1", 40, 200_000),
        ("group_size:1,brotli", 40, 70_000),
        ("group_size:1,snappy", 1, 10),
        ("group_size:7,zstd", 40, 30_000),
        ("group_size:1,transpose", 40, 30_000),
        ("group_size:1,uncompressed,pad_to_block_boundary", 10, 100_000),
        ("group_size:1,uncompressed", 20_000, 10),  # a footer of several blocks
    ],
)
def test_read_by_range_returns_written_record(tmp_path, options, record_count, max_record_bytes):
    rng = np.random.default_rng(0)
    records = [rng.bytes(size) for size in rng.integers(max_record_bytes, size=record_count)]
    shard = write_array_record(tmp_path / "shard", records, options)
    reader = ArrayRecordSource([shard])
    for position in {0, record_count - 1, *rng.permutation(record_count)[:40].tolist()}:
        assert reader.read_by_range(shard, position) == records[position]


def test_read_by_range_never_returns_corrupt_record(tmp_path):
    rng = np.random.default_rng(0)
    records = [rng.bytes(50) for _ in range(3)]
    file = tmp_path / "shard"
    shard = write_array_record(file, records, "group_size:1")
    content = file.read_bytes()
    error_count = 0
    for offset in np.flatnonzero(np.frombuffer(content, np.uint8)):
        file.write_bytes(content[:offset] + bytes([content[offset] ^ 0x21]) + content[offset + 1 :])
        try:
            assert ArrayRecordSource([shard]).read_by_range(shard, 1) == records[1]
        except (UserError, RuntimeError):
            error_count += 1
    assert error_count > 100
