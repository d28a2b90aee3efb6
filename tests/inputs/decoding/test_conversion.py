"""Tests the conversion of images with alpha, high bit depth or extra bands to 8-bit RGB."""

import io
import json
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageDraw

from helpers import (
    create_loader,
    create_tiny_config,
    create_tiny_flags,
    generate_photos,
    read_json_lines,
    write_image_directory,
)
from swin_jax import main, pretrained
from swin_jax.errors import UnreadableImageError
from swin_jax.inputs import sources, value_range
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import ExampleContext
from swin_jax.inputs.preprocessing import Preprocessing

RNG = np.random.default_rng(0)


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def decode_image(content, **fields):
    return np.int32(
        Preprocessing(**fields).convert_image(LazyImage(content, "sample_file")).image()
    )


@pytest.mark.parametrize("encoding", ["RGBA", "LA", "P", "WEBP"])
@pytest.mark.parametrize(
    "colors", [["black"], ["white"], ["grey"], ["ivory"], ["black", "white"], ["white", "grey"]]
)
def test_alpha_compositing_keeps_strokes_of_any_color_visible(encoding, colors):
    image = Image.new("RGBA", (20, 20))
    draw = ImageDraw.Draw(image)
    for row, color in enumerate(colors, 1):
        draw.line((0, 5 * row, 19, 5 * row), color)
    if encoding == "WEBP":
        content = encode_image(image, encoding, lossless=True)
    else:
        content = encode_image(image.quantize() if encoding == "P" else image.convert(encoding))
    pixels = decode_image(content)
    for row in range(1, len(colors) + 1):
        assert np.abs(pixels[5 * row, 10] - pixels[0, 0]).max() > 100


def test_alpha_composite_matches_pillow_and_alpha_drop_keeps_rgb():
    (photo,) = generate_photos(1)
    image = photo.point(lambda level: level // 2).convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    np.testing.assert_allclose(decode_image(encode_image(image)), expected, atol=1)
    np.testing.assert_array_equal(
        decode_image(encode_image(image), alpha="drop"), image.convert("RGB")
    )


def encode_16_bit_png(values):
    def create_chunk(chunk_type, content):
        return (
            len(content).to_bytes(4)
            + chunk_type
            + content
            + zlib.crc32(chunk_type + content).to_bytes(4)
        )

    color_type = {2: 4, 3: 2}[values.shape[2]]  # grayscale with alpha, or RGB
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, color_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(create_chunk(*chunk) for chunk in chunks)


def encode_tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric="rgb", **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "encoding", ["grey", "LA PNG", "RGB PNG", "TIFF", "big-endian TIFF", "zlib TIFF"]
)
def test_12_bit_values_are_scaled_by_value_range(encoding):
    values = RNG.integers(4096, size=(6, 7, 3), dtype=np.uint16)
    if encoding == "grey":
        content = encode_image(Image.fromarray(values[..., 0]))
        values = values[..., [0, 0, 0]]
    elif encoding == "LA PNG":
        values[..., 1] = 65535
        content = encode_16_bit_png(values[..., :2])
        values = values[..., [0, 0, 0]]
    elif encoding == "RGB PNG":
        content = encode_16_bit_png(values)
    else:
        options = {"big-endian TIFF": {"byteorder": ">"}, "zlib TIFF": {"compression": "zlib"}}
        content = encode_tiff(values, **options.get(encoding, {}))
    np.testing.assert_array_equal(decode_image(content, value_range=(0, 4095)), values >> 4)
    np.testing.assert_array_equal(decode_image(content, value_range=(0, 65535)), values >> 8)
    with pytest.raises(UnreadableImageError, match=r"sample_file: .* nearly black"):
        decode_image(content)
    with pytest.raises(UnreadableImageError, match=r"sample_file: .*value_range is 0 to 1023"):
        decode_image(content, value_range=(0, 1023))


@pytest.mark.parametrize(
    ("band_count", "dtype", "options"),
    [
        (4, np.uint8, {"extrasamples": ["unspecified"]}),
        (4, np.uint16, {"extrasamples": ["unspecified"]}),
        (6, np.uint8, {"extrasamples": ["unspecified"] * 3}),
        (13, np.uint16, {"extrasamples": ["unspecified"] * 10}),
    ],
)
def test_non_alpha_extra_band_is_rejected_with_file_name(band_count, dtype, options):
    values = RNG.integers(np.iinfo(dtype).max, size=(6, 7, band_count), dtype=dtype)
    rgb = values[..., :3]
    decoded = decode_image(encode_tiff(rgb, planarconfig="contig"))
    np.testing.assert_array_equal(decoded, rgb >> 8 if dtype == np.uint16 else rgb)
    with pytest.raises(UnreadableImageError, match=f"sample_file: .*{band_count} bands"):
        decode_image(encode_tiff(values, planarconfig="contig", **options))


def test_undeclared_fourth_band_is_not_treated_as_alpha():
    content = encode_image(Image.frombytes("RGBA", (6, 7), RNG.bytes(168)), "TIFF")
    assert decode_image(content).shape == (7, 6, 3)
    # Replace the number of the ExtraSamples tag (338) with an unknown one.
    undeclared = content.replace(b"\x52\x01\x03\x00", b"\x60\xea\x03\x00", 1)
    with pytest.raises(UnreadableImageError, match="4 bands"):
        decode_image(undeclared)


def test_planar_16_bit_tiff_is_rejected():
    values = RNG.integers(65536, size=(3, 6, 7), dtype=np.uint16)
    interleaved = np.moveaxis(values, 0, -1)
    for options in ({}, {"compression": "zlib"}):
        decoded = decode_image(encode_tiff(interleaved, planarconfig="contig", **options))
        np.testing.assert_array_equal(decoded, interleaved >> 8)
        with pytest.raises(UnreadableImageError, match=r"sample_file: .*planes"):
            decode_image(encode_tiff(values, planarconfig="separate", **options))


def test_heic_image_is_listed_and_decoded_with_exif_orientation(tmp_path):
    write_image_directory(tmp_path, ["apple", "pear"], 4)
    (tmp_path / "plum").mkdir()
    (photo,) = generate_photos(1, size_range=(64, 96))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = photo.rotate(90, expand=True)
    rotated.save(tmp_path / "plum" / "IMG_1.HEIC", quality=95, exif=exif.tobytes())
    dataset, _ = sources.training_splits(create_tiny_config(tmp_path))
    assert dataset.class_names == ("apple", "pear", "plum")
    assert np.abs(np.int32(dataset.read(4)[0].image()) - np.asarray(photo)).mean() < 5


def write_16_bit_images(root, low, high):
    for index in range(16):
        (root / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        values = RNG.integers(low, high + 1, size=(24, 24), dtype=np.uint16)
        values[0, 0] = 65535  # a hot pixel
        Image.fromarray(values).save(root / "ab"[index % 2] / f"{index}.png")


@pytest.mark.parametrize(
    ("low", "high"), [(100, 1700), (0, 200), (0, 65535), (30_000, 31_000), (65_000, 65_535)]
)
def test_measured_value_range_tightly_covers_pixel_values(tmp_path, low, high):
    write_16_bit_images(tmp_path, low, high)
    dataset, _ = sources.training_splits(create_tiny_config(tmp_path))
    start, stop = value_range.measure_value_range([dataset])
    assert 0 <= start <= low < high <= stop <= 65535
    assert (high - low) / (stop - start) > 0.2
    pixels = decode_image((tmp_path / "a/0.png").read_bytes(), value_range=(start, stop))
    assert pixels.shape == (24, 24, 3)


def test_value_range_is_saved_and_used_in_training_prediction_and_export(tmp_path):
    data_directory = tmp_path / "data"
    workdir = tmp_path / "run"
    export_directory = tmp_path / "export"
    write_16_bit_images(data_directory, 100, 1700)
    overrides = {"steps": 1, "model.depths": (2,), "model.heads": (2,)}
    assert main.main(create_tiny_flags(data_directory, workdir, **overrides)) == 0
    data_config = json.loads((workdir / "config.json").read_text())["data"]
    assert (data_config["alpha"], data_config["value_range"]) == ("composite", [0, 2047])
    config = create_tiny_config(
        data_directory, **{"data.value_range": (0, 2047), "augment.randaugment_ops": 0}
    )
    dataset, _ = sources.training_splits(config)
    transform = create_loader(config, dataset).transform
    example = transform(*dataset.read(0), ExampleContext(config.seed, step=0, row=0))
    assert example["image"].mean() == pytest.approx(900 / 8, rel=0.2)

    pretrained.export(workdir, "timm", export_directory)
    for index, source in enumerate(
        (f"--workdir={workdir}", f"--config.init_from={export_directory}")
    ):
        flags = ["--mode=predict", source, f"--output={tmp_path}/{index}", str(data_directory)]
        assert main.main(flags) == 0
    workdir_predictions = read_json_lines(tmp_path / "0" / "predictions.jsonl")
    export_predictions = read_json_lines(tmp_path / "1" / "predictions.jsonl")
    assert workdir_predictions == export_predictions
    assert pretrained.load(export_directory).preprocess([data_directory / "a/0.png"]).mean() > -0.5
