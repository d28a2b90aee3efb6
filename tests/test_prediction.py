"""Tests for --mode=predict with a classifier."""

import os

import jax
import numpy as np
import pytest
from PIL import Image

from helpers import export_random_weights, generate_photos, read_json_lines
from swin_jax import main, pretrained
from swin_jax.inputs import imagenet


@pytest.fixture(scope="module")
def weights_directory(tmp_path_factory):
    return export_random_weights(
        tmp_path_factory.mktemp("weights"), class_names=imagenet.load_synsets_1k()
    )


def run_predict(weights_directory, *arguments):
    return main.main(
        ["--mode=predict", f"--config.init_from={weights_directory}", *map(str, arguments)]
    )


def test_batched_predictions_match_direct_model_call(
    weights_directory, photo_directory, tmp_path, capsys
):
    single_image = next((photo_directory / "train" / "ant").iterdir())
    flags = ["--config.batch_size=30", f"--output={tmp_path}"]
    assert run_predict(weights_directory, single_image, *flags, photo_directory / "val") == 0
    predictions = read_json_lines(tmp_path / "predictions.jsonl")
    paths = [single_image, *sorted((photo_directory / "val").rglob("*.jpg"))]
    assert [prediction["image"] for prediction in predictions] == list(map(str, paths))

    model = pretrained.load(weights_directory)
    scores = np.asarray(jax.jit(lambda x: jax.nn.softmax(model(x)))(model.preprocess(paths)))
    display_names = list(imagenet.load_lemmas_1k().values())
    for prediction, expected in zip(predictions, scores, strict=True):
        assert prediction["scores"] == pytest.approx(np.sort(expected)[:-6:-1], rel=1e-4)
        assert prediction["scores"] == pytest.approx(expected[prediction["classes"]], rel=1e-4)
        assert prediction["labels"] == [display_names[index] for index in prediction["classes"]]
    assert len(capsys.readouterr().out.splitlines()) == 1 + 102 + 1
    assert Image.open(tmp_path / "contact_sheet.png").width == 8 * 200 + 8


def test_predict_escapes_special_file_names_and_skips_own_contact_sheet(
    weights_directory, tmp_path, capsys
):
    names = ["$\\frac$.png", "a\nb\x1b[2J.PNG", "猫.png", os.fsdecode(b"caf\xe9.png")]
    for name, photo in zip(names, generate_photos(4), strict=True):
        photo.save(tmp_path / name)
    for _ in range(2):
        assert run_predict(weights_directory, tmp_path, f"--output={tmp_path}", "--overwrite") == 0
        predicted_paths = {
            prediction["image"] for prediction in read_json_lines(tmp_path / "predictions.jsonl")
        }
        assert predicted_paths == {str(tmp_path / name) for name in names}
        assert all(line.isprintable() for line in capsys.readouterr().out.split("\n"))


def test_predict_reports_unreadable_image_and_labels_the_rest(weights_directory, tmp_path, capsys):
    for index, photo in enumerate(generate_photos(3)):
        photo.save(tmp_path / f"{index}.jpg")
    (tmp_path / "1.jpg").write_text("<html>")
    assert run_predict(weights_directory, tmp_path, f"--output={tmp_path / 'out'}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"1 of 3 images have no prediction: cannot read the image {tmp_path}/1.jpg" in line
    predictions = read_json_lines(tmp_path / "out" / "predictions.jsonl")
    assert [prediction["image"][-5:] for prediction in predictions] == ["0.jpg", "2.jpg"]


@pytest.mark.parametrize(
    ("name", "message"), [("", "contains no images"), ("x.jpg", "no image or")]
)
def test_predict_rejects_input_without_images(weights_directory, tmp_path, capsys, name, message):
    assert run_predict(weights_directory, tmp_path / name) == 1
    assert message in capsys.readouterr().err
