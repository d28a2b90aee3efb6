"""1,024 shards in a bucket with 30 ms of latency, read by a worker process through the cache."""

import contextlib
import errno
import os
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest

from helpers import convert_to_tfrecord, write_tfds
from swin_jax.errors import UserError
from swin_jax.inputs.loader.workers import WorkerPool
from swin_jax.inputs.sources import tfds

SHARD_COUNT = 1024
IMAGE_COUNT = 2 * SHARD_COUNT
SHUFFLED_INDICES = np.random.default_rng(0).permutation(IMAGE_COUNT).tolist()
BUCKET_DIRECTORY = "gs://bucket/pets"


@pytest.fixture(scope="module")
def array_record_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("tfds")
    return write_tfds(root, "pets", ["dog", "cat"], {"train": IMAGE_COUNT}, shard_count=SHARD_COUNT)


@pytest.fixture(scope="module", params=["array_record", "tfrecord"])
def directory(request, array_record_directory, tmp_path_factory):
    if request.param == "array_record":
        return array_record_directory
    return convert_to_tfrecord(
        shutil.copytree(array_record_directory, tmp_path_factory.mktemp("tf") / "1")
    )


def read_examples(dataset, indices):
    """Returns (checksum, label) pairs, read with 32 threads as in evaluation (4x a worker's)."""

    def read_example(index):
        image, label = dataset.read(index)
        return zlib.crc32(image.decode_pixels().tobytes()), label

    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(read_example, indices))


class BucketReader:
    """Runs in a worker process, whose clients are configured for the stub at startup."""

    def __call__(self, request):
        method, *arguments = request
        return getattr(self, method)(*arguments)

    def open_split(self, limit_bytes=None):
        os.environ["SWIN_JAX_DATA_CACHE_GB"] = "" if limit_bytes is None else str(limit_bytes / 1e9)
        self.dataset = tfds.open_split(tfds.find_builder(BUCKET_DIRECTORY, None), "train")

    def read_indices(self, indices):
        return read_examples(self.dataset, indices)

    def read_with_full_disk(self, indices):
        with mock.patch("os.posix_fallocate", side_effect=OSError(errno.ENOSPC, "disk full")):
            return self.read_indices(indices)

    def count_connections(self):
        """The client keeps connections open for reuse, so this is the recent maximum."""
        return len(psutil.Process().net_connections("tcp"))


@pytest.fixture
def call_worker(gcs, directory):
    gcs.upload_directory(directory, "pets")
    gcs.latency_seconds = 0.03
    with contextlib.closing(WorkerPool(BucketReader(), 1)) as worker:
        yield lambda *request: worker(request)


def list_cached_files(tmp_path):
    return [file for file in (tmp_path / "data-cache" / "shards").iterdir() if file.is_file()]


def test_shard_cache_bounds_requests_and_returns_same_examples_after_failures(
    gcs, directory, call_worker, tmp_path
):
    expected = read_examples(
        tfds.open_split(tfds.find_builder(str(directory), None), "train"), SHUFFLED_INDICES
    )
    call_worker("open_split")
    assert call_worker("read_indices", SHUFFLED_INDICES) == expected
    assert 0 < call_worker("count_connections") <= 16
    assert gcs.request_count < SHARD_COUNT + 50  # each shard was downloaded once
    assert len(list_cached_files(tmp_path)) == SHARD_COUNT

    gcs.request_count = 0
    assert call_worker("read_indices", SHUFFLED_INDICES) == expected
    assert gcs.request_count == 0

    for file in list_cached_files(tmp_path)[:20]:  # simulates corruption after a power failure
        file.write_bytes(bytes(file.stat().st_size))
    for file in list_cached_files(tmp_path)[20:40]:
        os.truncate(file, 100)
    assert call_worker("read_indices", SHUFFLED_INDICES) == expected

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call_worker, "read_indices", SHUFFLED_INDICES[:600])
        for _ in range(10):
            shutil.rmtree(tmp_path / "data-cache", ignore_errors=True)
            with contextlib.suppress(TimeoutError):
                future.result(timeout=0.1)
        assert future.result() == expected[:600]

    call_worker("open_split")
    shutil.rmtree(tmp_path / "data-cache")
    assert call_worker("read_with_full_disk", SHUFFLED_INDICES[:300]) == expected[:300]
    assert list_cached_files(tmp_path) == []

    limit_bytes = sum(file.stat().st_size for file in directory.glob("*-of-*")) // 4
    call_worker("open_split", limit_bytes)
    assert call_worker("read_indices", SHUFFLED_INDICES) == expected
    assert 0 < call_worker("count_connections") <= 16
    cached_files = list_cached_files(tmp_path)
    assert 0.9 < sum(file.stat().st_size for file in cached_files) / limit_bytes <= 1
    gcs.request_count = 0
    assert call_worker("read_indices", SHUFFLED_INDICES) == expected
    assert gcs.request_count <= IMAGE_COUNT - 2 * len(cached_files)  # one for each uncached image
    assert sorted(list_cached_files(tmp_path)) == sorted(cached_files)

    (name,) = (name for name in gcs.objects if "-00007-of-" in name)
    gcs.put_object(name, gcs.objects[name][0][:-100])
    with pytest.raises(UserError, match=name):  # noqa: PT012 (the formats fail in different calls)
        call_worker("open_split", 1e9)
        call_worker("read_indices", range(14, 16))
