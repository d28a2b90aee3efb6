"""Images in class directories: ROOT/train/CLASS/..., ROOT/val/CLASS/..."""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from swin_jax import storage
from swin_jax.errors import UserError, format_name_list
from swin_jax.inputs import imagenet
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding import images
from swin_jax.inputs.file_list import FileList
from swin_jax.logging_setup import get_logger

logger = get_logger(__name__)

_BUCKET_LISTING_THREADS = 32
_HEIF_EXTENSIONS = (".heic", ".heics", ".heif", ".heifs", ".hif")
# Matches unsupported image formats, and names without an extension, which may have any format.
_UNSUPPORTED_IMAGE_PATTERN = re.compile(
    r"/(?!readme$|license$)[^./]*$|\.(arw|cr2|cr3|dng|nef|orf|pef|raf|raw|rw2|srw|jxl|jp2|j2k|jpf|psd"
    r"|tga|exr|hdr|svg|eps|pdf|pcx|ico|dds|dcm|dicom|nii|nii\.gz|mha|nrrd|fits|svs|czi|npy|npz|mat)$",
    re.IGNORECASE,
)
LAYOUT_HINT = (
    "use --config=finetune for class directories, finetune_segmentation for PNG masks, and"
    " finetune_detection for COCO JSON"
)


def open_split(directory: Path, skip_other_formats: bool | None = None) -> Dataset:
    """Returns the dataset in `directory`, with class indices in sorted order of the class names.

    Args:
        directory: Contains one subdirectory per class.
        skip_other_formats: If true, skips HEIF files and any number of images in unsupported
            formats. Otherwise, too many unsupported images in a class raise `UserError`.
    """
    files_by_class = _list_files_by_class(directory, skip_other_formats)
    class_names = tuple(sorted(files_by_class))
    class_sizes = [len(files_by_class[name]) for name in class_names]
    labels = np.repeat(np.arange(len(class_names)), class_sizes)
    files = [file for name in class_names for file in files_by_class[name]]
    # Every worker gets a copy, and a million strings use three times the memory of one buffer.
    packed_paths = os.fsencode("\0".join(["", *files, ""]))
    separator_offsets = np.flatnonzero(np.frombuffer(packed_paths, np.uint8) == 0)
    root = storage.format_path(directory)

    def read_example(index: int) -> tuple[images.LazyImage, int]:
        path = packed_paths[separator_offsets[index] + 1 : separator_offsets[index + 1]]
        return images.open_file(root + os.fsdecode(path)), int(labels[index])

    file_list = FileList.scan_files(root, files)
    return Dataset(
        root,
        len(files),
        class_names,
        read_example,
        labels,
        fingerprint=file_list.compute_fingerprint(),
        files=file_list,
        hash_contents=file_list.hash_contents,
    )


def _list_files_by_class(directory: Path, skip_other_formats: bool | None) -> dict[str, list[str]]:
    """Returns each class's image paths, relative to `directory`, as "/CLASS/NAME"."""
    class_directories, top_level_files = list_visible_entries(directory)
    has_annotation_directory = {"images", "annotations"} <= {*class_directories}
    if has_annotation_directory or "_annotations.coco.json" in top_level_files:
        raise UserError(f"{directory} contains annotations, not class directories: {LAYOUT_HINT}")
    top_level_images, skipped_files = _partition_by_extension(top_level_files, skip_other_formats)
    files_by_class: dict[str, list[str]] = {}
    if top_level_images:
        image_classes = None
        if not class_directories:
            image_classes = imagenet.load_validation_labels(directory, top_level_images)
        if not image_classes:
            raise UserError(_describe_unlabeled_image(directory, top_level_images[0]))
        for name, class_name in zip(top_level_images, image_classes, strict=True):
            files_by_class.setdefault(class_name, []).append(f"/{name}")

    root = storage.format_path(directory)
    ancestors = (Path(root).resolve(),)
    thread_count = _BUCKET_LISTING_THREADS if storage.is_gcs_path(directory) else 1
    with ThreadPoolExecutor(thread_count) as pool:
        listings = pool.map(
            lambda name: _list_files_recursively(f"{root}/{name}", f"/{name}", ancestors),
            class_directories,
        )
        for name, class_files in zip(class_directories, listings, strict=True):
            image_files, other_files = _partition_by_extension(class_files, skip_other_formats)
            if not skip_other_formats:
                _check_skipped_files(f"{root}/{name}", image_files, other_files)
            skipped_files += (file[1:] for file in other_files)
            if image_files:
                # macOS stores names in Unicode NFD, so one class name can have two encodings.
                class_name = unicodedata.normalize("NFC", name)
                files_by_class.setdefault(class_name, []).extend(image_files)
    _log_skipped_files([f"{root}/{name}" for name in skipped_files])
    return files_by_class


def _describe_unlabeled_image(directory: Path, file_name: str) -> str:
    """Returns the error message for an image that is not in a class directory."""
    message = f"{directory / file_name} has no class: put images in {directory / 'CLASS_NAME'}/"
    _, parent_files = list_visible_entries(directory.parent)
    if csv_files := [name for name in parent_files if name.endswith(".csv")]:
        message += f". Labels are not read from a CSV file such as {format_name_list(csv_files)}"
    return message


def _check_skipped_files(directory: str, image_files: list[str], other_files: list[str]) -> None:
    """Raises `UserError` if over 10% of the possible images in `directory` would be skipped."""
    unsupported_files = list(filter(_UNSUPPORTED_IMAGE_PATTERN.search, other_files))
    if unsupported_files:  # a raw file with the stem of a supported file is the same image
        stems = {file.rpartition(".")[0] for file in image_files}
        unsupported_files = [
            file for file in unsupported_files if file.rpartition(".")[0] not in stems
        ]
    if 9 * len(unsupported_files) > len(image_files):
        names = format_name_list(file.rpartition("/")[2] for file in unsupported_files)
        raise UserError(
            f"{len(unsupported_files):,} of the files in {directory} have no supported image"
            f" extension ({names}): convert them to one of {', '.join(images.FORMATS)},"
            " or move them"
        )


def list_images_recursively(directory: str, skip_other_formats: bool | None = None) -> list[str]:
    """Returns the image paths under `directory`, relative to it, as "/NAME".

    See `open_split` for `skip_other_formats`.
    """
    all_files = _list_files_recursively(directory, "")
    image_files, skipped_files = _partition_by_extension(all_files, skip_other_formats)
    if not skip_other_formats:
        _check_skipped_files(directory, image_files, skipped_files)
    _log_skipped_files([directory + name for name in skipped_files])
    return image_files


def collect_image_files(
    inputs: Iterable[str | os.PathLike[str]], excluded_names: Collection[str]
) -> list[str]:
    """Expands files and directories into a list of image paths.

    Args:
        inputs: Files, which are always included, and directories, which are searched recursively.
        excluded_names: File names to ignore inside the directories.
    """
    files, skipped_files = [], []
    for path in map(storage.parse_path, inputs):
        if path.is_file():
            files.append(str(path))
            continue
        if not path.is_dir():
            raise UserError(f"no image or directory at {path}")
        root = storage.format_path(path)
        all_files = _list_files_recursively(root, root)
        image_files, other_files = _partition_by_extension(
            [file for file in all_files if file.rpartition("/")[2] not in excluded_names]
        )
        if not image_files:
            raise UserError(f"{path} contains no images")
        files += image_files
        skipped_files += other_files
    if not files:
        raise UserError("no inputs for prediction: specify at least one image or directory")
    _log_skipped_files(skipped_files)
    return files


def _log_skipped_files(files: Collection[str]) -> None:
    if files:
        logger.info(f"Skipped files with no supported image extension: {format_name_list(files)}")


def _partition_by_extension(
    files: list[str], skip_heif: bool | None = None
) -> tuple[list[str], list[str]]:
    """Returns the files that have a supported image extension, and the remaining files."""
    extensions = tuple(
        extension
        for extension in images.EXTENSIONS
        if not (skip_heif and extension in _HEIF_EXTENSIONS)
    )
    other_files = [file for file in files if not file.lower().endswith(extensions)]
    if not other_files:
        return files, []
    return list(itertools.filterfalse(set(other_files).__contains__, files)), other_files


def has_images(directory: Path) -> bool:
    """Returns whether `directory` directly contains a file with an image extension."""
    _, file_names = list_visible_entries(directory)
    return any(name.lower().endswith(images.EXTENSIONS) for name in file_names)


def list_visible_entries(directory: str | Path) -> tuple[list[str], list[str]]:
    """Returns the sorted subdirectory names and file names, without dotfiles and __MACOSX."""
    entries = storage.list_directory(directory, images.EXTENSIONS)
    return (
        sorted(
            name
            for name, is_directory in entries
            if is_directory and name[0] != "." and name != "__MACOSX"
        ),
        sorted(name for name, is_directory in entries if not is_directory and name[0] != "."),
    )


def _list_files_recursively(
    directory: str, prefix: str, ancestors: tuple[Path, ...] = ()
) -> list[str]:
    """Returns the files of `directory`, then those of its subdirectories, as "PREFIX/NAME".

    A symbolic link to one of `ancestors`, or to a parent of one, is not followed.
    """
    resolved_path = Path(directory).resolve()
    if any(ancestor.is_relative_to(resolved_path) for ancestor in ancestors):
        return []
    subdirectory_names, file_names = list_visible_entries(directory)
    paths = [f"{prefix}/{name}" for name in file_names]
    for name in subdirectory_names:
        paths += _list_files_recursively(
            f"{directory}/{name}", f"{prefix}/{name}", (*ancestors, resolved_path)
        )
    return paths
