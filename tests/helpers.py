"""Data, tiny configs and process launchers that several test files use."""

import dataclasses
import functools
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from flax import nnx
from PIL import Image

from swin_jax import configs, models, pretrained, tasks
from swin_jax.inputs import sources, splits
from swin_jax.inputs.loader.sampler import ChunkLoader
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.models import parameters
from swin_jax.pretrained.model_spec import get_architecture
from swin_jax.pretrained.weights import Weights
from swin_jax.tasks.resolve import resolve_config
from swin_jax.training import checkpoints
from swin_jax.training.workdir import Workdir

REPOSITORY_ROOT = Path(__file__).parent.parent
TIMM_SWIN_T = "timm/swin_tiny_patch4_window7_224.ms_in1k"
TRANSFORMERS_SWIN_T = "microsoft/swin-tiny-patch4-window7-224"

# The full recipe (RandAugment, erasing, mixing, drop path) on a model that compiles in seconds.
TINY = {
    "image_size": 16,
    "model.width": 8,
    "model.depths": (2, 1),
    "model.heads": (2, 2),
    "model.window": 4,
    "model.patch": 2,
    "batch_size": 16,
    "learning_rate": 1e-3,
    "steps": 6,
    "log_every": 2,
    "eval_every": 3,
    "checkpoint_every": 3,
}


def create_tiny_config(source="synthetic", **overrides):
    config = configs.load("swin_t")
    config.update_from_flattened_dict(TINY | {"data.source": str(source)} | overrides)
    return config


def create_task(config, class_names, kernels="plain"):
    """Resolves `config`, and returns its `Task`."""
    task_class = tasks.get_definition(config.task).import_task_class()
    return task_class(resolve_config(config), class_names, kernels)


def open_training_splits(config):
    """Returns a new run's training and evaluation datasets, for the targets of any task."""
    source = sources.open_source(tasks.create_source_request(config))
    return splits.open_training_splits(*source, config.data, config.seed)


def create_loader(config, dataset):
    """Returns the `ChunkLoader` of training. `loader((step, rows))` gives those rows of a batch."""
    transform = create_task(config, dataset.class_names).create_train_transform(dataset)
    return ChunkLoader(dataset, transform, config.seed, config.batch_size)


def create_tiny_flags(source, workdir, **overrides):
    settings = TINY | {"data.source": source} | overrides
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return ["--config=swin_t", f"--workdir={workdir}", *flags]


def launch_process(*arguments, devices=1, program="main.py", env=(), **options):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | dict(env)
    command = [sys.executable, program, *arguments]
    return subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=environment, text=True, **options)


def run_main(*arguments, devices=1):
    """Runs main.py, asserts that it exits with code 0, and returns its stdout and stderr."""
    process = launch_process(
        *arguments, devices=devices, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output, _ = process.communicate(timeout=1200)
    assert process.returncode == 0, output
    return output


def read_metric(workdir, name):
    """Returns the (step, value) pairs of the metric `name`, in file order."""
    records = read_json_lines(Path(workdir, "metrics.jsonl"))
    return [(record["step"], record[name]) for record in records if name in record]


def read_deterministic_metrics(workdir):
    """Returns the records of metrics.jsonl without the timing metrics, which vary between runs."""
    records = read_json_lines(Path(workdir, "metrics.jsonl"))
    timing_keys = ("train/images_per_second", "train/input_wait", "train/share_of_peak")
    return [{k: v for k, v in record.items() if k not in timing_keys} for record in records]


def read_checkpoint_bytes(workdir, step=None):
    """Returns the bytes of each params, EMA and optimizer array at `step` (default: the latest)."""
    run = Workdir(workdir)
    items = checkpoints.read_checkpoint(run, step or max(run.list_checkpoint_steps()))
    return {(item, name): array.tobytes() for item in items for name, array in items[item].items()}


@functools.cache
def _load_sample_photos():
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def generate_photos(count, seed=0, size_range=(24, 64)):
    """Yields `count` random crops of scikit-learn's two sample photos."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        photo = _load_sample_photos()[index % 2]
        width, height = rng.integers(*size_range, size=2)
        left = rng.integers(photo.width - width)
        top = rng.integers(photo.height - height)
        yield photo.crop(tuple(map(int, (left, top, left + width, top + height))))


def write_image_directory(directory, class_names, count, **options):
    for index, photo in enumerate(generate_photos(count, **options)):
        class_directory = directory / class_names[index % len(class_names)]
        class_directory.mkdir(parents=True, exist_ok=True)
        photo.save(class_directory / f"{index:04}.jpg")


def write_tfds(
    data_dir, dataset, class_names, counts, shard_count=1, keys=("image", "label"), **options
):
    """Writes a dataset with TFDS's own writer and returns its directory.

    `counts` maps each split to its image count. Labels cycle through `class_names`. A negative
    count produces that many unlabelled images.
    """
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name = dataset
        VERSION = tfds.core.Version("5.1.0")

        def _info(self):
            features = {
                keys[0]: tfds.features.Image(encoding_format="jpeg"),
                keys[1]: tfds.features.ClassLabel(names=list(class_names)),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(count) for split, count in counts.items()}

        def _generate_examples(self, count):
            for index, photo in enumerate(generate_photos(abs(count), **options)):
                file = io.BytesIO()
                photo.save(file, "JPEG")
                file.seek(0)
                yield index, {keys[0]: file, keys[1]: index % len(class_names) if count > 0 else -1}

    builder = Builder(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shard_count)
    )
    return Path(builder.data_dir)


def convert_to_tfrecord(directory):
    """Converts a prepared dataset to TFRecord, TFDS's default format, with TensorBoard's writer."""
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorboard.summary.writer.record_writer import RecordWriter

    for shard in list(directory.glob("*.array_record-*")):
        with shard.with_name(shard.name.replace("array_record", "tfrecord")).open("wb") as file:
            for record in ArrayRecordReader(str(shard)).read_all():
                RecordWriter(file).write(record)
        shard.unlink()
    info_file = directory / "dataset_info.json"
    info_file.write_text(json.dumps(json.loads(info_file.read_text()) | {"fileFormat": "tfrecord"}))
    return directory


def create_random_params(abstract_params, seed=0):
    """Returns random parameters, including norms and biases, so that each affects the output."""
    rng = np.random.default_rng(seed)
    return {
        name: (name.endswith(("scale", "_var")) + rng.normal(0, 0.2, value.shape)).astype("float32")
        for name, value in abstract_params.items()
    }


def build_random_model(create_model):
    graph, abstract_params = parameters.split_model(nnx.eval_shape(create_model))
    return parameters.merge_model(graph, create_random_params(abstract_params))


def create_small_model(**overrides):
    options = {"width": 8, "depths": (2, 2, 2, 2), "heads": (1, 2, 4, 4)} | overrides
    return build_random_model(lambda: models.create("swin_t", 5, **options))


def create_random_weights(class_names=("ant", "bee", "cat"), preprocessing=None, **overrides):
    """Returns random `Weights` for the `TINY` architecture with `overrides` applied."""
    architecture = dataclasses.replace(get_architecture(create_tiny_config()), drop_path=0.0)
    architecture = dataclasses.replace(architecture, **overrides)
    head = models.ClassifierSpec()
    params = create_random_params(
        parameters.create_abstract_model(architecture, head, len(class_names))[1]
    )
    preprocessing = preprocessing or Preprocessing(architecture.image_size)
    return Weights("random", architecture, params, tuple(class_names), preprocessing, head)


def export_random_weights(directory, layout="timm", **options):
    pretrained.export(create_random_weights(**options), layout, directory)
    return directory


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def compute_relative_error(actual, expected):
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
