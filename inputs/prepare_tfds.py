"""Prepares a dataset from the TFDS catalog as ArrayRecord files, locally or in a GCS bucket."""

import argparse
import hashlib
import importlib.util
import shutil
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from swin_jax import storage
from swin_jax.errors import UserError
from swin_jax.progress import report_progress

COMMAND = "python -m swin_jax.inputs.prepare_tfds"
_INFO_FILE = "dataset_info.json"  # TFDS treats a directory with this file as a complete dataset
_UPLOAD_THREADS = 8


def prepare_dataset(
    name: str, tfds_dir: str | None, staging_dir: Path, manual_dir: Path | None = None
) -> None:
    """Generates a dataset unless it is already prepared, and prints the size of each split.

    Args:
        name: The name of the dataset in the TFDS catalog.
        tfds_dir: The destination, a local directory or a gs:// path. None selects TFDS's default.
        staging_dir: Where a dataset for a bucket is generated before it is uploaded, because
            ArrayRecord writes only local files.
        manual_dir: The directory with the files that TFDS cannot download.
    """
    if not importlib.util.find_spec("tensorflow"):
        raise UserError("preparing a dataset requires TensorFlow: pip install tensorflow")
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # nothing is needed from TFDS's public bucket

    def generate_dataset(data_dir: str | Path) -> Any:
        builder = tfds.builder(name, data_dir=data_dir)
        if not builder.is_prepared():
            download_config = tfds.download.DownloadConfig(manual_dir=manual_dir)
            builder.download_and_prepare(
                download_config=download_config, file_format="array_record"
            )
        return builder

    tfds_dir = tfds_dir or tfds.core.constants.get_default_data_dir()
    try:
        if storage.is_gcs_path(tfds_dir):
            # The name is a hash of the destination, so that a rerun reuses the generated files.
            digest = hashlib.sha256(f"{name} {tfds_dir}".encode()).hexdigest()[:8]
            staging_dir = staging_dir.expanduser().absolute() / f"tfds-staging-{digest}"
            relative_dir = tfds.builder(name, data_dir=staging_dir).info.full_name
            data_dir = storage.parse_path(tfds_dir) / relative_dir
            _prepare_in_bucket(lambda: Path(generate_dataset(staging_dir).data_dir), data_dir)
            shutil.rmtree(staging_dir, ignore_errors=True)
            builder = tfds.builder_from_directory(str(data_dir))
        else:
            builder = generate_dataset(storage.parse_path(tfds_dir))
    except tfds.core.DatasetNotFoundError as error:
        raise UserError(f"the TFDS catalog has no dataset {name!r}") from error
    counts = (f"{split.num_examples:,} in {key}" for key, split in builder.info.splits.items())
    print(f"{builder.data_dir} is ready, with {' and '.join(counts)}")


def _prepare_in_bucket(generate_dataset: Callable[[], Path], data_dir: Path) -> None:
    """Calls `generate_dataset` and uploads its output, unless `data_dir` is already complete."""
    if storage.path_exists(data_dir / _INFO_FILE):
        return
    # Check write access first, because generation can take hours.
    probe_file = data_dir.parent / f"probe-{uuid.uuid4().hex}"
    storage.write_atomically(probe_file, b"")
    probe_file.unlink()
    local_dir = generate_dataset()

    def upload_file(file: Path) -> None:
        storage.write_atomically(data_dir / file.name, file.read_bytes())

    files = [file for file in local_dir.iterdir() if file.is_file() and file.name != _INFO_FILE]
    with report_progress(f"Uploading {len(files):,} files to {data_dir}"):
        with ThreadPoolExecutor(_UPLOAD_THREADS) as pool:
            list(pool.map(upload_file, files))
        upload_file(local_dir / _INFO_FILE)


def create_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the flags that both preparation commands accept."""
    parser = argparse.ArgumentParser(command, description=description)
    parser.add_argument(
        "--tfds_dir", help="a directory or gs://; default: $TFDS_DATA_DIR or ~/tensorflow_datasets"
    )
    parser.add_argument(
        "--staging_dir",
        type=Path,
        default=Path(),
        help="where a dataset for gs:// is generated; default: the current directory",
    )
    return parser


def prepare_or_exit(name: str, args: argparse.Namespace, manual_dir: Path | None) -> None:
    """Calls `prepare_dataset`. Exits with a one-line message on a UserError or OSError."""
    try:
        manual_dir = manual_dir and manual_dir.expanduser().absolute()
        prepare_dataset(name, args.tfds_dir, args.staging_dir, manual_dir)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


def main() -> None:
    parser = create_parser(COMMAND, __doc__)
    parser.add_argument("name", help="a TFDS dataset name, such as cifar10")
    parser.add_argument(
        "--manual_dir", type=Path, help="the directory with the files that TFDS cannot download"
    )
    args = parser.parse_args()
    prepare_or_exit(args.name, args, args.manual_dir)


if __name__ == "__main__":
    main()
