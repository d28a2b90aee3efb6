"""Preprocessing compared with timm: by pixels if deterministic, by distribution if random."""

import collections
import random

import jax
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import Mixup, auto_augment, create_transform
from timm.data.mixup import cutmix_bbox_and_lam
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation

from helpers import create_task, generate_photos
from swin_jax import configs
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import ExampleContext
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.inputs.transforms import on_device, randaugment, random_boxes
from swin_jax.tasks.classification.transforms import sample_mix_parameters

SAMPLE_COUNT = 10_000


@pytest.fixture
def rng():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return np.random.default_rng(0)


def create_official_transform(size):
    """Returns timm's training transform with the arguments of the official data loader."""
    return create_transform(
        size, is_training=True, color_jitter=0.4, auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25, re_mode="pixel", interpolation="bicubic",
    )  # fmt: skip


def create_timm_randaugment():
    (timm_randaugment,) = (
        transform
        for transform in create_official_transform(224).transforms
        if isinstance(transform, auto_augment.RandAugment)
    )
    return timm_randaugment


def assert_same_distribution(actual, expected):
    """Runs a Kolmogorov-Smirnov test per column. Seeds are fixed, so it is deterministic."""
    result = ks_2samp(np.array(actual, float), np.array(expected, float), axis=0)
    assert np.min(result.pvalue) > 1e-3, result.pvalue


@pytest.mark.parametrize("magnitude", [0, 4.3, 9, 10])
@pytest.mark.parametrize("sign", [1, -1])
def test_randaugment_operations_match_timm_pixels(monkeypatch, magnitude, sign):
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda value: sign * value)
    (photo,) = generate_photos(1, size_range=(100, 200))
    for (name, operation), timm_operation in zip(
        randaugment.OPERATIONS.items(), create_timm_randaugment().ops, strict=True
    ):
        timm_operation.prob = 1
        timm_operation.magnitude = magnitude
        timm_operation.magnitude_std = 0
        actual = operation(np.asarray(photo), sign * magnitude / 10)
        errors = np.abs(actual - np.int32(timm_operation(photo)))
        if name.startswith(("rotate", "shear", "translate")):
            assert errors.mean() < 0.25, name
        else:
            assert not errors.any(), name


def test_randaugment_sampling_matches_timm_distribution(rng):
    timm_randaugment = create_timm_randaugment()
    # Each timm operation appends its (name, level) to a list instead of transforming an image.
    for name, operation in zip(randaugment.OPERATIONS, timm_randaugment.ops, strict=True):
        operation.level_fn = lambda level, _: (auto_augment._randomly_negate(level / 10),)
        operation.aug_fn = lambda applied, level, name=name, **_: [*applied, (name, level)]
    actual = [randaugment.sample_operations(rng, 2, 9) for _ in range(SAMPLE_COUNT)]
    expected = [timm_randaugment([]) for _ in range(SAMPLE_COUNT)]
    assert_same_distribution(list(map(len, actual)), list(map(len, expected)))
    assert_same_distribution(
        [level for sample in actual for _, level in sample],
        [level for sample in expected for _, level in sample],
    )
    counts = collections.Counter(name for sample in actual for name, _ in sample)
    assert [counts[name] for name in randaugment.OPERATIONS] == pytest.approx(
        [SAMPLE_COUNT / 15] * 15, rel=0.15
    )


@pytest.mark.parametrize("size", [(500, 375), (90, 800)])
def test_crop_boxes_match_timm_distribution(rng, size):
    image = Image.new("RGB", size)
    crop = RandomResizedCropAndInterpolation(224)
    expected = [crop.get_params(image, crop.scale, crop.ratio) for _ in range(SAMPLE_COUNT)]
    boxes = [random_boxes.sample_crop_box(rng, *size, 0.08) for _ in range(SAMPLE_COUNT)]
    actual = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]
    assert_same_distribution(actual, expected)


def test_erase_boxes_match_timm_distribution(rng):
    erase = RandomErasing(1.0, mode="const", device="cpu")
    expected = []
    for _ in range(SAMPLE_COUNT):
        erased_mask = erase(torch.ones(1, 64, 64))[0] == 0
        expected.append(Image.fromarray(erased_mask.numpy()).getbbox())
    actual = [random_boxes.sample_erase_box(rng, 64) for _ in range(SAMPLE_COUNT)]
    assert_same_distribution(actual, expected)


def test_mix_parameters_match_timm_distribution(rng):
    mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0)
    expected = []
    actual = []
    for _ in range(SAMPLE_COUNT):
        mix_lambda, is_cutmix = mixup._params_per_batch()
        if is_cutmix:
            _, mix_lambda = cutmix_bbox_and_lam((224, 224), mix_lambda)
        expected.append((is_cutmix, mix_lambda))
        blend, (left, top, right, bottom) = sample_mix_parameters(rng, 224, 0.8, 1.0)
        actual.append((blend == 0, 1 - blend - (right - left) * (bottom - top) / 224**2))
    assert_same_distribution(actual, expected)


def test_training_pipeline_matches_timm_image_statistics(rng):
    config = configs.load("swin_t")
    config.image_size = 32
    config.augment.update(mixup_alpha=0.0, cutmix_alpha=0.0)
    (photo,) = generate_photos(1, size_range=(150, 200))
    dataset = Dataset("one", 1, ("a",), lambda index: (LazyImage(photo), 0))
    train_transform = create_task(config, dataset.class_names).create_train_transform(dataset)
    examples = [
        train_transform(*dataset.read(0), ExampleContext(config.seed, step, 0))
        for step in range(SAMPLE_COUNT)
    ]
    batch = {key: np.stack([example[key] for example in examples]) for key in examples[0]}
    keys = jax.random.split(jax.random.key(0), len(batch["image"]))
    actual = np.asarray(on_device.augment_batch(batch, Preprocessing(), 1, keys)[0])
    transform = create_official_transform(32)
    expected = np.stack([transform(photo).permute(1, 2, 0) for _ in range(SAMPLE_COUNT)])

    def compute_statistics(images):
        vertical_gradient = np.abs(np.diff(images, axis=1)).mean(axis=(1, 2, 3))
        left_right_difference = (images[:, :, :16] - images[:, :, 16:]).mean(axis=(1, 2, 3))
        moments = [images.mean(axis=(1, 2)), images.std(axis=(1, 2))]
        return np.column_stack([*moments, vertical_gradient, left_right_difference])

    assert_same_distribution(compute_statistics(actual), compute_statistics(expected))


@pytest.mark.parametrize(
    "preprocessing",
    [
        Preprocessing(224, 0.875),
        Preprocessing(224, 0.9),
        Preprocessing(224, 1.0),
        Preprocessing(384, 1.0, squash=True),
        Preprocessing(96, 0.8, True, "bilinear", (0.5, 0.4, 0.3), (0.5, 0.6, 0.7)),
    ],
)
def test_eval_preprocessing_matches_timm_pixels(preprocessing):
    transform = create_transform(
        preprocessing.size,
        crop_pct=preprocessing.crop,
        crop_mode="squash" if preprocessing.squash else "center",
        interpolation=preprocessing.interpolation,
        mean=preprocessing.mean,
        std=preprocessing.std,
    )
    for photo in generate_photos(30, size_range=(50, 420)):
        for actual in (
            on_device.normalize_images(preprocessing.resize_image(LazyImage(photo)), preprocessing),
            preprocessing([photo])[0],
        ):
            np.testing.assert_allclose(actual, transform(photo).permute(1, 2, 0), atol=1e-6, rtol=0)
