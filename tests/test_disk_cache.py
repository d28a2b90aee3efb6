"""Tests the size limit, the eviction and the failure modes of `DiskCache`."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from swin_jax.disk_cache import DiskCache


def list_entries(directory):
    return [path for path in directory.glob("*/*") if path.name != "lock"]


def test_least_recently_used_entry_is_evicted(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=250)
    for key in "ab":
        cache.write_value(key, key.encode() * 100)
    for path in list_entries(tmp_path):
        os.utime(path, (0, 0))
    assert cache.read_value("a") == b"a" * 100
    cache.write_value("c", b"c" * 100)
    assert [key for key in "abc" if cache.read_value(key)] == ["a", "c"]


@pytest.mark.parametrize(("min_idle_seconds", "size"), [(3600, 100), (0, 200)])
def test_value_that_cannot_fit_evicts_nothing(tmp_path, min_idle_seconds, size):
    cache = DiskCache(tmp_path, 150, min_idle_seconds=min_idle_seconds)
    cache.write_value("old", bytes(100))
    cache.write_value("new", bytes(size))
    assert cache.read_value("old") == bytes(100)
    assert cache.read_value("new") is None


def test_concurrent_writers_stay_within_the_limit_and_read_no_partial_value(tmp_path):
    cache = DiskCache(tmp_path / "cache", 200_000, partition_count=4)

    def use_key(number):
        expected = bytes([number]) * (100 * number + 1)
        cache.write_value(str(number), expected)
        assert cache.read_value(str(number)) in (None, expected)

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(use_key, np.random.default_rng(0).integers(100, size=300).tolist()))
    assert 100_000 < sum(path.stat().st_size for path in list_entries(cache.directory)) <= 200_000
    assert stat.S_IMODE(cache.directory.stat().st_mode) == 0o700


@pytest.mark.parametrize("corrupt", [lambda x: x[:-1], lambda x: x[:-1] + b"!", lambda x: b""])
def test_corrupt_entry_is_a_miss_and_can_be_rewritten(tmp_path, corrupt):
    cache = DiskCache(tmp_path, 1000)
    cache.write_value("key", b"value")
    (path,) = list_entries(tmp_path)
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.read_value("key") is None
    cache.write_value("key", b"value")
    assert cache.read_value("key") == b"value"


def test_unusable_directory_only_causes_misses(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache", 1000)
    cache.write_value("key", b"value")
    assert cache.read_value("key") is None
