"""Tests for reading tfds datasets in the ArrayRecord and TFRecord formats."""

import json
import shutil
import sys

import numpy as np
import pytest

from helpers import convert_to_tfrecord, create_tiny_config, generate_photos, write_tfds
from swin_jax import tasks
from swin_jax.disk_cache import get_cache_directory
from swin_jax.errors import UnreadableImageError, UserError
from swin_jax.inputs import sources
from swin_jax.inputs.loader.workers import WorkerPool
from swin_jax.inputs.sources.tfds import tfrecord


@pytest.fixture(scope="module")
def array_record_directory(tmp_path_factory):
    split_sizes = {"train": 20, "test": 3, "secret": -3}
    return write_tfds(
        tmp_path_factory.mktemp("tfds"), "pets", ["dog", "cat"], split_sizes, shard_count=3
    )


@pytest.fixture
def tfrecord_directory(array_record_directory, tmp_path):
    return convert_to_tfrecord(shutil.copytree(array_record_directory, tmp_path / "pets" / "5.1.0"))


@pytest.fixture(params=["array_record", "tfrecord"])
def dataset_directory(request, array_record_directory, tmp_path):
    directory = shutil.copytree(array_record_directory, tmp_path / "pets" / "5.1.0")
    return directory if request.param == "array_record" else convert_to_tfrecord(directory)


def open_dataset(directory, split="train"):
    request = tasks.create_source_request(create_tiny_config(directory))
    return sources.open_source(request).open_split(split)


def read_examples(dataset):
    examples = map(dataset.read, range(dataset.size))
    return [(image.decode_pixels().tobytes(), label) for image, label in examples]


def test_dataset_opens_by_name_and_by_directory(dataset_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = create_tiny_config("pets", **{"data.tfds_dir": "~"})
    train_dataset, eval_dataset = sources.training_splits(config)
    assert (train_dataset.size, train_dataset.class_names) == (20, ("dog", "cat"))
    actual = {(image.size, label) for image, label in map(eval_dataset.read, range(3))}
    assert actual == {(photo.size, index % 2) for index, photo in enumerate(generate_photos(3))}
    assert read_examples(open_dataset(dataset_directory)) == read_examples(train_dataset)
    with pytest.raises(UserError, match="dev"):
        open_dataset(dataset_directory, "dev")
    with pytest.raises(UserError, match="secret has no labels"):
        open_dataset(dataset_directory, "secret")


@pytest.mark.parametrize("split", ["train", "train[3:17]", "train[80%:]+test"])
def test_examples_match_tfds_in_each_file_format(array_record_directory, dataset_directory, split):
    import tensorflow_datasets as tfds

    expected = list(tfds.builder_from_directory(array_record_directory).as_data_source(split))
    dataset = open_dataset(dataset_directory, split)
    assert dataset.size == len(expected)
    for index, example in enumerate(expected):
        image, label = dataset.read(index)
        np.testing.assert_allclose(np.int32(image.image()), example["image"], atol=0)
        assert label == example["label"]


def test_worker_reads_same_examples_as_parent(dataset_directory):
    dataset = open_dataset(dataset_directory)
    workers = WorkerPool(lambda index: dataset.read(index)[0].decode_pixels().tobytes(), 1)
    actual = [workers(index) for index in range(20)]
    assert actual == [pixels for pixels, _ in read_examples(dataset)]
    workers.close()


def test_dataset_opens_with_custom_feature_keys(tmp_path):
    dataset_directory = write_tfds(
        tmp_path, "pets", ["dog", "cat"], {"train": 4}, keys=("photo", "species")
    )
    examples = read_examples(open_dataset(dataset_directory))
    assert sorted(label for _, label in examples) == [0, 0, 1, 1]


def test_dataset_without_file_format_defaults_to_tfrecord(tfrecord_directory):
    expected = read_examples(open_dataset(tfrecord_directory))
    info_file = tfrecord_directory / "dataset_info.json"
    info = json.loads(info_file.read_text())
    info.pop("fileFormat", None)
    info_file.write_text(json.dumps(info))
    assert read_examples(open_dataset(tfrecord_directory)) == expected


def test_tfrecord_index_is_cached_and_rebuilt_when_stale_or_corrupt(
    tfrecord_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    original_files = set(tfrecord_directory.iterdir())
    original_scan_shards = tfrecord._scan_shards
    scanned_shards = []

    def record_scan(shards, cache):
        scanned_shards.extend(shards)
        return original_scan_shards(shards, cache)

    monkeypatch.setattr(tfrecord, "_scan_shards", record_scan)
    expected = read_examples(open_dataset(tfrecord_directory))
    assert (read_examples(open_dataset(tfrecord_directory)), len(scanned_shards)) == (expected, 3)
    (index_file,) = get_cache_directory().rglob("*.npz")
    index_file.write_bytes(index_file.read_bytes()[:-30])
    assert (read_examples(open_dataset(tfrecord_directory)), len(scanned_shards)) == (expected, 6)
    next(tfrecord_directory.glob("*train*00001-*")).touch()
    assert (read_examples(open_dataset(tfrecord_directory)), len(scanned_shards)) == (expected, 9)
    monkeypatch.setenv("XDG_CACHE_HOME", str(index_file))  # not a directory, so not writable
    assert read_examples(open_dataset(tfrecord_directory)) == expected
    assert set(tfrecord_directory.iterdir()) == original_files


def test_error_names_truncated_or_missing_shard(dataset_directory):
    shard = next(dataset_directory.glob("*train*00000-*"))
    shard.write_bytes(shard.read_bytes()[:2000])
    with pytest.raises(UserError, match=shard.name):
        open_dataset(dataset_directory)
    shard.unlink()
    with pytest.raises(UserError, match=f"is missing '{shard.name}'"):
        open_dataset(dataset_directory)


def test_corrupt_byte_makes_only_its_record_unreadable(tfrecord_directory):
    shard = next(tfrecord_directory.glob("*train*00000-*"))
    content = bytearray(shard.read_bytes())
    content[700] ^= 1
    shard.write_bytes(content)
    dataset = open_dataset(tfrecord_directory)
    with pytest.raises(UnreadableImageError, match=f"{shard.name}: record checksum mismatch"):
        dataset.read(0)
    assert all(dataset.read(index)[0].size for index in range(1, 20))


def test_worker_imports_tfds_before_first_read(tfrecord_directory):
    dataset = open_dataset(tfrecord_directory)
    workers = WorkerPool(lambda _: dataset.size and "tensorflow_datasets" in sys.modules, 1)
    assert workers(None) is True
    workers.close()


def test_worker_propagates_unpicklable_error():
    def raise_local_error(_):
        class LocalError(Exception):
            pass

        raise LocalError("the cause")

    workers = WorkerPool(raise_local_error, 1)
    with pytest.raises(RuntimeError, match="LocalError: the cause"):
        workers(None)
    workers.close()
