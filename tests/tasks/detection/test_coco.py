"""Tests for COCO annotation parsing, detection training examples and AP metrics."""

import contextlib
import io
import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dense_helpers import (
    CLASS_NAMES,
    create_dense_config,
    create_random_task,
    write_coco,
    write_masks,
)
from helpers import create_loader, open_training_splits
from swin_jax import configs
from swin_jax.disk_cache import get_cache_directory
from swin_jax.errors import UserError
from swin_jax.inputs.loader import sampler
from swin_jax.inputs.sources.coco import coco_json
from swin_jax.inputs.sources.coco.corrections import correct_boxes
from swin_jax.tasks.detection.metrics import compute_average_precisions
from swin_jax.tasks.detection.results import COCO_RESULTS_FILE, convert_to_records, paste_mask
from swin_jax.training.workdir import Workdir
from swin_jax.training_setup import open_training_data, resolve_new_run

RECTANGLE_MASK = np.zeros((20, 30), np.uint8, order="F")
RECTANGLE_MASK[4:12, 6:16] = 1
POLYGON = [6, 4, 16, 4, 16, 12, 6, 12]
COMPRESSED_RLE = {"size": [20, 30], "counts": rle.encode(RECTANGLE_MASK)["counts"].decode()}
UNCOMPRESSED_RLE = {"size": [20, 30], "counts": [124, *[8, 12] * 9, 8, 288]}


def parse_objects(**overrides):
    """Returns the parsed and corrected objects of one annotation, updated with `overrides`."""
    annotation = {"id": 1, "image_id": 5, "category_id": 0, "bbox": [6, 4, 10, 8]} | overrides
    document = {"images": [{"id": 5, "file_name": "a.jpg", "width": 30, "height": 20}]}
    document |= {"categories": [{"id": 0, "name": "cat"}], "annotations": [annotation]}
    (record,) = coco_json.parse_annotations(json.dumps(document), "labels.json", None)[1]
    correct_boxes(record)
    return record["objects"]


def open_splits(root, **settings):
    return open_training_splits(create_dense_config("detection", root, **settings))


@pytest.mark.parametrize(
    "segmentation", [[POLYGON], POLYGON, [POLYGON, [1, 2, 3, 4]], UNCOMPRESSED_RLE, COMPRESSED_RLE]
)
@pytest.mark.parametrize("box", [[6, 4, 10, 8], [16, 12, -10, -8], ["6", "4", "10", "8"], [0] * 4])
def test_parser_normalizes_equivalent_annotations(segmentation, box):
    (instance,) = parse_objects(
        segmentation=segmentation, bbox=box, image_id="5" if box[0] else 5.0
    )
    assert (instance["bbox"], instance["area"], instance["crowd"]) == ([6, 4, 10, 8], 80, False)
    np.testing.assert_array_equal(
        rle.decode(coco_json.convert_to_rle(instance["segmentation"], 30, 20)), RECTANGLE_MASK
    )


def test_decode_run_lengths_matches_mask():
    for seed in range(20):
        pixels = np.asfortranarray(np.random.default_rng(seed).random((50, 70)) < 0.8**seed, "B")
        run_lengths = coco_json._decode_run_lengths(rle.encode(pixels)["counts"].decode())
        np.testing.assert_array_equal(
            np.repeat(np.arange(len(run_lengths)) % 2, run_lengths), pixels.ravel("F")
        )


def test_parser_handles_crowds_and_out_of_bounds_boxes(capsys):
    assert parse_objects(segmentation=UNCOMPRESSED_RLE, iscrowd=1)[0]["crowd"]
    assert not parse_objects(segmentation=UNCOMPRESSED_RLE, iscrowd=1, attributes={})[0][
        "crowd"
    ]  # CVAT's brush
    assert parse_objects(bbox=[6, 4, 0, 8]) == parse_objects(bbox=[30, 4, 9, 8]) == []
    assert capsys.readouterr().out.count("Skipped 1 objects of labels.json") == 2
    record = {"size": (30, 20), "objects": parse_objects(bbox=[-5, 4, 99, 8])}
    assert coco_json.get_xyxy_boxes(record).tolist() == [[0, 4, 30, 12]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"category_id": 1}, "category_id 1 is not defined"),
        ({"image_id": 6}, "image_id 6 is not defined"),
        ({"bbox_mode": 0}, "bbox_mode 0"),
        ({"bbox": None}, "neither a segmentation nor a bbox"),
        ({"bbox": [1, 2, float("nan"), 4]}, "not finite"),
        ({"segmentation": [POLYGON[:7]]}, "not a list of .* coordinates"),
        ({"segmentation": UNCOMPRESSED_RLE | {"size": [30, 20]}}, r"size \[30, 20\]"),
        (
            {"segmentation": COMPRESSED_RLE | {"counts": COMPRESSED_RLE["counts"][:-2]}},
            "sum to 600",
        ),
    ],
)
def test_parser_rejects_invalid_annotation(overrides, message):
    with pytest.raises(UserError, match=f"labels.json .* annotation 1: .*{message}"):
        parse_objects(**overrides)


@pytest.mark.parametrize(
    ("annotation_path", "image_directory", "prefix"),
    [
        ("annotations/instances_train2017.json", "train2017", ""),
        ("annotations/instances_default.json", "images/default", ""),  # CVAT
        ("train/_annotations.coco.json", "train", ""),  # Roboflow
        ("train/labels.json", "train/data", ""),  # FiftyOne
        ("result.json", "images", "..\\..\\label-studio\\media\\upload\\4\\"),
        ("dataset.json", "", "/home/someone/photos/"),  # labelme2coco
    ],
)
def test_dataset_opens_in_each_labeling_tool_layout(
    tmp_path, annotation_path, image_directory, prefix
):
    document = json.loads(write_coco(tmp_path, "generated", 4).read_text())
    root = tmp_path / "root"
    shutil.copytree(tmp_path / "generated", root / image_directory)
    for image in document["images"]:
        image["file_name"] = prefix + image["file_name"]
    (root / annotation_path).parent.mkdir(exist_ok=True)
    (root / annotation_path).write_text(json.dumps(document))
    (root / annotation_path).with_name(COCO_RESULTS_FILE).write_text("[]")
    (root / image_directory / "0.jpg").unlink()  # must not prevent opening the dataset
    dataset, eval_dataset = open_splits(root)
    assert (dataset.size, dataset.class_names, eval_dataset) == (4, CLASS_NAMES, None)
    assert (dataset.task_metadata.category_ids, len(dataset.read(2)[1]["objects"])) == (
        (0, 3, 7),
        3,
    )


def test_train_split_is_not_used_for_evaluation(tmp_path):
    write_coco(tmp_path, "train2017", 3)
    write_coco(tmp_path, "val2017", 10, seed=1)
    assert [dataset.size for dataset in open_splits(tmp_path)] == [3, 10]
    datasets = open_splits(tmp_path, **{"data.train_split": "val2017", "data.holdout": 0.2})
    assert sum(dataset.size for dataset in datasets) == 10
    assert datasets[1].name.endswith("val2017.json (held out)")


def test_dense_image_keeps_all_objects_or_is_rejected(tmp_path):
    file = write_coco(tmp_path, "train", 1)
    document = json.loads(file.read_text())
    config = create_dense_config("detection", tmp_path, **{"detection.multi_scale": False})
    config.update(batch_size=1, detection={"max_detections": None})

    def resolve_training_config():
        return resolve_new_run(config, open_training_data(config, Workdir(tmp_path / "run")))[0]

    file.write_text(json.dumps(document | {"annotations": document["annotations"] * 300}))
    dataset, _ = open_splits(tmp_path)
    resolved_config = resolve_training_config()
    assert (create_loader(resolved_config, dataset)((0, [0]))["classes"] >= 0).sum() == 300
    assert resolved_config.detection.max_detections == 300
    file.write_text(json.dumps(document | {"annotations": document["annotations"] * 1500}))
    config.detection.proposals = None
    resolved_config = resolve_training_config()
    assert resolved_config.detection.proposals == 3000
    file.write_text(json.dumps(document | {"annotations": document["annotations"] * 2001}))
    with pytest.raises(UserError, match=r"0\.jpg has 2,001 objects, over the limit"):
        resolve_training_config()


def test_train_example_aligns_masks_on_both_canvas_shapes(tmp_path):
    write_coco(tmp_path, "train", 8, size=lambda index: (300, 200) if index % 8 else (200, 300))
    config = create_dense_config("detection", image_size=320, batch_size=1)
    config.detection.masks = True
    dataset, _ = open_splits(tmp_path)
    loader = create_loader(config, dataset)
    shapes = set()
    overlap_fractions = []
    for step in range(64):
        (index,) = sampler.get_batch_indices(dataset, config.seed, config.batch_size, step)
        example = {key: values[0] for key, values in loader((step, [0])).items()}
        image = example["image"]
        shapes.add(image.shape)
        if index % 4 != 0:
            continue
        for row in np.flatnonzero(example["classes"] >= 0)[-1:]:
            pasted_mask = paste_mask(
                example["masks"][row] / 255, example["boxes"][row], image.shape[1::-1]
            )
            color = ((0, 0, 255), (255, 0, 0), (0, 128, 0))[example["classes"][row]]
            color_mask = np.abs(image - color).max(axis=-1) < 60
            if pasted_mask.sum() > 400:
                overlap_fractions.append((color_mask & pasted_mask).sum() / pasted_mask.sum())
    assert shapes == {(320, 544, 3), (544, 320, 3)}
    assert len(overlap_fractions) > 10
    assert min(overlap_fractions) > 0.9


def test_metrics_match_pycocotools_on_results_file(tmp_path):
    file = write_coco(tmp_path, "train", 16)
    rng = np.random.default_rng(0)
    document = json.loads(file.read_text())
    document["annotations"][2]["iscrowd"] = 1
    file.write_text(json.dumps(document))
    task, _ = create_random_task(
        "detection", **{"detection.masks": True, "detection.max_detections": 100}
    )
    dataset, _ = open_splits(tmp_path)
    image_results = []
    for record in (dataset.read(index)[1] for index in rng.permutation(dataset.size)):
        boxes = np.repeat(coco_json.get_xyxy_boxes(record), 3, axis=0)
        classes = np.repeat([instance["class"] for instance in record["objects"]], 3)
        triangle = np.add.outer(np.arange(28), np.arange(28)) < 28
        noisy_boxes = boxes + rng.normal(0, 1.5, boxes.shape)
        confidences = rng.random(len(boxes)).round(1) + 0.01
        outputs = (noisy_boxes, confidences, classes, [triangle] * len(boxes))
        detections = convert_to_records(record["size"], record["size"], [outputs])
        image_results.append((record, detections))
    scores = task.aggregate_metrics(iter(image_results), dataset)
    for name, iou_type, unused_key in (("box", "bbox", "segmentation"), ("mask", "segm", "bbox")):
        results = [
            {key: value for key, value in result.items() if key != unused_key}
            for result in scores.json_files[COCO_RESULTS_FILE]
        ]
        with contextlib.redirect_stdout(io.StringIO()):
            ground_truth = COCO(file)
            evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), iou_type)
            evaluator.evaluate()
            evaluator.accumulate()
            evaluator.summarize()
        actual = [scores.metrics[f"{name}_{key}"] for key in ("ap", "ap50", "ap75", "ap_small")]
        assert 0.1 < actual[0] < 0.9
        assert actual == pytest.approx(evaluator.stats[:4], rel=1e-12)


def test_parser_drops_roboflow_supercategory():
    categories = [{"id": 0, "name": "pets"}, {"id": 1, "name": "cat", "supercategory": "pets"}]
    document = {"images": [], "annotations": [], "categories": categories}
    assert coco_json.parse_annotations(json.dumps(document), "labels.json", None)[0] == {"cat": 1}


def test_wrong_layout_error_lists_task_configs(tmp_path):
    write_coco(tmp_path / "boxes", "train", 2)
    write_masks(tmp_path / "masks", "", 2)
    for suffix, directory_name in (
        ("", "masks"),
        ("_segmentation", "boxes"),
        ("_detection", "masks"),
    ):
        config = configs.load(f"finetune{suffix}")
        config.data.source = str(tmp_path / directory_name)
        with pytest.raises(UserError, match="finetune_segmentation for PNG masks"):
            open_training_splits(config)


@pytest.mark.parametrize(
    ("degrees", "expected"),
    [(0, [5, 8, 20, 4]), (90, [13, 0, 4, 20]), (-270, [13, 0, 4, 20]), (180, [5, 8, 20, 4])],
)
def test_cvat_rotated_box_is_converted_to_bounds(degrees, expected):
    (instance,) = parse_objects(
        bbox=[5, 8, 20, 4], attributes={"rotation": degrees}, segmentation=[]
    )
    assert instance["bbox"] == expected


def test_rotated_bounds_match_rotated_corners():
    for degrees in np.random.default_rng(0).uniform(0, 360, 20):
        (instance,) = parse_objects(bbox=[5, 8, 20, 4], attributes={"rotation": degrees})
        rotation = np.exp(1j * np.radians(degrees))
        corners = np.array([10 + 2j, 10 - 2j, -10 + 2j, -10 - 2j]) * rotation
        width, height = np.ptp(corners.real), np.ptp(corners.imag)
        expected = [15 - width / 2, 10 - height / 2, width, height]
        assert instance["bbox"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("segmentation", [[POLYGON], UNCOMPRESSED_RLE])
@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([20, 14, 5, 5], [6, 4, 10, 8]),
        ([6, 4, 16, 12], [6, 4, 10, 8]),  # XYXY instead of XYWH
        ([0.2, 0.2, 0.3, 0.4], [6, 4, 10, 8]),  # normalized coordinates
        ([60, 40, 100, 80], [6, 4, 10, 8]),  # outside the image
        ([5, 4, 12, 9], [5, 4, 12, 9]),  # slightly too large, so it is kept
    ],
)
def test_box_inconsistent_with_segmentation_is_replaced(segmentation, box, expected):
    assert parse_objects(bbox=box, segmentation=segmentation)[0]["bbox"] == expected


def edit_annotations(root, edit_document, image_count=4):
    """Writes a dataset, applies `edit_document` to its JSON, and returns the JSON's path."""
    file = write_coco(root, "train", image_count)
    document = json.loads(file.read_text())
    edit_document(document)
    file.write_text(json.dumps(document))
    return file


def test_replaced_box_count_is_logged(tmp_path, capsys):
    edit_annotations(
        tmp_path, lambda document: document["annotations"][0].update(bbox=[0, 0, 3, 3])
    )
    assert open_splits(tmp_path)[0].read(0)[1]["objects"][0]["bbox"][0] > 10
    assert "Replaced 1 boxes of" in capsys.readouterr().out


@pytest.mark.parametrize("name", [None, "", " ", []])
def test_parser_rejects_invalid_category_name(tmp_path, name):
    edit_annotations(tmp_path, lambda document: document["categories"][1].update(name=name))
    with pytest.raises(UserError, match="category 3 has the invalid name"):
        open_splits(tmp_path)


def test_results_preserve_original_ids(tmp_path):
    image_ids = ["007", "7", 8, "frame.0"]

    def edit_document(document):
        for image in document["images"]:
            image["id"] = image_ids[image["id"]]
        for annotation in document["annotations"]:
            annotation["image_id"] = image_ids[annotation["image_id"]]
        document["categories"][1]["id"] = "3"

    edit_annotations(tmp_path, edit_document)
    dataset, _ = open_splits(tmp_path)
    records = [dataset.read(index)[1] for index in range(4)]
    assert [len(record["objects"]) for record in records] == [1, 2, 3, 0]
    task, _ = create_random_task("detection", **{"detection.masks": False})
    prediction = {"class": 1, "score": 0.5, "bbox": [1, 1, 5, 5]}
    scores = task.aggregate_metrics(((record, [prediction]) for record in records), dataset)
    results = scores.json_files[COCO_RESULTS_FILE]
    actual_ids = {(result["image_id"], result["category_id"]) for result in results}
    assert actual_ids == {(image_id, "3") for image_id in image_ids}


def test_image_paths_are_resolved_independently(tmp_path):
    names = ["0.jpg", "batch/1.jpg", "C:\\photos\\2.jpg", f"{tmp_path}/external/3.jpg"]

    def edit_document(document):
        for image in document["images"]:
            image["file_name"] = names[image["id"]]

    edit_annotations(tmp_path, edit_document)
    for index, directory in ((1, "train/batch"), (2, "images"), (3, "external")):
        (tmp_path / directory).mkdir()
        (tmp_path / f"train/{index}.jpg").rename(tmp_path / directory / f"{index}.jpg")
    dataset, _ = open_splits(tmp_path)
    assert [dataset.read(index)[0].size[0] for index in range(4)] == [80, 81, 82, 83]


def test_image_orientation_matches_annotated_size(tmp_path):
    edit_annotations(tmp_path, lambda document: document["images"][1].update(width=64, height=81))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for index in range(2):
        file = tmp_path / f"train/{index}.jpg"
        Image.open(file).copy().save(file, exif=exif)
    dataset, _ = open_splits(tmp_path)
    np.testing.assert_array_equal(dataset.read(0)[0].image(), Image.open(tmp_path / "train/0.jpg"))
    assert dataset.read(1)[0].image().size == (64, 81)


def test_parser_rejects_deeply_nested_json(tmp_path):
    write_coco(tmp_path, "train", 1).write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(UserError, match=r"instances_train\.json is not in COCO format"):
        open_splits(tmp_path)


def test_deleted_index_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_coco(tmp_path, "train", 4)
    dataset, _ = open_splits(tmp_path)
    expected = dataset.read(2)[1]
    shutil.rmtree(get_cache_directory())
    assert dataset.read(2)[1] == expected


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_parser_peak_memory_is_below_four_times_file_size(tmp_path):
    def edit_document(document):
        points = np.random.default_rng(0).uniform(10, 50, 70).round(2).tolist()
        annotation = document["annotations"][0] | {
            "segmentation": [points],
            "bbox": [10, 10, 40, 40],
        }
        document["images"] = [document["images"][0] | {"id": index} for index in range(400)]
        document["annotations"] = [annotation | {"image_id": index % 400} for index in range(2800)]

    file = edit_annotations(tmp_path, edit_document)
    assert measure_peak_bytes(lambda: open_splits(tmp_path)) < 4 * file.stat().st_size


def test_ap_peak_memory_is_not_per_image_and_class():
    def create_image_result(index):
        annotation = {"class": index, "bbox": [1, 1, 9, 9], "area": 81, "crowd": False}
        return {"size": (20, 20), "objects": [annotation]}, [annotation | {"score": 0.9}]

    images = [create_image_result(index) for index in range(300)]
    scores = []
    peak_bytes = measure_peak_bytes(
        lambda: scores.extend(compute_average_precisions(images, 300, False, 100))
    )
    assert scores[0]["box_ap"] == pytest.approx(1)
    assert peak_bytes < 3 * 10 * 101 * 300 * 4 * 8  # three copies of the precision array
