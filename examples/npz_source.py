"""A new data source: one .npz file with the uint8 arrays SPLIT_images and SPLIT_labels.

MedMNIST's single-label datasets have this layout.

    python main.py --config=examples/npz_source.py --config.data.source=pathmnist.npz
"""

import functools
import hashlib

import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from swin_jax.configs import quickstart
from swin_jax.errors import UserError
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.sources import SOURCES
from swin_jax.inputs.sources.base import Source, SourceRequest, Splits


def is_npz_file(request: SourceRequest) -> bool:
    return request.path.suffix == ".npz"


def open_splits(request: SourceRequest) -> Splits:
    with np.load(request.path) as archive:
        names = [key.removesuffix("_images") for key in archive if key.endswith("_images")]
    return Splits(names, functools.partial(open_split, request))


def open_split(request: SourceRequest, name: str) -> Dataset:
    with np.load(request.path) as archive:
        if not {f"{name}_images", f"{name}_labels"} <= archive.keys():
            raise UserError(f"{request.path} needs the arrays {name}_images and {name}_labels")
        images = archive[f"{name}_images"]
        labels = archive[f"{name}_labels"].reshape(len(images))

    def read_example(index: int) -> tuple[LazyImage, int]:
        """It is pickled for the workers, with the arrays that it refers to."""
        return LazyImage(Image.fromarray(images[index])), int(labels[index])

    def hash_images() -> np.ndarray:
        """Identifies each image, so that none that was trained on is ever scored."""
        digests = (hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
        return np.frombuffer(b"".join(digests), np.uint64)

    return Dataset(
        name=f"{request.path}:{name}",
        size=len(images),
        class_names=tuple(map(str, range(int(labels.max()) + 1))),
        read=read_example,
        labels=labels,
        # A resume compares this, so the file may move but not change.
        fingerprint=hashlib.sha256(images.tobytes() + labels.tobytes()).hexdigest()[:16],
        hash_contents=hash_images,
    )


SOURCES["npz"] = Source(("label",), is_npz_file, open_splits)


def get_config() -> ConfigDict:
    config = quickstart.get_config()
    config.data.source = None
    return config
