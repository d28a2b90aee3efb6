"""Draws detections over the input image."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.tasks import fonts
from swin_jax.tasks.overlays import create_palette, load_downscaled_image, save_png


def draw_detections(
    lazy_image: LazyImage,
    detections: Iterable[tuple[int, str, list[float], dict | None]],
    file: Path,
) -> None:
    """Saves the image with a box, a caption and an optional mask for each detection.

    Args:
        lazy_image: The input image.
        detections: (class index, caption, XYXY box, RLE mask or None) tuples. The first is drawn
            on top.
        file: The output PNG.
    """
    image = load_downscaled_image(lazy_image)
    captioned_boxes = []
    for class_index, caption, box, mask in reversed(list(detections)):
        color = tuple(create_palette(class_index + 1)[class_index].tolist())
        if mask is not None:
            alpha = Image.fromarray(rle.decode(mask) * np.uint8(115)).resize(image.size)
            image.paste(color, None, alpha)
        scaled_box = [coordinate * image.width / lazy_image.size[0] for coordinate in box]
        captioned_boxes.append((color, caption, scaled_box))
    draw = ImageDraw.Draw(image)
    for color, caption, box in captioned_boxes:
        draw.rectangle(box, outline=color, width=2)
        position = box[0] + 3, box[1] + 14
        fonts.draw_text(draw, position, caption, fill="white", stroke_width=2, stroke_fill="black")
    save_png(image, file, compress_level=1)
