"""Random crops of large JPEG photos, from a copy that is reduced once and kept on disk.

A crop always comes from the reduced copy, so its pixels do not depend on what the cache holds.
"""

import hashlib
import math

import google_crc32c
import numpy as np
import PIL
import simplejpeg
from PIL import Image

from swin_jax.disk_cache import DiskCache, get_data_cache_settings
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.transforms import resizing
from swin_jax.inputs.transforms.random_boxes import Box

_FORMAT_VERSION = 1  # increment it when `_reduce_photo` gives other pixels
_MIN_PHOTO_PIXELS = 3_000_000
_MIN_REDUCTION = 1.75
# The decoder downscales at no cost, so its result is used within this factor of the target size.
_SIZE_TOLERANCE = 1.15
_OFFICIAL_MIN_CROP_AREA = 0.08
_MIN_CROP_ASPECT_RATIO = 3 / 4
_DEFAULT_MAX_BYTES = 20e9
_PARTITION_COUNT = 64
# Each epoch is a uniform shuffle, so replacing a photo that is in use cannot raise the hit rate.
_MIN_IDLE_SECONDS = 24 * 3600


class PhotoCache:
    """Crops images to `size` pixels, for boxes of at least `min_crop_area` of the image."""

    def __init__(self, size: int, min_crop_area: float) -> None:
        directory, max_bytes = get_data_cache_settings()
        max_bytes = _DEFAULT_MAX_BYTES if max_bytes is None else max_bytes
        self._cache = DiskCache(
            directory / "photos", max_bytes, _PARTITION_COUNT, _MIN_IDLE_SECONDS
        )
        self._size = size
        # The smallest crop of a reduced photo has about `size` pixels on its shorter side.
        min_area = min(min_crop_area, _OFFICIAL_MIN_CROP_AREA)
        self._reduced_pixel_count = size**2 / (min_area * _MIN_CROP_ASPECT_RATIO)

    def crop_then_resize(self, image: LazyImage, box: Box, interpolation: str) -> np.ndarray:
        """Returns `resizing.crop_then_resize`, which it approximates for a large JPEG."""
        pixel_count = math.prod(image.size)
        reduction = math.sqrt(pixel_count / self._reduced_pixel_count)
        reduction = min(reduction, min(image.size) / self._size)  # for panoramas
        is_large = pixel_count >= _MIN_PHOTO_PIXELS and reduction >= _MIN_REDUCTION
        if not (is_large and image.jpeg_content and interpolation == "bicubic"):
            return resizing.crop_then_resize(image, box, self._size, interpolation)

        max_scale = reduction * _SIZE_TOLERANCE
        scale = max(scale for scale in image.decode_scales if scale <= max_scale)
        decoded_size = [math.ceil(side / scale) for side in image.size]
        factor = 1 if reduction / scale < _SIZE_TOLERANCE else scale / reduction
        width, height = (math.ceil(side * factor) for side in decoded_size)
        key = f"{_identify_content(image.jpeg_content)} {image.size} {scale} {width} {height}"
        if content := self._cache.read_value(key):
            pixels = np.frombuffer(content, np.uint8).reshape(height, width, 4)
        else:
            pixels = _reduce_photo(image, scale, (width, height))
            self._cache.write_value(key, pixels.tobytes())
        ratios = [width / decoded_size[0], height / decoded_size[1]] * 2
        edges = np.minimum(np.multiply(image.scale_box(box, scale), ratios), [width, height] * 2)
        return resizing.resize_region(pixels, edges.tolist(), (self._size, self._size))


def _reduce_photo(image: LazyImage, scale: int, size: tuple[int, int]) -> np.ndarray:
    """Decodes `image` downscaled by `scale`, and returns it at `size` as contiguous RGBX."""
    pixels = image.decode_pixels(scale=scale)
    height, width, _ = pixels.shape
    if (width, height) == size:
        # Each pixel is copied as one uint32, which is faster for a rotated photo.
        return np.ascontiguousarray(pixels.view(np.uint32)).view(np.uint8)
    resized = resizing.resize_region(pixels, (0, 0, width, height), size)
    return np.asarray(Image.fromarray(resized).convert("RGBX"))


def _identify_content(content: bytes) -> str:
    """Covers every byte with a CRC, because SHA-256 of a whole photo takes as long as a crop."""
    sample_hash = hashlib.sha256(content[:: len(content) // 4096 + 1]).hexdigest()
    versions = f"{_FORMAT_VERSION} {simplejpeg.__version__} {PIL.__version__}"
    return f"{versions} {len(content)} {google_crc32c.value(content)} {sample_hash}"
