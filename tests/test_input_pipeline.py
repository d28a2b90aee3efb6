"""Tests for the training and evaluation iterators, input workers and on-device augmentation."""

import os
import resource
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from helpers import create_loader, create_tiny_config, write_tfds
from swin_jax import input_pipeline
from swin_jax.errors import UserError
from swin_jax.inputs import host, sources
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader import sampler
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.inputs.transforms import on_device, random_boxes
from swin_jax.tasks.classification.transforms import sample_mix_parameters
from swin_jax.training.mesh import create_mesh


def create_indexed_dataset(size):
    """Returns a dataset in which each image's label is its index."""
    names = tuple(map(str, range(size)))
    return Dataset("numbered", size, names, lambda i: (LazyImage(Image.new("RGB", (20, 20), i)), i))


def create_rng_keys(count):
    return jax.random.split(jax.random.key(0), count)


def collect_batches(config, dataset, steps):
    mesh = create_mesh(config.batch_size)
    loader = create_loader(config, dataset)
    with input_pipeline.create_train_iterator(loader, mesh, steps, config.data.workers) as iterator:
        return list(iterator)


def create_custom_iterator(dataset, transform, steps, worker_count=None):
    loader = sampler.ChunkLoader(dataset, transform, seed=0, batch_size=16)
    return input_pipeline.create_train_iterator(loader, create_mesh(), steps, worker_count)


def test_each_epoch_is_a_new_permutation():
    labels = [
        batch["label"]
        for batch in collect_batches(create_tiny_config(), create_indexed_dataset(100), range(18))
    ]
    epochs = np.reshape(labels, (3, 96))
    assert all(len(set(epoch)) == 96 for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert len(np.unique(epochs)) == 100  # the dropped remainder differs between epochs
    assert (
        collect_batches(create_tiny_config(seed=1), create_indexed_dataset(100), range(1))[0][
            "label"
        ]
        != labels[0]
    ).any()


def test_epoch_permutation_decorrelates_neighbors_and_seeds():
    permutation = sampler.get_epoch_permutation(0, 1, 65_537)
    assert len(set(permutation)) == 65_537
    assert (permutation[0:-1:2] // 32_768 == permutation[1::2] // 32_768).mean() == pytest.approx(
        0.5, abs=0.02
    )
    assert (permutation != sampler.get_epoch_permutation(1, 0, 65_537)).any()


def test_iterator_reads_more_shards_than_open_file_limit(tmp_path):
    dataset_directory = write_tfds(
        tmp_path, "pets", ["dog", "cat"], {"train": 320}, shard_count=320
    )
    config = create_tiny_config(dataset_directory)
    dataset, _ = sources.training_splits(config)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(collect_batches(config, dataset, range(20))) == 20
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_batches_are_independent_of_start_step_and_worker_count(photo_directory):
    config = create_tiny_config(photo_directory, batch_size=40)  # one full and one partial chunk
    dataset, _ = sources.training_splits(config)
    expected = collect_batches(config, dataset, range(7))[2:]
    config.data.workers = 2
    actual = collect_batches(config, dataset, range(2, 7))
    np.testing.assert_equal(jax.device_get(actual), jax.device_get(expected))
    assert actual[0]["image"].dtype == np.uint8
    assert [shard.data.shape[0] for shard in actual[0]["image"].addressable_shards] == [5] * 8


def test_iterator_skips_to_start_step_without_reading():
    read_indices = []
    dataset = create_indexed_dataset(1000)

    def read_and_record(index):
        read_indices.append(index)
        return dataset.read(index)

    recording_dataset = Dataset("counting", 1000, dataset.class_names, read_and_record)
    (batch,) = collect_batches(create_tiny_config(), recording_dataset, range(300_000, 300_001))
    assert read_indices == batch["label"].tolist()


@pytest.mark.parametrize("is_busy", [True, False])
def test_killed_worker_raises_and_stops_other_workers(is_busy):
    def create_example(image, label, context):
        if is_busy and context.step > 0:
            time.sleep(1000)
        return {"worker": np.int32(os.getpid())}

    iterator = create_custom_iterator(
        create_indexed_dataset(99), create_example, range(99), worker_count=2
    )
    next(iterator)
    processes = [worker.process for worker in iterator.workers._workers]
    processes[1].kill()
    if is_busy:  # either worker may be producing the pending batch
        processes[0].kill()
    with iterator, pytest.raises(UserError, match=r"an input worker died \(Killed\)"):
        list(iterator)
    assert all(process.poll() is not None for process in processes)


def test_workers_are_single_threaded_without_jax_and_propagate_tracebacks(photo_directory):
    config = create_tiny_config(photo_directory)
    dataset, _ = sources.training_splits(config)
    transform = create_loader(config, dataset).transform

    def create_example(image, label, context):
        transform(image, label, context)
        if context.step == 2:
            raise ZeroDivisionError
        return {"threads": len([*Path("/proc/self/task").iterdir()]), "jax": "jax" in sys.modules}

    with create_custom_iterator(dataset, create_example, range(1, 3), worker_count=1) as iterator:
        batch = next(iterator)
        assert (batch["threads"].max(), batch["jax"].any()) == (1, False)
        with pytest.raises(ZeroDivisionError, match="in create_example"):
            next(iterator)


@pytest.mark.parametrize(
    ("cpu_count", "memory_gb", "process_count", "expected"),
    [(2, 12, 1, 2), (16, 128, 1, 15), (96, 1000, 8, 11), (64, 16, 1, 16), (2, 12, 8, 1)],
)
def test_max_worker_count_depends_on_cpus_and_memory(
    monkeypatch, cpu_count, memory_gb, process_count, expected
):
    monkeypatch.setattr(host, "get_cpu_count", lambda: cpu_count)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": memory_gb, "SC_PAGE_SIZE": 2**30}.get)
    assert host.get_max_worker_count(process_count) == expected


@pytest.mark.parametrize("busy_seconds", [0, 0.3, 100])
def test_idle_seconds_exclude_device_busy_time(busy_seconds):
    def create_slow_example(image, label, context):
        if context.step == 1 and context.row == 0:
            time.sleep(0.6)
        return {"row": np.int32(context.row)}

    class FakeStepOutput:
        def is_ready(self):
            return time.perf_counter() > start_time + busy_seconds

    with create_custom_iterator(
        create_indexed_dataset(99), create_slow_example, range(2)
    ) as iterator:
        next(iterator)
        start_time = time.perf_counter()
        iterator.track_step_output(FakeStepOutput())
        next(iterator)
        wait_seconds = time.perf_counter() - start_time
        assert iterator.pop_idle_seconds() == pytest.approx(
            max(wait_seconds - busy_seconds, 0), abs=0.15
        )
        assert iterator.pop_idle_seconds() == 0


def test_mix_parameters_are_sampled_per_128_examples():
    mix_parameters = []
    for batch in collect_batches(
        create_tiny_config(batch_size=256), create_indexed_dataset(256), range(3)
    ):
        groups = np.column_stack([batch["mix_blend"], batch["mix_box"]]).reshape(2, 128, 5)
        assert (groups == groups[:, :1]).all()
        mix_parameters += map(tuple, groups[:, 0])
    assert len(set(mix_parameters)) == 6


@pytest.mark.parametrize("size", [1, 16, 101])
def test_eval_iterator_yields_each_example_once(size):
    dataset = create_indexed_dataset(size)

    def load_example(index):
        image, label = dataset.read(index)
        return {"image": Preprocessing(16).resize_image(image), "label": np.int32(label)}

    padding_example = {"image": np.zeros((16, 16, 3), np.uint8), "label": np.int32(0)}
    iterator = input_pipeline.create_eval_iterator(
        load_example, padding_example, size, create_mesh(), max_batch_size=12
    )
    labels = np.concatenate(
        [batch["label"][batch["is_valid"]] for batch in jax.device_get(list(iterator))]
    )
    assert labels.tolist() == list(range(size))


def test_mixed_targets_match_pixel_fractions():
    rng = np.random.default_rng(0)
    mix_parameters = [sample_mix_parameters(rng, 32, 0.8, 1.0) for _ in range(50)]
    batch = {
        "image": np.tile(np.uint8([0, 255])[:, None, None, None], (50, 32, 32, 3)),
        "label": np.tile([0, 1], 50),
        "mix_blend": np.repeat(np.float32([blend for blend, _ in mix_parameters]), 2),
        "mix_box": np.repeat(np.int32([box for _, box in mix_parameters]), 2, axis=0),
    }
    images, targets = on_device.augment_batch(batch, Preprocessing(), 2, create_rng_keys(100))
    white_fraction = np.asarray(images)[..., 0].mean(axis=(1, 2)) * 0.229 + 0.485
    np.testing.assert_allclose(targets[:, 1], white_fraction, atol=1e-4)
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(targets[::2], targets[1::2, ::-1], atol=1e-6)
    assert np.ptp(white_fraction[::2]) > 0.8


def test_random_erasing_fills_only_box_with_unit_noise():
    pixels = np.full((2, 64, 64, 3), 200, np.uint8)
    batch = {
        "image": pixels,
        "label": np.zeros(2, int),
        "erase_box": np.int32([(4, 10, 60, 50), random_boxes.EMPTY_BOX]),
    }
    images = np.asarray(on_device.augment_batch(batch, Preprocessing(), 2, create_rng_keys(2))[0])
    erased_mask = np.zeros(pixels.shape, bool)
    erased_mask[0, 10:50, 4:60] = True
    np.testing.assert_array_equal(
        images != on_device.normalize_images(pixels, Preprocessing()), erased_mask
    )
    assert (images[erased_mask].mean(), images[erased_mask].std()) == pytest.approx(
        (0, 1), abs=0.05
    )


def test_crop_box_is_within_image_bounds():
    rng = np.random.default_rng(0)
    for width, height in np.exp(rng.uniform(0, 8, (500, 2))).astype(int).tolist():
        left, top, right, bottom = random_boxes.sample_crop_box(rng, width, height, 0.08)
        assert 0 <= left < right <= width
        assert 0 <= top < bottom <= height
