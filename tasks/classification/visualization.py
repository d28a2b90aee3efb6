"""Visualizes classification results as a contact sheet and a confusion matrix."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swin_jax import storage
from swin_jax.tasks import fonts

CONTACT_SHEET_FILE = "contact_sheet.png"
CONFUSION_MATRIX_FILE = "confusion.png"
MAX_CONTACT_SHEET_IMAGES = 64
_MAX_MATRIX_CLASSES = 30

# Sizes in pixels.
_THUMBNAIL_SIZE = 192
_CAPTION_HEIGHT = 40
_MARGIN = 8


def create_thumbnail(pixels: np.ndarray) -> Image.Image:
    """Resizes a (height, width, 3) uint8 array to a square contact sheet thumbnail."""
    return Image.fromarray(pixels).resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))


def save_contact_sheet(
    entries: Sequence[tuple[Image.Image, Mapping[str, Any]]],
    total_count: int,
    output_directory: Path,
) -> Path:
    """Saves a grid of thumbnails, each captioned with its top-1 score, label and file name.

    Args:
        entries: The thumbnail and the prediction of each of the first images.
        total_count: The number of predicted images. A footer shows it if some are omitted.
        output_directory: The directory in which `CONTACT_SHEET_FILE` is written.

    Returns:
        The path of the saved file.
    """
    thumbnails, predictions = zip(*entries, strict=True)
    column_count = math.ceil(math.sqrt(len(thumbnails)))
    row_count = math.ceil(len(thumbnails) / column_count)
    cell_width = _THUMBNAIL_SIZE + _MARGIN
    cell_height = _THUMBNAIL_SIZE + _CAPTION_HEIGHT
    footer_height = _CAPTION_HEIGHT // 2 if total_count > len(thumbnails) else 0
    width = column_count * cell_width + _MARGIN
    height = row_count * cell_height + _MARGIN + footer_height
    path = output_directory / CONTACT_SHEET_FILE
    with _create_figure(path, width, height) as figure:
        for index, thumbnail in enumerate(thumbnails):
            prediction = predictions[index]
            row, column = divmod(index, column_count)
            left = _MARGIN + column * cell_width
            bottom = height - _MARGIN - _THUMBNAIL_SIZE - row * cell_height
            figure.figimage(np.asarray(thumbnail), left, bottom)
            label = _truncate_text(prediction["labels"][0], f"class {prediction['classes'][0]}", 20)
            caption = f"{prediction['scores'][0]:.0%} {label}"
            file_name = _truncate_text(Path(prediction["image"]).name, f"image {index}", 28)
            figure.text(left / width, (bottom - 15) / height, caption, size=9)
            figure.text(left / width, (bottom - 29) / height, file_name, size=7.5, color="dimgrey")
        if footer_height:
            footer = f"The first {len(thumbnails)} of {total_count:,} images"
            figure.text(_MARGIN / width, _MARGIN / height, footer, size=9)
    return path


def save_confusion_matrix(
    labels: np.ndarray,
    predictions: np.ndarray,
    class_names: Sequence[str],
    output_directory: Path,
    title: str,
) -> Path:
    """Saves a confusion matrix of counts, each shaded by its fraction of the true class.

    Args:
        labels: (example_count,) true class indices.
        predictions: (example_count,) predicted class indices.
        class_names: The name of each class.
        output_directory: The directory in which `CONFUSION_MATRIX_FILE` is written.
        title: The figure title, which may have several lines.

    Returns:
        The path of the saved file.
    """
    classes = np.union1d(labels, predictions)
    title = "\n".join(_truncate_text(line, "", 70, keep_end=True) for line in title.split("\n"))
    if len(classes) > _MAX_MATRIX_CLASSES:
        title += f"\nThe {_MAX_MATRIX_CLASSES} most confused of {len(classes):,} classes"
        classes = _select_most_confused_classes(labels, predictions, classes)
    one_hot_labels = labels[:, None] == classes
    one_hot_predictions = predictions[:, None] == classes
    counts = one_hot_labels.T.astype(int) @ one_hot_predictions
    fractions = counts / one_hot_labels.sum(axis=0).clip(1)[:, None]

    figure_size = max(640, 260 + 28 * len(classes))
    path = output_directory / CONFUSION_MATRIX_FILE
    with _create_figure(path, figure_size, figure_size, layout="constrained") as figure:
        axes = figure.subplots()
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        ticks = range(len(classes))
        tick_labels = [
            _truncate_text(class_names[index], f"class {index}", 24) for index in classes
        ]
        axes.set_xticks(ticks, tick_labels, rotation=60, ha="right", rotation_mode="anchor")
        axes.set_yticks(ticks, tick_labels)
        axes.set(xlabel="Predicted class", ylabel="True class")
        figure.suptitle(title, size=10)
        for row, column in np.argwhere(counts):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(
                column, row, counts[row, column], ha="center", va="center", color=color, size=8
            )
    return path


def _select_most_confused_classes(
    labels: np.ndarray, predictions: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Returns the classes of the most frequent errors, each followed by its predicted class."""
    error_pairs = np.stack([labels, predictions], axis=1)[labels != predictions]
    unique_pairs, counts = np.unique(error_pairs, axis=0, return_counts=True)
    ranked_classes = [*unique_pairs[np.argsort(-counts, kind="stable")].ravel(), *classes]
    return np.array(list(dict.fromkeys(ranked_classes))[:_MAX_MATRIX_CLASSES])


def _truncate_text(text: str, replacement: str, max_length: int, keep_end: bool = False) -> str:
    """Truncates `text`, or `replacement` if no font can render `text`, to `max_length`."""
    text = fonts.get_drawable_name(text, replacement)
    if len(text) <= max_length:
        return text
    return f"…{text[1 - max_length :]}" if keep_end else f"{text[: max_length - 1]}…"


@contextlib.contextmanager
def _create_figure(path: Path, width: int, height: int, **options: Any) -> Iterator[Any]:
    """Yields a Matplotlib figure of `width` x `height` pixels, and saves it to `path` on exit."""
    import matplotlib  # slow to import
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    # Dollar signs in class and file names must not be parsed as math delimiters.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(width / 100, height / 100), dpi=100, **options)
        yield figure
        texts = figure.findobj(Text)
        families = fonts.register_font_families("".join(text.get_text() for text in texts))
        for text in texts:
            text.set_fontfamily(families)
        with storage.replace_atomically(path) as temporary_file:
            figure.savefig(temporary_file, dpi=100, pil_kwargs={"compress_level": 1})
