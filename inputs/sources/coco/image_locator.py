"""Resolves the image file names of an annotation file against a list of search directories."""

import collections
import functools
import unicodedata
from collections.abc import Sequence

from swin_jax import storage


class ImageLocator:
    """Searches `directories` in order. Each directory is listed at most once."""

    def __init__(self, directories: Sequence[str]) -> None:
        self._directories = directories
        self._list_names = functools.cache(_list_names)

    def locate_images(self, names: Sequence[str]) -> list[str]:
        """Returns the result of `locate_image` for each of `names`."""
        base_name_counts = collections.Counter(name.rpartition("/")[2] for name in names)
        return [
            self.locate_image(name, base_name_counts[name.rpartition("/")[2]] == 1)
            for name in names
        ]

    def locate_image(self, name: str, is_base_name_unique: bool = True) -> str:
        """Returns the path of the image, or the first candidate path if it is missing.

        Args:
            name: The image's "file_name", an absolute or a relative path.
            is_base_name_unique: Whether to fall back to the base name. Labeling tools write paths
                from the machine they ran on, of which only the base name may still be valid.
        """
        if name.startswith("/"):
            candidates = [name]
        else:
            candidates = [f"{directory}/{name}" for directory in self._directories]
        if is_base_name_unique and "/" in name:
            base_name = name.rpartition("/")[2]
            candidates += [f"{directory}/{base_name}" for directory in self._directories]
        for directory, _, base_name in (path.rpartition("/") for path in candidates):
            if stored_name := self._list_names(directory).get(_normalize_name(base_name)):
                return f"{directory}/{stored_name}"
        return candidates[0]


def _list_names(directory: str) -> dict[str, str]:
    """Returns the entry names of `directory` by normalized name, or {} if it cannot be listed."""
    try:
        return {_normalize_name(name): name for name, _ in storage.list_directory(directory or "/")}
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}


def _normalize_name(name: str) -> str:
    """Returns `name` in Unicode NFC, because macOS stores file names in NFD."""
    return unicodedata.normalize("NFC", name)
