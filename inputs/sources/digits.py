"""The UCI handwritten digits (E. Alpaydin, C. Kaynak) that scikit-learn includes, at 8x8 pixels."""

import numpy as np
from PIL import Image

from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.sources.base import SourceRequest


def open_split(request: SourceRequest, split_name: str) -> Dataset:
    """Opens "validation", which is every fifth image, or "train", which is the others."""
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    is_selected = (np.arange(len(digits.target)) % 5 == 0) == (split_name == "validation")
    pixels = np.round(digits.images[is_selected] * 255 / 16).astype(np.uint8)
    labels = digits.target[is_selected]

    def read_example(index: int) -> tuple[LazyImage, int]:
        return LazyImage(Image.fromarray(pixels[index])), int(labels[index])

    return Dataset(f"digits:{split_name}", len(labels), tuple("0123456789"), read_example)
