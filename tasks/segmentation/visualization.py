"""Saves a segmentation as a label map, and as an overlay with a legend."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.tasks import fonts
from swin_jax.tasks.overlays import create_palette, load_downscaled_image, save_png
from swin_jax.tasks.task import Prediction

# Sizes in pixels.
_LEGEND_ROW_HEIGHT = 20
_LEGEND_COLUMN_WIDTH = 190


def save_label_map(class_map: np.ndarray, label_offset: int, num_classes: int, file: Path) -> None:
    """Saves a segmentation in the format of a training mask.

    Args:
        class_map: (height, width) class indices.
        label_offset: The stored label of class 0.
        num_classes: The number of classes.
        file: The output PNG, which has a palette if all labels fit in 8 bits and is 16-bit if not.
    """
    fits_uint8 = label_offset + num_classes <= 256
    labels = (class_map + label_offset).astype(np.uint8 if fits_uint8 else np.uint16)
    image = Image.fromarray(labels)
    if fits_uint8:
        image.putpalette(bytes(3 * label_offset) + create_palette(num_classes).tobytes())
    save_png(image, file)


def draw_segmentation(
    lazy_image: LazyImage, class_map: np.ndarray, prediction: Prediction, file: Path
) -> None:
    """Saves the image blended with its class colors, with a legend on the right.

    Args:
        lazy_image: The input image.
        class_map: (height, width) class indices.
        prediction: The "classes", "labels" and "shares" of the legend, largest class first.
        file: The output PNG.
    """
    image = load_downscaled_image(lazy_image)
    palette = create_palette(max(prediction["classes"]) + 1)
    resized_classes = np.asarray(
        Image.fromarray(class_map).resize(image.size, Image.Resampling.NEAREST)
    )
    row_count = min(max(image.height // _LEGEND_ROW_HEIGHT, 8), len(prediction["classes"]))
    column_count = math.ceil(len(prediction["classes"]) / row_count)
    canvas_width = image.width + column_count * _LEGEND_COLUMN_WIDTH
    canvas_height = max(image.height, row_count * _LEGEND_ROW_HEIGHT)
    canvas = Image.new("RGB", (canvas_width, canvas_height), "white")
    canvas.paste(Image.blend(image, Image.fromarray(palette[resized_classes]), 0.55))
    draw = ImageDraw.Draw(canvas)
    entries = zip(prediction["classes"], prediction["labels"], prediction["shares"], strict=True)
    for entry_index, (class_index, class_name, area_fraction) in enumerate(entries):
        column, row = divmod(entry_index, row_count)
        x = image.width + column * _LEGEND_COLUMN_WIDTH + 6
        y = row * _LEGEND_ROW_HEIGHT + 3
        draw.rectangle((x, y, x + 14, y + 14), tuple(palette[class_index].tolist()))
        name = fonts.get_drawable_name(class_name, f"class {class_index}")
        fonts.draw_text(draw, (x + 20, y + 12), f"{name[:18]} {area_fraction:.0%}", fill="black")
    save_png(canvas, file, compress_level=1)
