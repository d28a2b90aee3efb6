"""Tests for segmentation datasets, training crops, inference inputs and metrics."""

import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from sklearn import metrics

from dense_helpers import CLASS_NAMES, create_dense_config, create_random_task, write_masks
from helpers import create_loader, open_training_splits
from swin_jax.errors import UnreadableImageError, UserError
from swin_jax.inputs.dataset import is_same_class_list
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.sources import masks
from swin_jax.train import train_and_evaluate

LABELS = np.uint8([[0, 1, 2, 255]] * 3)
PALETTE = [0, 0, 0, 200, 0, 0, 0, 200, 0] + [9] * 759


def create_palette_mask(labels, palette=PALETTE):
    mask = Image.fromarray(labels)
    mask.putpalette(palette)
    return mask


def write_dataset(root, *mask_images, class_names=CLASS_NAMES):
    for name in ("images", "annotations"):
        (root / name).mkdir()
    (root / "classes.txt").write_text("\n".join(class_names))
    for index, mask in enumerate(mask_images):
        Image.new("RGB", (4, 3)).save(root / f"images/{index}.jpg")
        mask.save(root / f"annotations/{index}.png")
    return root


def open_splits(root, **settings):
    settings = {
        key if "." in key else f"segmentation.{key}": value for key, value in settings.items()
    }
    return open_training_splits(create_dense_config("segmentation", root, **settings))


@pytest.mark.parametrize("png_mode", ["L", "LA", "RGB", "RGBA", "palette", "16 bits"])
def test_mask_labels_are_independent_of_png_mode(tmp_path, png_mode):
    special_masks = {
        "palette": create_palette_mask(LABELS),
        "16 bits": Image.fromarray(np.uint16(LABELS)),
    }
    mask = special_masks.get(png_mode) or Image.fromarray(LABELS).convert(png_mode)
    assert open_splits(write_dataset(tmp_path, mask))[0].read(0)[1].tolist() == [[0, 1, 2, -1]] * 3


@pytest.mark.parametrize(
    ("stored_labels", "num_classes", "settings", "expected"),
    [
        ([0, 1, 150, 255], 150, {"zero_is_void": True}, [-1, 0, 149, -1]),
        ([0, 1, 10, 11], 11, {"void_label": 11}, [0, 1, 10, -1]),
        ([0, 255, 255, 0], 2, {"void_label": -1}, [0, 1, 1, 0]),
        ([0, 255, 299, 65535], 300, {"void_label": 65535}, [0, 255, 299, -1]),
    ],
)
def test_void_label_and_zero_is_void_remap_labels(
    tmp_path, stored_labels, num_classes, settings, expected
):
    write_dataset(
        tmp_path,
        Image.fromarray(np.uint16([stored_labels] * 3)),
        class_names=map(str, range(num_classes)),
    )
    assert open_splits(tmp_path, **settings)[0].read(0)[1][0].tolist() == expected


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (Image.new("L", (5, 3)), r"1\.png is 5x3, but its image is 4x3"),
        (create_palette_mask(LABELS).convert("RGB"), r"1\.png is a color image"),
        (Image.fromarray(LABELS + 1), r"1\.png has the label 3, but the classes are 0 to 2"),
        (
            Image.fromarray(np.uint8([[0, 255, 30, 90], [200] * 4, [0] * 4])),
            "levels, such as 30, 90",
        ),
        (create_palette_mask(LABELS, PALETTE[::-1]), r"has the color .*[1357]\.png"),
        (create_palette_mask(LABELS % 2, [2] * 3 + [0] * 3), r"1\.png has a grayscale palette"),
    ],
    ids=["size", "rgb", "range", "antialiased", "different palette", "grayscale palette"],
)
def test_invalid_mask_is_rejected_before_training(tmp_path, mask, message):
    config = create_dense_config(
        "segmentation",
        write_dataset(tmp_path, *[create_palette_mask(LABELS), mask] * 4),
        batch_size=8,
    )
    with pytest.raises(UserError, match=message):
        train_and_evaluate(config, tmp_path / "run")
    assert not (tmp_path / "run" / "config.json").exists()


def test_ambiguous_void_label_and_missing_mask_are_rejected(tmp_path):
    write_dataset(
        tmp_path, *[Image.fromarray(np.uint8([[0, 0, 255, 255]] * 3))] * 8, class_names="ab"
    )
    with pytest.raises(UserError, match="void_label=-1"):
        train_and_evaluate(
            create_dense_config("segmentation", tmp_path, batch_size=8), tmp_path / "run"
        )
    (tmp_path / "annotations/1.png").unlink()
    with pytest.raises(UserError, match=r"1\.jpg has no mask"):
        open_splits(tmp_path)
    (tmp_path / "classes.txt").write_text("\n".join(map(str, range(256))))
    with pytest.raises(UserError, match="255 is also a class label"):
        open_splits(tmp_path)


@pytest.mark.parametrize(
    "names", [("train", "val"), ("training", "validation"), ("Train2017", "val_2017")], ids=str
)
def test_split_name_aliases_are_recognized(tmp_path, names):
    write_masks(write_masks(tmp_path, names[0], 3), names[1], 2)
    assert [dataset.size for dataset in open_splits(tmp_path)] == [3, 2]


def test_split_without_masks_is_skipped(tmp_path):
    shutil.copytree(write_masks(tmp_path, "train", 10) / "images/train", tmp_path / "images/test")
    assert sum(dataset.size for dataset in open_splits(tmp_path, **{"data.holdout": 0.2})) == 10


def test_class_list_comparison_allows_renaming_but_not_reordering():
    names = [f"class {index}" for index in range(40)]
    assert is_same_class_list(names, ["television", f"{names[1]} ", *names[2:]])
    assert not is_same_class_list(names, [names[1], names[0], *names[2:]])
    assert not is_same_class_list(CLASS_NAMES, (*CLASS_NAMES[:2], "car"))


def test_train_crop_keeps_image_and_mask_aligned(tmp_path):
    block_labels = np.random.default_rng(0).integers(3, size=(5, 8))
    labels = np.kron(block_labels, np.ones((20, 20))).astype("B")
    write_dataset(tmp_path, Image.fromarray(labels))
    (tmp_path / "images/0.jpg").unlink()
    Image.fromarray(255 * np.eye(3, dtype="B")[labels]).save(tmp_path / "images/0.png")
    config = create_dense_config("segmentation", image_size=128, batch_size=1)
    dataset, _ = open_splits(tmp_path)
    loader = create_loader(config, dataset)
    heights = set()
    for step in range(40):
        example = {key: values[0] for key, values in loader((step, [0])).items()}
        width, height = example["size"]
        valid_mask = example["label"] != masks.IGNORE_INDEX
        assert valid_mask[:height, :width].sum() == valid_mask.sum() == width * height
        assert (example["image"].argmax(axis=-1) == example["label"])[valid_mask].mean() > 0.98
        heights.add(height)
    assert 64 <= min(heights) < 90 < max(heights) == 128


def test_metrics_match_scikit_learn():
    task = create_random_task("segmentation")[0]
    rng = np.random.default_rng(0)
    task.class_names = tuple("abcde")  # "d" occurs only in predictions, and "e" never occurs
    labels = [rng.integers(-1, 3, rng.integers(1, 40, 2)) for _ in range(9)]
    predictions = [
        np.where(rng.random(x.shape) < 0.6, x % 3, rng.integers(4, size=x.shape)) for x in labels
    ]
    scores = task.aggregate_metrics(map(task.compute_example_metrics, predictions, labels), None)
    flat_labels = np.concatenate([x.ravel() for x in labels])
    flat_predictions = np.concatenate([x.ravel() for x in predictions])
    y_true = flat_labels[flat_labels >= 0]
    y_pred = flat_predictions[flat_labels >= 0]
    class_ious = metrics.jaccard_score(y_true, y_pred, average=None)
    assert [row["iou"] for row in scores.per_class] == pytest.approx(class_ious, rel=1e-12)
    expected = {"miou": class_ious.mean(), "pixel_accuracy": metrics.accuracy_score(y_true, y_pred)}
    assert scores.metrics == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("task_name", "expected_shape_count"), [("segmentation", 23), ("detection", 7)]
)
def test_inference_inputs_have_bounded_shape_count(task_name, expected_shape_count):
    task = create_random_task(task_name, image_size=320)[0]
    sizes = np.exp(np.random.default_rng(0).uniform(2, 6, (600, 2))).astype(int).tolist()
    inputs = (task.create_inference_inputs(LazyImage(Image.new("RGB", size)))[0] for size in sizes)
    assert len({example["image"].shape for (example,) in inputs}) == expected_shape_count


@pytest.mark.parametrize("slide", [False, True])
def test_inference_inputs_are_padded_and_keep_aspect_ratio(slide):
    settings = {"segmentation.slide": slide, "segmentation.scales": (0.77, 1.0)}
    task = create_random_task("segmentation", image_size=64, **settings)[0]
    sizes = np.exp(np.random.default_rng(0).uniform(3, 6, (60, 2))).astype(int).tolist()
    for width, height in [(256, 128), (800, 100), (410, 100), *sizes]:
        labels = np.zeros((height, width), np.uint8)
        labels[height // 2 :, width // 2 :] = 1
        image = Image.fromarray(255 * np.eye(3, dtype=np.uint8)[labels])
        tiles, postprocess = task.create_inference_inputs(LazyImage(image))
        if not slide:
            scaled_width, scaled_height = tiles[-1]["size"]
            assert abs(scaled_width * height - scaled_height * width) <= max(width, height)
        logits = [np.float32(tile["image"]) for tile in tiles]
        result = postprocess(logits)
        assert (result == labels).mean() > 0.9
        for tile_logits, tile in zip(logits, tiles, strict=True):
            tile_logits[tile["size"][1] :, :, 2] = tile_logits[:, tile["size"][0] :, 2] = 1000
        np.testing.assert_array_equal(postprocess(logits), result)


def test_deleted_mask_raises_unreadable_image_error(tmp_path):
    dataset, _ = open_splits(write_dataset(tmp_path, Image.fromarray(LABELS)))
    (tmp_path / "annotations/0.png").unlink()
    with pytest.raises(UnreadableImageError, match=r"annotations/0\.png: No such file"):
        dataset.read(0)


def test_exif_orientation_is_ignored_when_mask_has_stored_size(tmp_path):
    write_dataset(tmp_path, Image.fromarray(LABELS))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    Image.new("RGB", (4, 3)).save(tmp_path / "images/0.jpg", exif=exif)
    assert open_splits(tmp_path)[0].read(0)[0].image().size == (4, 3)


def test_subdirectories_with_dev_prefix_are_not_splits(tmp_path):
    write_masks(write_masks(tmp_path, "device1", 3), "device2", 2, seed=1)
    assert open_splits(tmp_path)[0].size == 5
