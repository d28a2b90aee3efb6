"""Measures the value range of a dataset's 16-bit images, so that a run scales them all equally."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from swin_jax.errors import UnreadableImageError
from swin_jax.inputs import host
from swin_jax.inputs.dataset import Dataset

_PROBE_SAMPLE_SIZE = 64  # images per dataset, to detect 16-bit images
_MEASURE_SAMPLE_SIZE = 2000  # images per dataset, to measure their range


def measure_value_range(datasets: Sequence[Dataset]) -> tuple[int, int] | None:
    """Returns `data.value_range`, or None if a sample of `datasets` has only 8-bit images."""
    if not _measure_images(datasets, _PROBE_SAMPLE_SIZE):
        return None
    lows, highs = zip(*_measure_images(datasets, _MEASURE_SAMPLE_SIZE), strict=True)
    low = min(lows)
    high = max(highs)
    # Rounding up to a power of two adds a margin for unsampled images, and often gives the sensor's
    # range. The range starts at 0 unless one centered on the values is at least 4 times narrower.
    zero_based_width = 2 ** max(high.bit_length(), 8)
    centered_width = 2 ** max((2 * (high - low)).bit_length(), 8)
    if 4 * centered_width > zero_based_width:
        return 0, zero_based_width - 1
    start = min(max((low + high - centered_width) // 2, 0), 2**16 - centered_width)
    return start, start + centered_width - 1


def _measure_images(datasets: Sequence[Dataset], sample_size: int) -> list[tuple[int, int]]:
    """Returns (low, high) for each sampled 16-bit image, excluding outliers such as hot pixels."""

    def measure_image(dataset: Dataset, index: int) -> tuple[int, int] | None:
        try:
            values = dataset.read(index)[0].high_depth_values
        except UnreadableImageError:
            return None
        if values is None:
            return None
        low, high = np.quantile(values, [0.004, 0.996], method="nearest").tolist()
        return low, high

    samples = [
        (dataset, index)
        for dataset in datasets
        for index in range(0, dataset.size, dataset.size // sample_size + 1)
    ]
    with ThreadPoolExecutor(min(host.get_cpu_count(), 16)) as pool:
        ranges = pool.map(lambda sample: measure_image(*sample), samples)
        return [image_range for image_range in ranges if image_range]
