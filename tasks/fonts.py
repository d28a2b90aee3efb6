"""Selects fonts for class and file names: Matplotlib's DejaVu Sans, then system fonts."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Container
from typing import Any

from PIL import ImageDraw, ImageFont

from swin_jax import storage
from swin_jax.errors import escape_unprintable
from swin_jax.logging_setup import get_logger

logger = get_logger(__name__)

_SEARCH_LOCK = threading.Lock()


def get_drawable_name(name: str, replacement: str) -> str:
    """Returns `name` with unprintable characters escaped, if every character has a glyph.

    Otherwise returns `replacement`, and logs a warning once per process.
    """
    text = escape_unprintable(name)
    if all(map(find_font_file, text)):
        return text
    _warn_of_missing_font()
    return replacement


@functools.cache
def find_font_file(character: str) -> str | None:
    """Returns the path of the first font that has a glyph for `character`, or None."""
    default_file = str(storage.get_package_file("matplotlib", "mpl-data/fonts/ttf/DejaVuSans.ttf"))
    if character.isascii():
        return default_file
    with _SEARCH_LOCK:
        if ord(character) in _read_code_points(default_file):
            return default_file
        for file in _list_system_fonts():
            if ord(character) in _read_code_points(file):
                return file
    return None


def draw_text(
    draw: ImageDraw.ImageDraw, position: tuple[float, float], text: str, **options: Any
) -> None:
    """Draws `text`, with each character in a font that has its glyph.

    Args:
        draw: The drawing context.
        position: The (x, y) start of the baseline.
        text: A string for which every character has a font, as `get_drawable_name` returns.
        **options: Passed to `ImageDraw.text`.
    """
    x, y = position
    for file, characters in itertools.groupby(text, find_font_file):
        substring = "".join(characters)
        font = ImageFont.truetype(str(file), 12)
        draw.text((x, y), substring, font=font, anchor="ls", **options)
        x += font.getlength(substring)


def register_font_families(text: str) -> list[str]:
    """Registers the fonts that `text` needs with Matplotlib, and returns their family names."""
    from matplotlib import font_manager  # slow to import

    files = [file for file in dict.fromkeys(map(find_font_file, f" {text}")) if file]
    for file in files[1:]:
        font_manager.fontManager.addfont(file)
    return [font_manager.get_font(file).family_name for file in files]


@functools.cache
def _list_system_fonts() -> list[str]:
    from matplotlib import font_manager

    return sorted(font_manager.findSystemFonts(), key=lambda file: ("Regular" not in file, file))


@functools.cache
def _read_code_points(file: str) -> Container[int]:
    from matplotlib.ft2font import FT2Font

    with contextlib.suppress(OSError, RuntimeError):  # for example, a color bitmap font
        font = FT2Font(file)
        if font.scalable:
            return frozenset(font.get_charmap())
    return ()


@functools.cache
def _warn_of_missing_font() -> None:
    logger.warning(
        "no installed font has glyphs for some class or file names, so the visualizations show"
        " indices instead. Install a font that covers them, such as Noto"
    )
