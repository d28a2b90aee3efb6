"""The host's part of the augmentation: a uint8 image, and the random values for the device's."""

import functools

import numpy as np
from ml_collections import ConfigDict

from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import Example, ExampleContext
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.inputs.transforms import randaugment, random_boxes, warps
from swin_jax.inputs.transforms.photo_cache import PhotoCache

MIX_GROUP_SIZE = 128  # the official run samples once per GPU, and each holds 128 examples


class TrainTransform:
    """Random resized crop, flip and RandAugment. `augment` is that section of the config."""

    def __init__(self, preprocessing: Preprocessing, augment: ConfigDict) -> None:
        self.preprocessing = preprocessing
        self.augment = augment
        self.photo_cache = PhotoCache(preprocessing.size, augment.min_crop_area)

    def __call__(self, image: LazyImage, label: int, context: ExampleContext) -> Example:
        """Returns "image" and "label", and the keys that `on_device.augment_batch` applies."""
        augment = self.augment
        size = self.preprocessing.size
        rng = context.create_rng()
        if augment.min_crop_area < 1:
            box = random_boxes.sample_crop_box(rng, *image.size, augment.min_crop_area)
            image = self.preprocessing.convert_image(image)
            pixels = self.photo_cache.crop_then_resize(image, box, self.preprocessing.interpolation)
        else:
            pixels = self.preprocessing.resize_image(image)
        if augment.flip and rng.random() < 0.5:
            pixels = warps.flip_horizontally(pixels)
        operations = randaugment.sample_operations(
            rng, augment.randaugment_ops, augment.randaugment_magnitude
        )
        for name, level in operations:
            pixels = randaugment.OPERATIONS[name](pixels, level)

        example = {"image": pixels, "label": np.int32(label)}
        if augment.erase_probability:
            is_erased = rng.random() < augment.erase_probability
            box = random_boxes.sample_erase_box(rng, size) if is_erased else random_boxes.EMPTY_BOX
            example["erase_box"] = np.array(box, np.int32)
        if is_mixing_enabled(augment):
            seed = context.get_shared_seed(MIX_GROUP_SIZE)
            example |= _sample_group_mix(seed, size, augment.mixup_alpha, augment.cutmix_alpha)
        return example


def is_mixing_enabled(augment: ConfigDict) -> bool:
    return bool(augment.mixup_alpha or augment.cutmix_alpha)


@functools.lru_cache(maxsize=16)
def _sample_group_mix(
    seed: tuple[int, ...], size: int, mixup_alpha: float, cutmix_alpha: float
) -> Example:
    blend, box = sample_mix_parameters(np.random.default_rng(seed), size, mixup_alpha, cutmix_alpha)
    return {"mix_blend": np.float32(blend), "mix_box": np.array(box, np.int32)}


def sample_mix_parameters(
    rng: np.random.Generator, size: int, mixup_alpha: float, cutmix_alpha: float
) -> tuple[float, random_boxes.Box]:
    """Returns the partner's weight in every pixel (mixup), and the box that it fills (cutmix)."""
    if cutmix_alpha and (not mixup_alpha or rng.random() < 0.5):
        return 0.0, random_boxes.sample_cutmix_box(rng, size, rng.beta(cutmix_alpha, cutmix_alpha))
    return rng.beta(mixup_alpha, mixup_alpha), random_boxes.EMPTY_BOX
