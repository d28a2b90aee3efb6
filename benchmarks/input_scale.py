"""Measures time to first batch and worker memory on a dataset of ImageNet's size.

python benchmarks/input_scale.py --data DIRECTORY    # any directory with JPEGs below it

The datasets consist of links to those JPEGs, or to one shard of them, so the page cache is warm.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from swin_jax.inputs.loader.sampler import ChunkLoader

CLASS_COUNT = 1000
SHARD_COUNT = 1024
START_STEPS = {"first": 0, "second": 0, "step_300000": 300_000}


def find_jpegs(directory: Path) -> list[Path]:
    """Returns up to 1,000 JPEG files below `directory`, and exits if there are none."""
    jpegs = (path for path in directory.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg"))
    files = sorted(file.absolute() for file in itertools.islice(jpegs, 1000))
    if not files:
        sys.exit(f"{directory} contains no JPEG files")
    return files


def write_class_directories(root: Path, files: list[Path], entry_count: int) -> None:
    """Creates `entry_count` symlinks to `files` in `CLASS_COUNT` subdirectories of `root`."""
    for label in range(CLASS_COUNT):
        (root / f"n{label:08}").mkdir(parents=True)
    for index, file in zip(range(entry_count), itertools.cycle(map(str, files))):
        class_name = f"n{index * CLASS_COUNT // entry_count:08}"
        link_path = f"{root}/{class_name}/{class_name}_{index}.JPEG"
        os.symlink(file, link_path)  # noqa: PTH211 (pathlib is slower)


def write_tfds(root: Path, files: list[Path], entry_count: int, file_format: str) -> None:
    """Writes a TFDS dataset whose `SHARD_COUNT` shards are hard links to one file.

    Args:
        root: The data directory. The dataset is written to `root`/many/1.0.0.
        files: The JPEG files, which are repeated as needed.
        entry_count: The number of examples, rounded up to a multiple of `SHARD_COUNT`.
        file_format: "tfrecord" or "array_record".
    """
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorboard.summary.writer.record_writer import RecordWriter

    directory = root / "many" / "1.0.0"
    directory.mkdir(parents=True)
    features = tfds.features.FeaturesDict(
        {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=CLASS_COUNT)}
    )
    first_shard, *other_shards = (
        directory / f"many-train.{file_format}-{index:05}-of-{SHARD_COUNT:05}"
        for index in range(SHARD_COUNT)
    )
    if file_format == "tfrecord":
        writer = RecordWriter(first_shard.open("wb"))
    else:
        writer = ArrayRecordWriter(str(first_shard), "group_size:1")
    shard_length = -(-entry_count // SHARD_COUNT)
    for index, file in zip(range(shard_length), itertools.cycle(files)):
        writer.write(features.serialize_example({"image": file, "label": index % CLASS_COUNT}))
    writer.close()
    for shard in other_shards:
        shard.hardlink_to(first_shard)
    features.save_config(directory)
    split_info = {"name": "train", "shardLengths": [shard_length] * SHARD_COUNT}
    info = {"name": "many", "version": "1.0.0", "fileFormat": file_format, "splits": [split_info]}
    (directory / "dataset_info.json").write_text(json.dumps(info))


def create_train_loader(config: "ConfigDict") -> "ChunkLoader":
    """Opens the training data of the classification `config`, and returns its batch loader."""
    from swin_jax import tasks
    from swin_jax.inputs import sources, splits
    from swin_jax.inputs.loader.sampler import ChunkLoader
    from swin_jax.pretrained.model_spec import ModelSpec
    from swin_jax.tasks.classification.transforms import TrainTransform

    source = sources.open_source(tasks.create_source_request(config))
    dataset, _ = splits.open_training_splits(*source, config.data, config.seed)
    transform = TrainTransform(ModelSpec.from_config(config).preprocessing, config.augment)
    return ChunkLoader(dataset, transform, config.seed, config.batch_size)


def run_pipeline(source: str, start_step: int, extra_batch_count: int) -> None:
    """Prints the first batch's timestamp and the largest worker's peak memory in MB, as JSON.

    The memory is measured after `extra_batch_count` more batches.
    """
    from swin_jax import configs, input_pipeline
    from swin_jax.training.mesh import create_mesh

    config = configs.load("swin_t")
    process = psutil.Process()
    config.data.source = source
    loader = create_train_loader(config)
    steps = range(start_step, start_step + 1000)
    with input_pipeline.create_train_iterator(
        loader, create_mesh(), steps, worker_count=2
    ) as batches:
        next(batches)
        first_batch_time = time.time()
        for _ in range(extra_batch_count):
            next(batches)
        statuses = [Path(f"/proc/{worker.pid}/status").read_text() for worker in process.children()]
    peak_kilobytes = max(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses)
    print(json.dumps([first_batch_time, peak_kilobytes / 1000]))


def measure_startup(source: Path) -> dict[str, float]:
    """Returns the seconds to the first batch for each of `START_STEPS`, each in a new process.

    "worker_megabytes" is the peak worker memory in the first process.
    """
    metrics = {}
    for name, start_step in START_STEPS.items():
        extra_batch_count = 10 if name == "first" else 0
        arguments = f"{str(source)!r}, {start_step}, {extra_batch_count}"
        program = f"from input_scale import run_pipeline; run_pipeline({arguments})"
        command = [sys.executable, "-c", program]
        start_time = time.time()
        output = subprocess.check_output(command, text=True, cwd=Path(__file__).parent)
        first_batch_time, peak_megabytes = json.loads(output.splitlines()[-1])
        metrics[f"{name}_seconds"] = first_batch_time - start_time
        metrics.setdefault("worker_megabytes", peak_megabytes)
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--entries", type=int, default=1_300_000)
    data_formats = ("image_folder", "tfrecord", "array_record")
    parser.add_argument("--formats", nargs="+", choices=data_formats, default=data_formats)
    args = parser.parse_args()
    files = find_jpegs(args.data)

    results = {}
    print(f"{'':<14}{'first, s':>10}{'worker, MB':>12}{'second, s':>11}{'step 300,000, s':>17}")
    for data_format in args.formats:
        with tempfile.TemporaryDirectory() as directory:
            os.environ.update(
                XDG_CACHE_HOME=f"{directory}/cache", NUMBA_CACHE_DIR=f"{directory}/numba"
            )
            source = Path(directory, "data")
            if data_format == "image_folder":
                write_class_directories(source / "train", files, args.entries)
            else:
                write_tfds(source, files, args.entries, data_format)
                source /= "many/1.0.0"
            metrics = measure_startup(source)
        results[data_format] = metrics
        print(
            f"{data_format:<14}{metrics['first_seconds']:10.1f}{metrics['worker_megabytes']:12.0f}"
            f"{metrics['second_seconds']:11.1f}{metrics['step_300000_seconds']:17.1f}",
            flush=True,
        )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
