"""Reads TensorFlow Datasets (ArrayRecord or TFRecord) without TensorFlow or network access."""

import contextlib
import os
import shlex
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.proto import tf_example_pb2

from swin_jax import storage
from swin_jax.errors import UnreadableImageError, UserError, format_name_list
from swin_jax.inputs import prepare_imagenet, prepare_tfds
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.file_list import hash_text
from swin_jax.inputs.sources.tfds.arrayrecord import ArrayRecordSource
from swin_jax.inputs.sources.tfds.shard_cache import Shard
from swin_jax.inputs.sources.tfds.tfrecord import TfRecordSource
from swin_jax.logging_setup import get_logger

logger = get_logger(__name__)

# By file format, in order of preference.
_SOURCE_CLASSES = {"array_record": ArrayRecordSource, "tfrecord": TfRecordSource}


def find_builder(source: str, data_dir: str | None) -> Any:
    """Returns the tfds builder of a prepared dataset.

    Args:
        source: A dataset name, or the directory that contains its dataset_info.json.
        data_dir: The directory in which a name is looked up. None selects the tfds default.
    """
    data_dir = os.path.expanduser(data_dir or tfds.core.constants.get_default_data_dir())  # noqa: PTH111 (Path mangles gs://)
    try:
        if (storage.parse_path(source) / "dataset_info.json").exists():
            return tfds.builder_from_directory(
                str(storage.resolve_path(storage.parse_path(source)))
            )
        # Unlike tfds.builder, this never queries Google's public bucket for a missing dataset.
        return read_only_builder.builder_from_files(source, data_dir=data_dir)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        if "Cannot restore" in str(error):  # for example, a dataset prepared by tfds 3
            raise UserError(f"tfds cannot open {source}: {error}") from error
        raise UserError(_describe_missing_dataset(source, data_dir)) from error


def open_split(builder: Any, split: str) -> Dataset:
    """Returns the examples of `builder` in `split`, a tfds split such as "train[:80%]"."""
    full_name = builder.info.full_name
    dataset_name = f"{full_name}:{split}"
    image_key, label_key = _select_feature_keys(builder)
    file_format, shards = _list_shards(builder, split, dataset_name)
    records = _SOURCE_CLASSES[file_format](shards)
    if records.cache:
        logger.info(f"{dataset_name}: {records.describe_cache()}")

    def read_example(index: int) -> tuple[LazyImage, int]:
        features = _parse_features(records[index])
        label = features[label_key].int64_list.value[0]
        if label < 0:
            raise UserError(f"{dataset_name} has no labels: select another split")
        encoded_image = features[image_key].bytes_list.value[0]
        return LazyImage(encoded_image, f"{index} of {dataset_name}"), label

    def hash_positions() -> np.ndarray:
        """Returns one key per image from its shard and position: prepared data is immutable."""
        keys = []
        for shard in shards:
            stem = shard.file.rpartition("/")[2].replace(file_format, "")
            positions = np.arange(shard.skip, shard.skip + shard.take, dtype=np.uint64)
            keys.append(np.uint64(hash_text(f"{full_name}/{stem}")) + positions)
        return np.concatenate(keys)

    class_names = tuple(builder.info.features[label_key].names)
    dataset = Dataset(
        dataset_name, len(records), class_names, read_example, hash_contents=hash_positions
    )
    with contextlib.suppress(UnreadableImageError):
        read_example(0)  # rejects an unlabeled split before training instead of after an epoch
    return dataset


def _parse_features(record: bytes) -> Any:
    """Returns the features of a serialized `tf.train.Example`.

    Unpickling this module-level function imports tfds before a worker starts its threads. That
    order is required, because tfds makes the imports of every thread lazy while it loads.
    """
    return tf_example_pb2.Example.FromString(record).features.feature


def _select_feature_keys(builder: Any) -> tuple[str, str]:
    """Returns the image key and the label key.

    Tries `supervised_keys`, then ("image", "label"), then the only features of those two types.
    """
    features = builder.info.features
    features = dict(features) if isinstance(features, tfds.features.FeaturesDict) else {}
    image_keys, label_keys = (
        [key for key, feature in features.items() if isinstance(feature, feature_type)]
        for feature_type in (tfds.features.Image, tfds.features.ClassLabel)
    )
    supervised_keys = builder.info.supervised_keys or ()
    for keys in (supervised_keys, ("image", "label"), (*image_keys, *label_keys)):
        if len(keys) == 2 and keys[0] in image_keys and keys[1] in label_keys:
            return keys[0], keys[1]
    raise UserError(f"{builder.name} must have one Image feature and one ClassLabel feature")


def _list_shards(builder: Any, split: str, dataset_name: str) -> tuple[str, list[Shard]]:
    """Returns the file format to read, and the files and record ranges of `split`."""
    stored_formats = [entry.value for entry in builder.info.available_file_formats()]
    file_format = next(
        (name for name in _SOURCE_CLASSES if name in (stored_formats or ["tfrecord"])), None
    )
    if not file_format:
        raise UserError(
            f"{builder.data_dir} has file format {stored_formats[0]};"
            " expected ArrayRecord or TFRecord"
        )
    try:
        builder.info.set_file_format(file_format, override=True, override_if_initialized=True)
        instructions = builder.info.splits[split].file_instructions
    except (ValueError, KeyError, AssertionError) as error:
        raise UserError(f"cannot open {dataset_name}: {error}") from error
    file_names = [instruction.filename.rpartition("/")[2] for instruction in instructions]
    file_versions = storage.list_file_versions(storage.parse_path(builder.data_dir))
    if missing_files := set(file_names) - file_versions.keys():
        raise UserError(f"{builder.data_dir} is missing {format_name_list(missing_files)}")
    if not instructions:
        raise UserError(f"{dataset_name} contains no images")
    return file_format, [
        Shard(
            str(instruction.filename),
            *file_versions[file_name],
            instruction.examples_in_shard,
            instruction.skip,
            instruction.take,
        )
        for instruction, file_name in zip(instructions, file_names, strict=True)
    ]


def _describe_missing_dataset(source: str, data_dir: str) -> str:
    """Returns an error message with the command that prepares `source` in `data_dir`."""
    tfds_dir_flag = f"--tfds_dir={shlex.quote(data_dir)}"
    if source.partition(":")[0] == "imagenet2012":
        archive_names = " and ".join(prepare_imagenet.ARCHIVE_NAMES)
        return (
            f"ImageNet is not prepared in {data_dir}. Download {archive_names}"
            " from https://image-net.org/download-images into a DIRECTORY, then run `pip install"
            f" tensorflow && {prepare_imagenet.COMMAND} DIRECTORY {tfds_dir_flag}`."
            " Or set --config.data.source to a directory that contains train/ and val/, or to"
            " synthetic to run the config without data."
        )
    return (
        f"data.source {source!r} is neither a directory nor a tfds dataset prepared in {data_dir}."
        f" If it is in the tfds catalog, run `pip install tensorflow && {prepare_tfds.COMMAND}"
        f" {shlex.quote(source)} {tfds_dir_flag}`"
    )
