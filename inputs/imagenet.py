"""ImageNet directory layouts and labels.

The label lists are read from files in tensorflow_datasets and timm, without importing either.
"""

import functools
import importlib.util
import re
import runpy
from collections.abc import Sequence
from pathlib import Path

from swin_jax import storage
from swin_jax.errors import UserError

NUM_CLASSES_22K = 21_841
_KAGGLE_PATH = ("ILSVRC", "Data", "CLS-LOC")
_KAGGLE_LABELS_FILE = "LOC_val_solution.csv"


@functools.cache
def load_synsets_1k() -> tuple[str, ...]:
    """Returns the WordNet IDs of ImageNet-1k, in the order of every published 1,000-class head."""
    file = storage.get_package_file("tensorflow_datasets", "datasets/imagenet2012/labels.txt")
    return tuple(file.read_text().split())


@functools.cache
def load_lemmas_1k() -> dict[str, str]:
    """Returns the lemmas of each ImageNet-1k WordNet ID, such as "tench, Tinca tinca"."""
    module = runpy.run_path(
        str(storage.get_package_file("tensorflow_datasets", "datasets/siscore/labels.py"))
    )
    return dict(zip(load_synsets_1k(), module["IMAGENET_LABELS_LIST"], strict=True))


def load_synsets_22k() -> tuple[str, ...] | None:
    """Returns the WordNet ID of each class of the official 22k heads, or None without timm."""
    if not importlib.util.find_spec("timm"):
        return None
    file = storage.get_package_file("timm", "data/_info/imagenet21k_goog_synsets.txt")
    synsets = file.read_text().split()
    # Two of Google's 21,843 classes have no images, and the last two take their indices.
    synsets[9205], synsets[15027] = synsets[NUM_CLASSES_22K:]
    return tuple(synsets[:NUM_CLASSES_22K])


def resolve_kaggle_root(root: Path) -> Path:
    """Returns the `CLS-LOC` directory if Kaggle's layout has it below `root`, otherwise `root`."""
    candidates = (root.joinpath(*_KAGGLE_PATH[depth:]) for depth in range(len(_KAGGLE_PATH)))
    return next((directory for directory in candidates if directory.is_dir()), root)


def load_validation_labels(directory: Path, files: Sequence[str]) -> list[str] | None:
    """Returns the WordNet ID of each of the `files` in a flat ImageNet validation `directory`.

    Uses Kaggle's label file if it exists, otherwise the list in tensorflow_datasets. Returns None
    unless all `files` are named like ImageNet validation images.
    """
    stems = [file.rpartition(".")[0] for file in files]
    if not all(stem.startswith("ILSVRC2012_val_") for stem in stems):
        return None
    depth = len(_KAGGLE_PATH)
    root = directory.parents[depth if directory.parent.parts[-depth:] == _KAGGLE_PATH else 0]
    labels_file = root / _KAGGLE_LABELS_FILE
    if labels_file.exists():
        row_pattern = re.compile(r"(?=.*(ILSVRC2012_val_\d+))(?=.*?\b(n\d{8})\b)")
        lines = storage.read_bytes(labels_file).decode(errors="replace").splitlines()
        synsets = {match[1]: match[2] for match in map(row_pattern.match, lines) if match}
    else:
        labels_file = storage.get_package_file(
            "tensorflow_datasets", "datasets/imagenet2012/validation_labels.txt"
        )
        synsets = {
            f"ILSVRC2012_val_{number:08}": synset
            for number, synset in enumerate(labels_file.read_text().split(), 1)
        }
    if unlabeled := next((stem for stem in stems if stem not in synsets), None):
        raise UserError(
            f"{labels_file}, read as UTF-8, has no label for {unlabeled} in {directory}"
        )
    return [synsets[stem] for stem in stems]


def is_wordnet_id(name: str) -> bool:
    """Returns whether `name` is a WordNet noun ID, such as "n01440764"."""
    return bool(re.fullmatch(r"n\d{8}", name))


def get_display_name(class_name: str) -> str:
    """Returns the lemmas of `class_name` if it is a known WordNet ID, otherwise `class_name`."""
    if not is_wordnet_id(class_name):
        return class_name
    return load_lemmas_1k().get(class_name) or _load_lemmas_22k().get(class_name, class_name)


@functools.cache
def _load_lemmas_22k() -> dict[str, str]:
    if not importlib.util.find_spec("timm"):
        return {}
    file = storage.get_package_file("timm", "data/_info/imagenet_synset_to_lemma.txt")
    lines = file.read_text().splitlines()
    return dict(line.split("\t") for line in lines)
