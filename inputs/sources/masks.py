"""Reads images and label masks: ROOT/images/SPLIT/NAME.jpg, ROOT/annotations/SPLIT/NAME.png."""

import io
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps

from swin_jax import storage
from swin_jax.errors import UnreadableImageError, UserError, format_name_list
from swin_jax.inputs.dataset import (
    SPLIT_PREFIX,
    Dataset,
    create_placeholder_names,
    normalize_split_names,
)
from swin_jax.inputs.decoding import images
from swin_jax.inputs.file_list import FileList
from swin_jax.inputs.sources import image_folder
from swin_jax.inputs.sources.base import SourceRequest, Splits

IGNORE_INDEX = -1
MAX_CLASSES = 4096

# Maps a palette index to its RGB color and the first file that used it.
Palette = dict[int, tuple[list[int], str]]


class MaskOptions(NamedTuple):
    """How mask values map to classes. Each field is set by the task's config key of that name."""

    classes: int | None = None
    void_label: int = 255
    zero_is_void: bool = False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{name: settings[name] for name in cls._fields if name in settings})


def open_splits(request: SourceRequest) -> Splits:
    """Lists the splits of the directory `request.data.source`."""
    data = request.data
    options = MaskOptions.from_settings(request.settings)
    root = request.path
    if not (
        data.source and storage.path_exists(root / "images") and (root / "annotations").is_dir()
    ):
        raise UserError(
            "--config.data.source must be a directory that contains images/ and annotations/,"
            f" not {data.source!r}; {image_folder.LAYOUT_HINT}"
        )
    class_names = _read_class_names(root, options.classes)
    if options.void_label == 255 and len(class_names) + options.zero_is_void > 255:
        raise UserError(
            "the void label 255 is also a class label: set segmentation.void_label to another"
            " value, or to -1 for none"
        )
    subdirectories, _ = image_folder.list_visible_entries(root / "images")
    has_splits = any(
        re.match(SPLIT_PREFIX, name.lower()) or name in (data.train_split, data.eval_split)
        for name in subdirectories
    )
    if len(subdirectories) > 1:  # a test split often has no masks
        subdirectories = [
            name
            for name in subdirectories
            if name != "test" or (root / "annotations/test").exists()
        ]
    splits = normalize_split_names(subdirectories, data.train_split) if has_splits else {}

    def open_split(name: str) -> Dataset:
        if name not in (splits or ["train"]):
            raise UserError(
                f"{root / 'images'} has no split {name!r}, only {format_name_list(subdirectories)}:"
                " set data.train_split and data.eval_split"
            )
        suffix = f"/{splits[name]}" if splits else ""
        return _open_dataset(
            str(root / f"images{suffix}"),
            str(root / f"annotations{suffix}"),
            class_names,
            options,
            data.skip_other_formats,
        )

    return Splits(splits, open_split)


def _read_class_names(root: Path, class_count: int | None) -> tuple[str, ...]:
    """Returns the lines of classes.txt, or else the last column of ADE20K's objectInfo150.txt.

    If `root` has neither file, returns `class_count` placeholder names.
    """
    candidates = root / "classes.txt", root / "objectInfo150.txt"
    file = next((candidate for candidate in candidates if candidate.exists()), None)
    if file is None:
        if class_count is None:
            raise UserError(
                f"list the class names in {root / 'classes.txt'}, one per line in label order,"
                " or set the class count with --config.segmentation.classes"
            )
        return create_placeholder_names(class_count)
    try:
        text = storage.read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text: convert it to UTF-8") from error
    names = [line.strip() for line in unicodedata.normalize("NFC", text).rstrip().splitlines()]
    if file.name != "classes.txt":
        names = [line.split("\t")[-1].split(",")[0] for line in names[1:]]
    if not all(name and "\0" not in name for name in names):
        raise UserError(f"{file} must be UTF-8 text with one class per line and no empty lines")
    if class_count not in (None, len(names)) or not 2 <= len(names) <= MAX_CLASSES:
        expected_count = class_count or f"2 to {MAX_CLASSES}"
        raise UserError(f"{file} lists {len(names)} classes; expected {expected_count}")
    return tuple(names)


def _get_normalized_stem(file: str) -> str:
    """Returns the path `file` without its extension, in Unicode NFC."""
    return unicodedata.normalize("NFC", file.rpartition(".")[0])


def _open_dataset(
    image_directory: str,
    mask_directory: str,
    class_names: tuple[str, ...],
    options: MaskOptions,
    skip_other_formats: bool | None,
) -> Dataset:
    """Returns a dataset that pairs each image with the PNG mask of the same relative path."""
    image_files = image_folder.list_images_recursively(image_directory, skip_other_formats)
    mask_candidates = (
        image_folder.list_images_recursively(mask_directory, skip_other_formats=True)
        if storage.parse_path(mask_directory).is_dir()
        else []
    )
    masks_by_stem = {
        _get_normalized_stem(file): file
        for file in mask_candidates
        if file.lower().endswith(".png")
    }
    unmatched_files = [
        file for file in image_files if _get_normalized_stem(file) not in masks_by_stem
    ]
    if unmatched_files:
        expected_mask = f"{mask_directory}{_get_normalized_stem(unmatched_files[0])}.png"
        message = f"{image_directory}{unmatched_files[0]} has no mask {expected_mask}"
        if len(unmatched_files) > 1:
            message += f", and {len(unmatched_files) - 1:,} other images have none"
        raise UserError(message)
    mask_files = [masks_by_stem[_get_normalized_stem(file)] for file in image_files]
    palette: Palette = {}

    def read_example(index: int) -> tuple[images.LazyImage, np.ndarray]:
        image = images.open_file(image_directory + image_files[index])
        mask_file = mask_directory + mask_files[index]
        labels = read_mask(mask_file, len(class_names), options, palette)
        height, width = labels.shape
        image = image.match_size((width, height))
        if image.size != (width, height):
            raise UserError(
                f"the mask {mask_file} is {width}x{height}, but its image is"
                f" {image.size[0]}x{image.size[1]}"
            )
        return image, labels

    image_list = FileList.scan_files(image_directory, image_files)
    mask_list = FileList.scan_files(mask_directory, mask_files)
    image_names = [f"images{name}" for name in image_files]
    mask_names = [f"annotations{name}" for name in mask_files]
    return Dataset(
        image_directory,
        len(image_files),
        class_names,
        read_example,
        fingerprint=image_list.compute_fingerprint() + mask_list.compute_fingerprint(),
        files=FileList(
            "",
            image_names + mask_names,
            np.append(image_list.sizes, mask_list.sizes),
            np.append(image_list.versions, mask_list.versions),
        ),
        hash_contents=image_list.hash_contents,
    )


def read_mask(file: str, class_count: int, options: MaskOptions, palette: Palette) -> np.ndarray:
    """Reads and validates a PNG mask.

    Args:
        file: The path of the mask.
        class_count: The number of classes.
        options: How the stored values map to classes.
        palette: The colors of the palette masks read so far. Updated in place.

    Returns:
        An int16 array of shape (height, width) with each pixel's class index or `IGNORE_INDEX`.
    """
    content = images.read_file(file)
    try:
        mask = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=["PNG"]))
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(file, "a mask must be a PNG") from error
    except Exception as error:  # Pillow raises many exception types for corrupt files
        raise UnreadableImageError(file, str(error)) from error
    values = np.asarray(mask)
    if values.ndim == 3:
        if mask.mode != "LA" and (values[..., 1:3] != values[..., :1]).any():
            raise UserError(
                f"the mask {file} is a color image (mode {mask.mode}): save it as a grayscale or"
                " palette PNG with one label per pixel"
            )
        values = values[..., 0]
    values = values.astype(np.uint16)
    unique_values = np.flatnonzero(np.bincount(values.ravel()))
    first_label = int(options.zero_is_void)
    if mask.mode == "P":
        _check_palette(file, mask, unique_values, first_label + class_count, palette)

    lookup_table = np.arange(unique_values[-1] + 1) - first_label
    if class_count == 2 and set(unique_values.tolist()) <= {0, 255} and not options.zero_is_void:
        lookup_table = lookup_table.clip(0, 1)  # a binary mask stores class 1 as 255
    lookup_table[unique_values[unique_values == options.void_label]] = IGNORE_INDEX
    invalid_values = unique_values[lookup_table[unique_values] >= class_count]
    if len(invalid_values) > 2 and unique_values[-1] == 255:
        raise UserError(
            f"the mask {file} has {len(unique_values)} gray levels, such as"
            f" {', '.join(map(str, invalid_values[:3]))}, for {class_count} classes. If it was"
            " antialiased or resized, threshold it so that each pixel has one label"
        )
    if len(invalid_values):
        raise UserError(
            f"the mask {file} has the label {invalid_values[-1]}, but the classes are"
            f" {first_label} to {first_label + class_count - 1} and the void label is"
            f" {options.void_label}: check segmentation.void_label and segmentation.zero_is_void"
        )
    return lookup_table.astype(np.int16)[values]


def _check_palette(
    file: str, mask: Image.Image, indices: np.ndarray, label_count: int, palette: Palette
) -> None:
    """Raises `UserError` if the palette `indices` that `mask` uses may not be its labels.

    PNG optimizers and converters reorder each file's palette independently.
    """
    colors = np.reshape(mask.getpalette() or [], (-1, 3)).take(indices, axis=0, mode="clip")
    gray_levels = colors[:, 0]
    is_ambiguous = (gray_levels != indices) & (gray_levels > 0) & (gray_levels < label_count)
    if (colors == gray_levels[:, None]).all() and is_ambiguous.any():
        raise UserError(
            f"the mask {file} has a grayscale palette whose levels differ from their indices, so"
            " either could be the label: save it as a grayscale PNG"
        )
    for index, color in zip(indices.tolist(), colors.tolist(), strict=True):
        first_color, first_file = palette.setdefault(index, (color, file))
        if first_color != color:
            raise UserError(
                f"the label {index} has the color {color} in {file} and {first_color} in"
                f" {first_file}: use the same palette for every mask"
            )
