"""Reads and resizes an evaluation example. It runs in a thread, or in a worker without JAX."""

from typing import Any

import numpy as np

from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.preprocessing import Preprocessing


def decode_example(
    dataset: Dataset, preprocessing: Preprocessing, index: int
) -> tuple[np.ndarray, Any]:
    """Returns the uint8 pixels and the target of the example `index`."""
    image, target = dataset.read(index)
    return preprocessing.resize_image(image), target
