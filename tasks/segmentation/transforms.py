"""The host's part of the augmentation: a crop with its mask, and the colour jitter's values."""

import dataclasses

import numpy as np

from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import Example, ExampleContext
from swin_jax.inputs.preprocessing import KeepRatioResize
from swin_jax.inputs.sources.masks import IGNORE_INDEX
from swin_jax.inputs.transforms import resizing

_MAX_CLASS_FRACTION = 0.75  # of a crop's pixels; mmsegmentation's cat_max_ratio
_MAX_CROP_ATTEMPTS = 11


@dataclasses.dataclass(frozen=True)
class TrainTransform:
    """Scales, crops and flips an image with its mask, and pads both at the bottom and right."""

    preprocessing: KeepRatioResize
    scale_range: tuple[float, float]
    flip: bool
    jitter: bool

    def __call__(self, image: LazyImage, mask: np.ndarray, context: ExampleContext) -> Example:
        """Returns "image", "label", the "size" before padding and, if it is on, "jitter"."""
        rng = context.create_rng()
        crop_size = self.preprocessing.size
        scale = rng.uniform(*self.scale_range)
        scaled_size = np.array(self.preprocessing.compute_output_size(image.size, scale))
        width, height = np.minimum(scaled_size, crop_size)
        stride = image.size / scaled_size
        for _ in range(_MAX_CROP_ATTEMPTS):
            corner = rng.integers(scaled_size - (width, height) + 1)
            columns, rows = (
                ((corner[axis] + np.arange(length) + 0.5) * stride[axis]).astype(int)
                for axis, length in enumerate((width, height))
            )
            labels = mask[rows][:, columns]
            class_counts = np.bincount(labels.ravel() + 1, minlength=2)[1:]
            if class_counts.max() < _MAX_CLASS_FRACTION * class_counts.sum():
                break
        box = (*corner * stride, *(corner + np.array([width, height])) * stride)
        image = self.preprocessing.convert_image(image)
        pixels = resizing.resize_bilinear(image, (width, height), box)
        if self.flip and rng.random() < 0.5:
            pixels = pixels[:, ::-1]
            labels = labels[:, ::-1]

        padding = [(0, crop_size - height), (0, crop_size - width)]
        example = {
            "image": np.pad(pixels, [*padding, (0, 0)]),
            "label": np.pad(labels, padding, constant_values=IGNORE_INDEX),
            "size": np.array([width, height], np.int32),
        }
        if self.jitter:
            example["jitter"] = sample_color_jitter(rng)
        return example


def sample_color_jitter(rng: np.random.Generator) -> np.ndarray:
    """Returns brightness, contrast, saturation, hue in turns, and contrast again.

    Each adjustment is applied with probability 0.5, and contrast either first or last.
    """
    values = rng.uniform(-32, 32), *rng.uniform(0.5, 1.5, 2), rng.integers(-18, 18) / 180
    brightness, contrast, saturation, hue = np.where(rng.random(4) < 0.5, values, (0, 1, 1, 0))
    first_contrast, last_contrast = rng.permutation([contrast, 1])
    return np.array([brightness, first_contrast, saturation, hue, last_contrast], np.float32)
