"""Finds the splits of a COCO-format dataset, and reads one image's annotations at a time."""

import dataclasses
import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swin_jax import storage
from swin_jax.disk_cache import get_cache_directory
from swin_jax.errors import UserError, format_name_list
from swin_jax.inputs.dataset import (
    EVAL_SPLITS,
    SPLIT_PREFIX,
    Dataset,
    normalize_split_names,
)
from swin_jax.inputs.decoding import images
from swin_jax.inputs.file_list import FileList
from swin_jax.inputs.sources import image_folder
from swin_jax.inputs.sources.base import SourceRequest, Splits
from swin_jax.inputs.sources.coco import coco_json
from swin_jax.inputs.sources.coco.coco_json import Record
from swin_jax.inputs.sources.coco.corrections import correct_boxes
from swin_jax.inputs.sources.coco.image_locator import ImageLocator
from swin_jax.logging_setup import get_logger

logger = get_logger(__name__)

# JSON files with these prefixes contain no instance annotations.
_IGNORED_PREFIXES = (
    "captions_",
    "person_keypoints_",
    "image_info_",
    "stuff_",
    "panoptic_",
    "coco_res",
)
_INDEX_VERSION = 3


class DetectionMetadata(NamedTuple):
    """The `task_metadata` of a detection dataset.

    Attributes:
        category_ids: The COCO category id of each class index.
        max_object_count: The maximum number of objects in one image, excluding crowds.
        max_object_image: The file name of that image.
        has_masks: Whether any object other than a crowd has a segmentation.
    """

    category_ids: tuple[int | str, ...]
    max_object_count: int
    max_object_image: str
    has_masks: bool


def open_splits(request: SourceRequest) -> Splits:
    """Lists the splits of the directory `request.data.source`."""
    data = request.data
    root = request.path
    is_directory = data.source and storage.path_exists(root) and root.is_dir()
    files = _find_annotation_files(root) if is_directory else {}
    if not files:
        raise UserError(
            "--config.data.source must be a directory that contains JSON in COCO format, such as"
            f" annotations/instances_train.json, not {data.source!r};"
            f" {image_folder.LAYOUT_HINT}"
        )
    splits = normalize_split_names(files, data.train_split)
    is_single_split = len(files) == 1 and splits.keys().isdisjoint(EVAL_SPLITS)
    if is_single_split:
        splits["train"] = next(iter(files))

    def open_split(name: str) -> Dataset:
        if name not in splits:
            raise UserError(
                f"{root} has no split {name!r}, only {format_name_list(files)}:"
                " set data.train_split and data.eval_split"
            )
        is_train_only = name == data.train_split and name != data.eval_split
        skip_empty = is_train_only and request.settings.get("skip_empty", False)
        return _open_dataset(root, splits[name], files[splits[name]], skip_empty)

    return Splits([] if is_single_split else splits, open_split)


def _find_annotation_files(root: Path) -> dict[str, Path]:
    """Returns the annotation file of each split, by split name.

    The layouts, in order of precedence, are annotations/instances_SPLIT.json, SPLIT/ANY.json and
    SPLIT.json.
    """
    subdirectories, _ = image_folder.list_visible_entries(root)
    if "annotations" in subdirectories:
        return _list_json_files(root / "annotations")
    files_by_split = {}
    for name in subdirectories:
        if not re.match(SPLIT_PREFIX, name.lower()):
            continue
        files = list(_list_json_files(root / name).values())
        if len(files) > 1:
            file_names = format_name_list(file.name for file in files)
            raise UserError(
                f"{root / name} contains {file_names}: keep only the file that is in COCO format"
            )
        if files:
            files_by_split[name] = files[0]
    return files_by_split or _list_json_files(root)


def _list_json_files(directory: Path) -> dict[str, Path]:
    """Returns the JSON files of `directory`, keyed by their stem without "instances_"."""
    _, file_names = image_folder.list_visible_entries(directory)
    return {
        name[: -len(".json")].removeprefix("instances_"): directory / name
        for name in file_names
        if name.lower().endswith(".json") and not name.startswith(_IGNORED_PREFIXES)
    }


def _open_dataset(root: Path, split_name: str, file: Path, skip_empty: bool) -> Dataset:
    """Opens the annotation `file`. `skip_empty` omits the images that have no non-crowd object."""
    subdirectories = split_name, f"images/{split_name}", "images", "data", ""
    candidates = (parent / name for name in subdirectories for parent in (file.parent, root))
    search_directories = list(dict.fromkeys(map(storage.format_path, candidates)))
    index_file = get_cache_directory() / "coco" / _get_index_name(file)

    def build_index() -> None:
        locator = ImageLocator(search_directories)
        _write_index(
            index_file, file, lambda name: images.open_file(locator.locate_image(name)).size
        )

    if not index_file.exists():
        build_index()
    with index_file.open("rb") as stream:
        header = json.loads(stream.readline())
        header_length = stream.tell()
    object_counts = np.array(header["counts"], int)
    record_offsets = header_length + np.cumsum([0, *header["lengths"]])
    rows = np.flatnonzero(object_counts >= (1 if skip_empty else 0))
    all_paths = ImageLocator(search_directories).locate_images(header["files"])
    paths = [all_paths[row] for row in rows]
    file_list = FileList.scan_files("", paths)
    if paths and not file_list.sizes.any():
        raise UserError(
            f"cannot find the image {header['files'][rows[0]]} of {file} in {root} or its standard"
            " subdirectories"
        )

    def read_example(index: int) -> tuple[images.LazyImage, Record]:
        row = rows[index]
        start, stop = record_offsets[row : row + 2].tolist()
        try:
            record = json.loads(storage.read_bytes(index_file, start, stop))
        except FileNotFoundError:  # the cache has been deleted
            if index_file.name != _get_index_name(file):
                raise UserError(f"{file} has changed since the run started") from None
            build_index()
            record = json.loads(storage.read_bytes(index_file, start, stop))
        width, height = record["size"]
        image = images.open_file(paths[index]).match_size((width, height))
        if image.size != (width, height):
            raise UserError(
                f"{file} lists the size of {paths[index]} as {width}x{height}, but it is"
                f" {image.size[0]}x{image.size[1]}"
            )
        return image, record

    category_ids = header["ids"]
    metadata = DetectionMetadata(
        category_ids=tuple(category_ids.values()),
        max_object_count=int(object_counts.max(initial=0)),
        max_object_image=header["max_object_image"],
        has_masks=header["masks"],
    )
    return Dataset(
        str(file),
        len(rows),
        tuple(category_ids),
        read_example,
        fingerprint=header["hash"],
        group_ids=np.array(header["is_portrait"], np.uint8)[rows],
        task_metadata=metadata,
        files=dataclasses.replace(file_list, names=[header["files"][row] for row in rows]),
        hash_contents=file_list.hash_contents,
    )


def _get_index_name(file: Path) -> str:
    key = repr((_INDEX_VERSION, str(file), storage.get_file_version(str(file))))
    return hashlib.sha256(key.encode()).hexdigest()[:24]


def _read_text(file: Path) -> str:
    content = storage.read_bytes(file)
    try:
        return content.decode(json.detect_encoding(content), "surrogatepass")  # as json.loads does
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text: {error}") from error


def _write_index(
    index_file: Path, file: Path, read_image_size: Callable[[str], tuple[int, int]]
) -> None:
    """Converts the annotation `file` to JSON lines: a header, then one record per image.

    Workers read single records by offset, so that none holds COCO's 450 MB of annotations.

    For each record, the header has its byte length ("lengths"), its number of non-crowd objects
    ("counts"), its image file ("files") and that image's orientation ("is_portrait").
    It also has the category ids by class name ("ids"), whether there are segmentations ("masks"),
    the fingerprint ("hash") and the image file with the most objects ("max_object_image").
    """
    category_ids, records = coco_json.parse_annotations(
        _read_text(file), str(file), read_image_size
    )
    header: dict[str, Any] = {key: [] for key in ("lengths", "counts", "files", "is_portrait")}
    header |= {"ids": category_ids, "masks": False}
    hasher = hashlib.sha256()
    total_replaced_count = 0
    storage.make_directory(index_file.parent)
    with tempfile.TemporaryFile(dir=index_file.parent) as record_stream:
        for record in records:
            line = json.dumps(record).encode() + b"\n"
            hasher.update(_serialize_for_identity(record) or line)
            has_rotation = any("rotation" in instance for instance in record["objects"])
            replaced_count = correct_boxes(record)
            total_replaced_count += replaced_count
            if replaced_count or has_rotation:
                line = json.dumps(record).encode() + b"\n"
            objects = [instance for instance in record["objects"] if not instance["crowd"]]
            header["lengths"].append(record_stream.write(line))
            header["counts"].append(len(objects))
            header["files"].append(record["file"])
            header["is_portrait"].append(record["size"][0] < record["size"][1])
            header["masks"] |= any(instance["segmentation"] for instance in objects)
        header["hash"] = hasher.hexdigest()[:16]
        header["max_object_image"] = (
            header["files"][np.argmax(header["counts"])] if header["files"] else ""
        )
        record_stream.seek(0)
        # The name is unique, because several hosts may write the same index concurrently.
        with tempfile.NamedTemporaryFile(dir=index_file.parent, delete=False) as temporary_file:
            temporary_file.write(json.dumps(header).encode() + b"\n")
            shutil.copyfileobj(record_stream, temporary_file)
    storage.fsync_paths(Path(temporary_file.name))
    Path(temporary_file.name).replace(index_file)
    if total_replaced_count:
        logger.info(
            f"Replaced {total_replaced_count:,} boxes of {file} that do not match their"
            " segmentations with the segmentations' bounding boxes"
        )


def _serialize_for_identity(record: Record) -> bytes | None:
    """Returns the canonical form of `record` as a JSON line, or None if it equals `record`.

    Workdirs store a hash of the canonical records, which have normalized ids and no corrections.
    """
    objects = [
        {key: value for key, value in instance.items() if key != "rotation"}
        for instance in record["objects"]
        if "is_recovered" not in instance
    ]
    canonical = record | {"id": coco_json.normalize_id(record["id"]), "objects": objects}
    is_same = canonical == record and type(canonical["id"]) is type(record["id"])
    return None if is_same else json.dumps(canonical).encode() + b"\n"
