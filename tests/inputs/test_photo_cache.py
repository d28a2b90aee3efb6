"""Tests that crops of large photos are the same with any cache, and close to Pillow's."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from helpers import generate_photos
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.transforms import random_boxes, resizing
from swin_jax.inputs.transforms.photo_cache import PhotoCache

SIZE = 224


def encode_photo(size=(2803, 2101), orientation=1, seed=0):
    (photo,) = generate_photos(1, seed, size_range=(400, 420))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    photo.resize(size).save(file, "JPEG", quality=90, exif=exif)
    return file.getvalue()


def crop_photo(content, count=6):
    """Returns `count` seeded boxes, and their crops through a new `PhotoCache`."""
    cache = PhotoCache(SIZE, min_crop_area=0.08)
    image = LazyImage(content)
    rng = np.random.default_rng(0)
    boxes = [random_boxes.sample_crop_box(rng, *image.size, 0.08) for _ in range(count - 1)]
    boxes.append((0, 0, *image.size))
    return boxes, np.array([cache.crop_then_resize(image, box, "bicubic") for box in boxes])


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIN_JAX_DATA_CACHE", str(tmp_path))
    return tmp_path / "photos"


def list_entries(cache_directory):
    return [path for path in cache_directory.glob("*/*") if path.name != "lock"]


def test_crops_are_identical_with_a_disabled_cold_warm_or_corrupt_cache(
    cache_directory, monkeypatch
):
    content = encode_photo()
    with monkeypatch.context() as patch:
        patch.setenv("SWIN_JAX_DATA_CACHE_GB", "0")
        _, expected = crop_photo(content, 2)
    assert not list_entries(cache_directory)
    np.testing.assert_array_equal(crop_photo(content, 2)[1], expected)
    with monkeypatch.context() as patch:
        patch.delattr(LazyImage, "decode_pixels")
        np.testing.assert_array_equal(crop_photo(content, 2)[1], expected)
    (entry,) = list_entries(cache_directory)
    entry.write_bytes(entry.read_bytes()[::-1])
    np.testing.assert_array_equal(crop_photo(content, 2)[1], expected)


def test_each_photo_has_its_own_entry(cache_directory):
    first, second = (crop_photo(encode_photo(seed=seed), 1)[1] for seed in (0, 1))
    assert (first != second).any()
    assert len(list_entries(cache_directory)) == 2


@pytest.mark.parametrize(
    ("size", "orientation"),
    [((2803, 2101), 1), ((2803, 2101), 3), ((2803, 2101), 8), ((4031, 3023), 6)],
)
def test_crops_are_close_to_pillows_of_the_original(size, orientation):
    content = encode_photo(size, orientation)
    original = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    for box, actual in zip(*crop_photo(content), strict=True):
        expected = np.asarray(original.crop(box).resize((SIZE, SIZE), Image.Resampling.BICUBIC))
        assert np.abs(actual - expected.astype(float)).mean() < 1


def test_photo_below_3_megapixels_is_not_reduced(cache_directory):
    content = encode_photo((2000, 1400))
    for box, actual in zip(*crop_photo(content, 2), strict=True):
        expected = resizing.crop_then_resize(LazyImage(content), box, SIZE, "bicubic")
        np.testing.assert_array_equal(actual, expected)
    assert not cache_directory.exists()
