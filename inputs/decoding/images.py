"""Decodes image files to RGB with EXIF orientation, for training, evaluation and prediction."""

import contextlib
import copy
import io
import struct
import warnings
from collections.abc import Iterator

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, TiffImagePlugin

from swin_jax import storage
from swin_jax.errors import UnreadableImageError, UserError
from swin_jax.inputs.decoding import conversion, jpeg
from swin_jax.inputs.file_list import is_permanent_error
from swin_jax.inputs.transforms.random_boxes import Box

pillow_heif.register_heif_opener()
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "PPM")
# The most common extensions come first: listing a dataset tests them in order on a million names.
EXTENSIONS = (
    ".jpeg",
    ".jpg",
    *(
        extension
        for extension, image_format in Image.registered_extensions().items()
        if image_format in FORMATS
    ),
)
MAX_PIXELS = 178_956_970  # Pillow's default limit, enforced here even if a program disables it
# Pillow emits this warning at MAX_PIXELS / 2.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

# ImageNet's channel statistics, for pixel values in [0, 1].
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)

# EXIF orientation -> (transpose, row step, column step). The transpose is applied first.
_ORIENTATION_TRANSFORMS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class LazyImage:
    """An opened image. JPEGs are decoded on demand, and only up to the last requested row.

    Args:
        source: The bytes of an image file, or a Pillow image.
        name: Identifies the image in error messages.

    Attributes:
        size: (width, height) after applying the EXIF orientation.
        decode_scales: The values of `scale` that `decode_pixels` supports.
        jpeg_content: The file's bytes if it is a JPEG that is decoded on demand, otherwise None.
        high_depth_values: The stored pixel values if they have more than 8 bits, otherwise None.
    """

    def __init__(self, source: bytes | Image.Image, name: str = "in memory") -> None:
        self._name = name
        self._source = source
        self._alpha = "composite"
        self._value_range: tuple[int, ...] | None = (0, 65_535)
        self.high_depth_values: np.ndarray | None = None
        self._jpeg = jpeg.parse_header(source) if isinstance(source, bytes) else None
        with self._translate_errors():
            if self._jpeg:
                size = self._jpeg.size
                _check_size(size)
                self._orientation = (
                    _read_orientation(self._open_source()) if self._jpeg.has_metadata else 1
                )
            else:
                self._source = image = self._open_source()
                _check_size(image.size)
                self.high_depth_values = conversion.read_high_depth_values(image)
                image.load()  # applies a TIFF's orientation, and reads a PNG's EXIF chunk
                size = image.size
                self._orientation = _read_orientation(image)
        is_transposed, _, _ = _ORIENTATION_TRANSFORMS[self._orientation]
        self.size = (size[1], size[0]) if is_transposed else size
        self.jpeg_content = self._jpeg.content if self._jpeg else None
        self.decode_scales = (1, 2, 4, 8) if self._jpeg else (1,)

    def with_conversion(self, alpha: str, value_range: tuple[int, ...] | None) -> "LazyImage":
        """Returns a copy that decodes with the given `data.alpha` and `data.value_range`."""
        converted = copy.copy(self)
        converted._alpha = alpha
        converted._value_range = value_range
        return converted

    def match_size(self, size: tuple[int, ...]) -> "LazyImage":
        """Returns a copy without EXIF orientation if only the copy has `size`, otherwise `self`."""
        is_transposed, _, _ = _ORIENTATION_TRANSFORMS[self._orientation]
        if self.size == size or self.size != size[::-1] or not is_transposed:
            return self
        unrotated = copy.copy(self)
        unrotated.size = (size[0], size[1])
        unrotated._orientation = 1
        return unrotated

    def decode_pixels(self, row_count: int = MAX_PIXELS, scale: int = 1) -> np.ndarray:
        """Decodes at least the first `row_count` rows of the image downscaled by `scale`.

        Returns:
            A (rows, width, 4) uint8 array in RGBX order, with the EXIF orientation applied.
        """
        row_count = row_count if self._orientation == 1 else MAX_PIXELS
        if not self._jpeg or (pixels := self._jpeg.decode_rows(row_count, scale)) is None:
            with self._translate_errors():
                image = self._open_source()
                if scale > 1:
                    image.draft(None, (image.width // scale, image.height // scale))
                rgb = conversion.convert_to_rgb(
                    image, self.high_depth_values, self._alpha, self._value_range
                )
                pixels = np.frombuffer(rgb.tobytes("raw", "RGBX"), np.uint8)
                pixels = pixels.reshape(image.height, image.width, 4)
        is_transposed, row_step, column_step = _ORIENTATION_TRANSFORMS[self._orientation]
        return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::row_step, ::column_step]

    def scale_box(self, box: Box, scale: int) -> tuple[float, ...]:
        """Returns the coordinates of `box` in the output of `decode_pixels(scale=scale)`."""
        _, row_step, column_step = _ORIENTATION_TRANSFORMS[self._orientation]
        # If `scale` does not divide the size, the last pixel is partial. A flip moves it first.
        x_offset = -self.size[0] % scale if column_step < 0 else 0
        y_offset = -self.size[1] % scale if row_step < 0 else 0
        offsets = (x_offset, y_offset, x_offset, y_offset)
        return tuple((edge + offset) / scale for edge, offset in zip(box, offsets, strict=True))

    def image(self) -> Image.Image:
        """Returns the complete image in mode RGB, with the EXIF orientation applied."""
        return Image.fromarray(self.decode_pixels()[..., :3])

    def _open_source(self) -> Image.Image:
        if isinstance(self._source, bytes):
            return Image.open(io.BytesIO(self._source), formats=FORMATS)
        return self._source

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raises every exception except MemoryError as UnreadableImageError."""
        try:
            yield
        except MemoryError:
            raise
        except Image.UnidentifiedImageError as error:
            reason = (
                _describe_unsupported_tiff(self._source)
                or f"unrecognized format; expected one of {', '.join(FORMATS)}"
            )
            raise UnreadableImageError(self._name, reason) from error
        except Image.DecompressionBombError as error:
            reason = f"the image exceeds the limit of {MAX_PIXELS:,} pixels"
            raise UnreadableImageError(self._name, reason) from error
        except Exception as error:  # Pillow's plugins have no narrower common base class
            raise UnreadableImageError(self._name, str(error)) from error


def create_noise_image(rng: np.random.Generator, size: tuple[int, int]) -> LazyImage:
    """Returns an RGB image of uniform noise with `size` = (width, height)."""
    return LazyImage(Image.frombytes("RGB", size, rng.bytes(3 * size[0] * size[1])))


def open_file(file: str) -> LazyImage:
    """Opens `file`, detecting the format from its content and ignoring its extension."""
    return LazyImage(read_file(file), file)


def read_file(file: str) -> bytes:
    """Returns the bytes of an image or mask file."""
    try:
        return storage.read_bytes(file)
    except OSError as error:
        if is_permanent_error(error):
            raise UnreadableImageError(file, error.strerror or type(error).__name__) from error
        # A disk or network failure does not mean the image is corrupt, so it must not be replaced.
        raise UserError(f"cannot read {file}: {error}") from error


def _describe_unsupported_tiff(source: bytes | Image.Image) -> str:
    """Returns the reason why Pillow cannot open `source`, or "" if it is not a TIFF."""
    if isinstance(source, bytes):
        with contextlib.suppress(SyntaxError, ValueError, LookupError, struct.error):
            tags = TiffImagePlugin.ImageFileDirectory_v2(source[:8])
            stream = io.BytesIO(source)
            stream.seek(tags.next)
            tags.load(stream)
            return (
                f"unsupported TIFF with {tags[TiffImagePlugin.SAMPLESPERPIXEL]} bands of"
                f" {tags[TiffImagePlugin.BITSPERSAMPLE][0]} bits: save 1 or 3 bands of 8 or 16 bits"
            )
    return ""


def _check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Image.DecompressionBombError


def _read_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation of `image`, or 1 if it is missing or invalid."""
    # ImageOps.exif_transpose would rewrite the other tags, and fail on malformed ones.
    with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        if orientation in _ORIENTATION_TRANSFORMS:
            return int(orientation)
    return 1
