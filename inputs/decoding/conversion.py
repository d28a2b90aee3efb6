"""Converts any Pillow image to 8-bit RGB.

Exported models include a copy of this file, so it must not import from `swin_jax`.
"""

import io
import re

import numpy as np
from PIL import Image, ImageOps

# TIFF tag numbers.
_BITS_PER_SAMPLE = 258
_SAMPLES_PER_PIXEL = 277
_PLANAR_CONFIGURATION = 284
_EXTRA_SAMPLES = 338


def read_high_depth_values(image: Image.Image) -> np.ndarray | None:
    """Returns the pixel values of an image with more than 8 bits per band, otherwise None.

    Args:
        image: An opened image on which `load` has not been called yet.

    Returns:
        A (height, width) or (height, width, 3) array with values in [0, 65535], or None.

    Raises:
        ValueError: If the values have no standard range, or 16-bit bands are planar.
    """
    if image.mode == "F":
        raise ValueError(
            "floating-point pixel values have no standard range: save the image with 8 or 16 bits"
        )
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 65_535:
            raise ValueError(
                f"integer pixel values from {values.min()} to {values.max()} have no standard"
                " range: save the image with 8 or 16 unsigned bits"
            )
        return values
    tags = getattr(image, "tag_v2", {})
    if tags.get(_PLANAR_CONFIGURATION) == 2 and max(tags.get(_BITS_PER_SAMPLE, (8,))) > 8:
        raise ValueError("16-bit bands in separate planes are unsupported: save them interleaved")
    tiles = getattr(image, "tile", ())
    decoder_args = [(tile.args,) if isinstance(tile.args, str) else tile.args for tile in tiles]
    raw_mode = str(decoder_args[0][0]) if decoder_args and decoder_args[0] else ""
    if not re.match(r"(RGB[AX]?|LA);16[BLN]", raw_mode):
        return None
    # Pillow keeps only the high byte of multi-band images, so decode again with another raw mode.
    image.fp.seek(0)  # type: ignore[attr-defined]
    reopened = Image.open(io.BytesIO(image.fp.read()))  # type: ignore[attr-defined]
    is_grayscale = raw_mode.startswith("LA")  # the first two bytes of a pixel are its luminance
    raw_mode = "RGBA" if is_grayscale else raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    reopened.tile = [
        tile._replace(args=(raw_mode, *args[1:]))
        for tile, args in zip(tiles, decoder_args, strict=True)
    ]
    if is_grayscale:
        return np.asarray(reopened).view(">u2")[..., 0]
    return (np.asarray(image).astype(np.uint16) << 8 | np.asarray(reopened))[..., :3]


def convert_to_rgb(
    image: Image.Image, values: np.ndarray | None, alpha: str, value_range: tuple[int, ...] | None
) -> Image.Image:
    """Returns `image` in mode RGB.

    Args:
        image: An image of any mode.
        values: The result of `read_high_depth_values(image)`.
        alpha: `data.alpha`: "composite" blends onto a background, "drop" discards extra bands.
        value_range: `data.value_range`: the (low, high) range of `values` to scale to 8 bits.
    """
    tags = getattr(image, "tag_v2", {})
    band_count = tags.get(_SAMPLES_PER_PIXEL, 1)
    # Without the ExtraSamples tag, Pillow interprets any fourth band as alpha.
    is_alpha_undeclared = tags and image.mode == "RGBA" and _EXTRA_SAMPLES not in tags
    has_extra_bands = band_count > len(image.mode.replace("X", "")) or (
        is_alpha_undeclared and image.getchannel("A").getextrema()[0] != 255
    )
    if alpha != "drop" and has_extra_bands:
        raise ValueError(
            f"the image has {band_count} bands, and the bands after RGB are not alpha: save only"
            " the three bands to use, or set --config.data.alpha=drop"
        )
    has_alpha = image.has_transparency_data
    rgba = image.convert("RGBA") if has_alpha else image
    rgb = rgba if values is None else Image.fromarray(scale_to_8_bits(values, value_range))
    rgb = rgb if rgb.mode == "RGB" else rgb.convert("RGB")
    if alpha == "drop" or not has_alpha or rgba.getchannel("A").getextrema()[0] == 255:
        return rgb
    opacity = rgba.getchannel("A")
    background = Image.new("RGB", rgb.size, (select_background(rgb, opacity),) * 3)
    return Image.composite(rgb, background, opacity)


def scale_to_8_bits(values: np.ndarray, value_range: tuple[int, ...] | None) -> np.ndarray:
    """Scales `values` linearly from `value_range` (default: 0 to 65535) to uint8.

    Raises:
        ValueError: If more than 1% of `values` are outside `value_range`, or if `value_range` is
            None and the result would be nearly black.
    """
    low, high = value_range or (0, 65_535)
    if value_range is None and 0 < values.max() < 4096:
        raise ValueError(
            f"the maximum 16-bit value is {values.max()}, so the image would be nearly black:"
            " set --config.data.value_range, for example to 0,4095 for 12 bits"
        )
    if np.mean((values < low) | (values > high)) > 0.01:
        raise ValueError(
            f"pixel values range from {values.min()} to {values.max()}, but data.value_range is"
            f" {low} to {high}"
        )
    scaled = (values.clip(low, high).astype(np.int32) - low) * 256 // (high - low + 1)
    return scaled.astype(np.uint8)


def select_background(rgb: Image.Image, opacity: Image.Image) -> int:
    """Returns the background level for alpha compositing: 255, 0 or 128.

    Selects the first level that is close to at most 1% of the pixels of `rgb`, weighted by
    `opacity`. If there is none, selects the level that is close to the fewest.
    """
    pixels = np.asarray(rgb)
    weights = np.asarray(opacity)
    channel_min = pixels.min(axis=-1)
    channel_max = pixels.max(axis=-1)
    low_contrast_weights = {
        level: weights[(channel_min > level - 48) & (channel_max < level + 48)].sum()
        for level in (255, 0, 128)
    }
    return min(
        low_contrast_weights,
        key=lambda level: max(low_contrast_weights[level], 0.01 * weights.sum()),
    )


def load_upright_rgb(
    image: Image.Image, alpha: str, value_range: tuple[int, ...] | None
) -> Image.Image:
    """Returns `image` in mode RGB with its EXIF orientation applied. See `convert_to_rgb`."""
    rgb = convert_to_rgb(image, read_high_depth_values(image), alpha, value_range)
    image.load()
    rgb.info = image.info  # contains the EXIF orientation
    return ImageOps.exif_transpose(rgb)
