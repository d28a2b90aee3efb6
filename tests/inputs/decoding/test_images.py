"""Tests decoding, resizing and RandAugment against Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from helpers import generate_photos
from swin_jax.errors import UnreadableImageError
from swin_jax.inputs.decoding import images
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.transforms import randaugment, random_boxes, resizing, warps

JPEG_VARIANTS = [
    ("RGB", {"subsampling": 0}),
    ("RGB", {"subsampling": 1}),
    ("RGB", {"subsampling": 2, "optimize": True}),
    ("RGB", {"restart_marker_blocks": 3}),
    ("RGB", {"progressive": True}),
    ("RGB", {"keep_rgb": True}),
    ("L", {}),
    ("CMYK", {}),
]


def encode_image(image, image_format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def decode_with_pillow(content):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")


def create_exif(orientation):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Make: "maker"})
    return exif


def compute_mean_error(actual, expected):
    return np.abs(actual - np.int32(expected)).mean()


def assert_decodes_like_pillow(content):
    """Positive control for rejection tests, which would also pass if every decode failed."""
    np.testing.assert_array_equal(LazyImage(content).image(), decode_with_pillow(content))


def test_open_file_decodes_each_format_to_rgb(tmp_path):
    (photo,) = generate_photos(1)
    gray = photo.convert("L")
    palette = photo.quantize(16)
    gray_16_bit = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    cases = [
        (photo, "PNG", {}, photo),
        (photo.convert("RGBA"), "PNG", {}, photo),
        (gray.convert("LA"), "PNG", {}, gray),
        (palette, "PNG", {"transparency": bytes([255] * 16)}, palette),
        (photo.convert("CMYK"), "TIFF", {}, photo),
        (photo, "WEBP", {"lossless": True}, photo),
        (gray, "GIF", {}, gray),
        *((gray_16_bit, image_format, {}, gray) for image_format in ("PNG", "TIFF", "PPM")),
        *(
            (
                photo.rotate(90, expand=True),
                image_format,
                {"exif": create_exif(6), "lossless": True},
                photo,
            )
            for image_format in ("PNG", "TIFF", "WEBP")
        ),
    ]
    for source, image_format, options, expected in cases:
        source.save(tmp_path / "image.jpg", image_format, **options)
        lazy_image = images.open_file(str(tmp_path / "image.jpg"))
        assert lazy_image.size == photo.size
        np.testing.assert_array_equal(
            lazy_image.image(), expected.convert("RGB"), err_msg=f"{source.mode} {image_format}"
        )


@pytest.mark.parametrize(("mode", "options"), JPEG_VARIANTS)
def test_partial_jpeg_decode_matches_top_rows_of_full_decode(mode, options):
    for photo in generate_photos(4):
        content = encode_image(photo.convert(mode), **options) + b"data after the end marker"
        lazy_image = LazyImage(content)
        expected = np.asarray(decode_with_pillow(content))
        for row_count in range(1, photo.height + 1):
            np.testing.assert_array_equal(
                lazy_image.decode_pixels(row_count)[:row_count, :, :3], expected[:row_count]
            )


def test_baseline_jpeg_decode_stops_after_requested_rows():
    (photo,) = generate_photos(1, size_range=(200, 300))
    assert LazyImage(encode_image(photo)).decode_pixels(30, 4).shape == (
        32,
        -(-photo.width // 4),
        4,
    )


@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_matches_pillow_despite_malformed_tag(orientation):
    (photo,) = generate_photos(1)
    content = encode_image(photo, exif=create_exif(orientation))
    # Relabel the ASCII tag Make as XResolution, which must be a rational.
    malformed = content.replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02", 1)
    assert malformed != content
    lazy_image = LazyImage(malformed)
    expected = decode_with_pillow(content)
    assert lazy_image.size == expected.size
    np.testing.assert_array_equal(lazy_image.decode_pixels(5)[:5, :, :3], np.asarray(expected)[:5])


@pytest.mark.parametrize("image_format", ["JPEG", "PNG"])
def test_unreadable_exif_is_ignored(image_format):
    content = encode_image(
        next(generate_photos(1)), image_format, exif=b"Exif\0\0not a TIFF header"
    )
    np.testing.assert_array_equal(LazyImage(content).image(), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize(("mode", "options"), JPEG_VARIANTS)
def test_truncated_jpeg_is_rejected_even_for_first_row(mode, options):
    content = encode_image(next(generate_photos(1)).convert(mode), **options)
    assert_decodes_like_pillow(content)
    for length in range(0, len(content) - 20, 17):
        with pytest.raises(UnreadableImageError, match="cannot read the image truncated: "):
            LazyImage(content[:length], "truncated").decode_pixels(1)


@pytest.mark.parametrize(("mode", "options"), JPEG_VARIANTS)
def test_corrupt_jpeg_is_rejected_exactly_when_pillow_rejects_it(mode, options):
    content = encode_image(next(generate_photos(1, size_range=(100, 200))).convert(mode), **options)
    assert_decodes_like_pillow(content)
    offset = len(content) * 2 // 3
    for corrupt in content[:offset] + content, content[:offset] + b"\xff\x55" + content[offset:]:
        try:
            expected = decode_with_pillow(corrupt)
        except OSError:
            with pytest.raises(UnreadableImageError):
                LazyImage(corrupt).decode_pixels(1)
        else:
            np.testing.assert_array_equal(LazyImage(corrupt).image(), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "progressive", "PNG", "GIF", "WEBP", "TIFF"])
def test_corrupt_bytes_decode_deterministically_or_raise_unreadable_error(image_format):
    rng = np.random.default_rng(0)
    (photo,) = generate_photos(1)
    valid_content = (
        encode_image(photo, progressive=True)
        if image_format == "progressive"
        else encode_image(photo, image_format)
    )
    assert_decodes_like_pillow(valid_content)
    decoded_count = 0
    for _ in range(100):
        content = np.frombuffer(valid_content, np.uint8).copy()
        content[rng.integers(len(valid_content), size=2)] = [255, rng.integers(256)]
        try:
            lazy_image = LazyImage(content.tobytes())
            if lazy_image.size[0] * lazy_image.size[1] < 10**6:
                first_pixels = lazy_image.decode_pixels().copy()
                # Fill the memory that the next decode reuses, to expose uninitialized pixels.
                np.full(first_pixels.size, rng.integers(256), np.uint8)
                np.testing.assert_array_equal(lazy_image.decode_pixels(), first_pixels)
                assert first_pixels.shape[1::-1] == lazy_image.size
                decoded_count += 1
        except UnreadableImageError:
            pass
    if image_format != "PNG":  # PNG has checksums, so every corrupt copy may be rejected
        assert decoded_count > 0


@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_image_over_pixel_limit_is_rejected_from_header(monkeypatch, pillow_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    small_image = Image.new("RGB", (23, 17))
    jpeg = encode_image(small_image)
    png = encode_image(small_image, "PNG")
    assert_decodes_like_pillow(jpeg)
    assert_decodes_like_pillow(png)
    oversized_jpeg = jpeg.replace(struct.pack(">HH", 17, 23), struct.pack(">HH", 60_000, 60_000))
    header = b"IHDR" + struct.pack(">II5B", 60_000, 60_000, 8, 2, 0, 0, 0)
    oversized_png = png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:]
    for content in oversized_jpeg, oversized_png:
        with pytest.raises(UnreadableImageError, match="limit of 178,956,970 pixels"):
            LazyImage(content)


@pytest.mark.parametrize("values", [np.float32([[0.5]]), np.int32([[70_000]]), np.int32([[-1]])])
def test_values_without_standard_range_are_rejected(values):
    in_range = encode_image(Image.fromarray(np.int32([[65_535]])), "TIFF")
    np.testing.assert_array_equal(LazyImage(in_range).image(), [[[255, 255, 255]]])
    with pytest.raises(UnreadableImageError, match="no standard range"):
        LazyImage(encode_image(Image.fromarray(values), "TIFF")).decode_pixels()


def create_noise_image(rng, max_side):
    """Returns uniform noise, the worst case for rounding and overshoot, with sides from 1 pixel."""
    height, width = np.exp(rng.uniform(0, np.log(max_side), 2)).astype(int)
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
def test_resize_then_crop_equals_pillow(interpolation):
    rng = np.random.default_rng(0)
    for _ in range(100):
        image = create_noise_image(rng, 1200)
        size = int(rng.integers(1, 60))
        resized_size = tuple((size + rng.integers(0, 40, 2)).tolist())
        left, top = (round((side - size) / 2) for side in resized_size)
        expected = image.resize(resized_size, Image.Resampling[interpolation.upper()])
        np.testing.assert_array_equal(
            resizing.resize_then_crop(LazyImage(image), resized_size, size, interpolation),
            expected.crop((left, top, left + size, top + size)),
        )


def test_crop_then_resize_is_within_two_levels_of_pillow():
    rng = np.random.default_rng(0)
    for image in [
        *generate_photos(20, size_range=(20, 400)),
        *(create_noise_image(rng, 1200) for _ in range(100)),
    ]:
        box = random_boxes.sample_crop_box(rng, *image.size, 0.08)
        actual = resizing.crop_then_resize(LazyImage(image), box, 48, "bicubic")
        errors = np.abs(actual - np.int32(image.crop(box).resize((48, 48))))
        assert errors.max() <= 2
        assert errors.mean() < 0.15
        bilinear = resizing.crop_then_resize(LazyImage(image), box, 9, "bilinear")
        assert not compute_mean_error(
            bilinear, image.crop(box).resize((9, 9), Image.Resampling.BILINEAR)
        )


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
@pytest.mark.parametrize(
    ("mode", "options"), [JPEG_VARIANTS[2], JPEG_VARIANTS[4], JPEG_VARIANTS[6]]
)
def test_crop_with_downscaled_jpeg_decode_is_close_to_pillow(mode, options, orientation):
    rng = np.random.default_rng(0)
    for photo in generate_photos(2, size_range=(390, 420)):
        photo = Image.fromarray(np.tile(photo, (3, 3, 1)))
        content = encode_image(
            photo.convert(mode), exif=create_exif(orientation), quality=90, **options
        )
        lazy_image = LazyImage(content)
        reference = decode_with_pillow(content)
        for size in (8, 48, 96):
            box = random_boxes.sample_crop_box(rng, *lazy_image.size, 0.5)
            actual = resizing.crop_then_resize(lazy_image, box, size, "bicubic")
            assert compute_mean_error(actual, reference.crop(box).resize((size, size))) < 1


@pytest.mark.parametrize("side", [20, 250, 3000])
def test_crop_then_resize_preserves_constant_color_at_any_scale(side):
    lazy_image = LazyImage(Image.new("RGB", (side, side), (0, 128, 255)))
    resized = resizing.crop_then_resize(lazy_image, (0, 0, side, side), 32, "bicubic")
    assert (resized == (0, 128, 255)).all()


def test_warps_match_pillow_on_noise_of_any_shape():
    rng = np.random.default_rng(0)
    options = {"resample": Image.Resampling.BICUBIC, "fillcolor": (124, 116, 104)}
    errors = []
    for _ in range(100):
        image = create_noise_image(rng, 100)
        u, v = rng.uniform(-1, 1, 2)
        pixels = np.asarray(image)
        errors.append(
            compute_mean_error(
                warps.rotate_image(pixels, 180 * u), image.rotate(180 * u, **options)
            )
        )
        for matrix in (1, u, 9 * v, 0, 1, 0), (1, 0, 0, u, 1, 9 * v):
            expected = image.transform(image.size, Image.Transform.AFFINE, matrix, **options)
            errors.append(compute_mean_error(warps.warp_affine(pixels, *matrix), expected))
        np.testing.assert_array_equal(warps.flip_horizontally(pixels), pixels[:, ::-1])
    assert np.mean(errors) < 0.5
    assert max(errors) <= 1


def test_histogram_operations_equal_pillow_on_low_contrast_and_tiny_images():
    rng = np.random.default_rng(0)
    for _ in range(100):
        pixels = (
            np.asarray(create_noise_image(rng, 100)) // rng.integers(1, 256, 3, np.uint8) // 2 + 9
        )
        for name, pillow_operation in (
            ("auto_contrast", ImageOps.autocontrast),
            ("equalize", ImageOps.equalize),
        ):
            actual = randaugment.OPERATIONS[name](pixels, 0)
            np.testing.assert_array_equal(actual, pillow_operation(Image.fromarray(pixels)))


@pytest.mark.parametrize("name", randaugment.OPERATIONS)
def test_operation_preserves_shape_and_does_not_modify_input(name):
    rng = np.random.default_rng(0)
    for _ in range(20):
        pixels = np.array(create_noise_image(rng, 8))
        original = pixels.copy()
        output = randaugment.OPERATIONS[name](pixels, rng.uniform(-1, 1))
        assert (output.shape, output.dtype) == (pixels.shape, np.uint8)
        assert output.flags.c_contiguous
        np.testing.assert_array_equal(pixels, original)
