"""Tests for configs/finetune.py on an image directory, and for eval and predict on its workdir."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import recall_score

from helpers import (
    create_random_weights,
    export_random_weights,
    read_json_lines,
    read_metric,
    write_image_directory,
)
from swin_jax import main, pretrained
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.training.workdir import Workdir

CLASS_NAMES = ["$5 note", "café", "tea", "zinc"]
PREPROCESSING = Preprocessing(16, 0.8, False, "bilinear", (0.5, 0.5, 0.5), (0.4, 0.3, 0.2))


@pytest.fixture(scope="module")
def fixture_root(tmp_path_factory):
    fixture_root = tmp_path_factory.mktemp("finetune")
    write_image_directory(fixture_root / "photos", CLASS_NAMES, 80)
    export_random_weights(fixture_root / "weights", "transformers", preprocessing=PREPROCESSING)
    return fixture_root


def run_finetune(fixture_root, workdir, *flags):
    source = [
        f"--config.data.source={fixture_root / 'photos'}",
        f"--config.init_from={fixture_root / 'weights'}",
    ]
    return main.main(["--config=finetune", f"--workdir={workdir}", *source, *flags])


@pytest.fixture(scope="module")
def finished_workdir(fixture_root):
    """The labels are arbitrary, so the run overfits and its last checkpoint is not its best."""
    assert run_finetune(fixture_root, fixture_root / "run", "--config.learning_rate=0.02") == 0
    return fixture_root / "run"


@pytest.fixture
def workdir_copy(finished_workdir, tmp_path):
    return shutil.copytree(finished_workdir, tmp_path / "run")


def get_holdout_count(workdir):
    return Workdir(workdir).read_data_metadata()["held_out"]


def find_best_step(workdir):
    top1 = read_metric(workdir, "eval/top1")
    losses = dict(read_metric(workdir, "eval/loss"))
    return max(top1, key=lambda pair: (pair[1], -losses[pair[0]]))[0]


def test_finetune_takes_architecture_and_preprocessing_from_weights_and_classes_from_data(
    finished_workdir,
):
    weights = pretrained.read_weights(finished_workdir)
    assert (weights.class_names, weights.preprocessing) == (tuple(CLASS_NAMES), PREPROCESSING)
    assert weights.architecture.depths == create_random_weights().architecture.depths
    holdout_count = get_holdout_count(finished_workdir)
    assert 4 <= holdout_count <= 16
    assert read_metric(finished_workdir, "eval/count") == [
        (step, holdout_count) for step in range(4, 41, 4)
    ]


def test_best_checkpoint_is_kept_and_loaded_by_default(finished_workdir, workdir_copy, capsys):
    best_step = find_best_step(finished_workdir)
    assert best_step < 40
    assert Workdir(finished_workdir).list_checkpoint_steps() == sorted({best_step, 36, 40})
    assert pretrained.read_weights(finished_workdir).step == best_step
    assert pretrained.read_weights(finished_workdir / "checkpoints" / "40").step == 40
    losses = dict(read_metric(finished_workdir, "eval/loss"))
    for flags, step in (
        ([], best_step),
        (["--config=finetune"], best_step),
        (["--config=swin_b"], best_step),
        (["--config.use_checkpoint=newest"], 40),
    ):
        assert main.main(["--mode=eval", f"--workdir={workdir_copy}", *flags]) == 0
        assert f"at step {step} (" in capsys.readouterr().out
        assert read_metric(workdir_copy, "eval/loss")[-1] == (
            step,
            pytest.approx(losses[step], rel=1e-6),
        )


def test_resume_matches_uninterrupted_run_without_initial_weights(
    fixture_root, finished_workdir, workdir_copy, tmp_path
):
    shutil.rmtree(workdir_copy / "checkpoints" / "40")
    moved_weights = (fixture_root / "weights").rename(tmp_path / "moved")
    try:
        assert run_finetune(fixture_root, workdir_copy, "--config.learning_rate=0.02") == 0
    finally:
        moved_weights.rename(fixture_root / "weights")
    assert read_metric(workdir_copy, "eval/loss") == read_metric(finished_workdir, "eval/loss")
    assert (
        Workdir(workdir_copy).list_checkpoint_steps()
        == Workdir(finished_workdir).list_checkpoint_steps()
    )


def test_eval_reuses_holdout_with_copied_data_or_exported_weights(
    fixture_root, finished_workdir, workdir_copy, tmp_path, capsys
):
    copied_images = shutil.copytree(fixture_root / "photos", tmp_path / "elsewhere")
    pretrained.export(finished_workdir, "timm", tmp_path / "export")
    expected = dict(read_metric(finished_workdir, "eval/loss"))[find_best_step(finished_workdir)]
    for flag in (
        f"--config.data.source={copied_images}",
        f"--config.init_from={tmp_path / 'export'}",
    ):
        assert main.main(["--mode=eval", f"--workdir={workdir_copy}", flag]) == 0
        assert read_metric(workdir_copy, "eval/loss")[-1][1] == pytest.approx(expected, rel=1e-6)
    assert "Not using the run" in capsys.readouterr().out


def test_eval_preserves_training_report(finished_workdir, workdir_copy, tmp_path):
    test_directory = tmp_path / "test"
    write_image_directory(test_directory, ["tea"], 3, seed=1)
    assert (
        main.main(
            ["--mode=eval", f"--workdir={workdir_copy}", f"--config.data.source={test_directory}"]
        )
        == 0
    )
    assert read_json_lines(workdir_copy / "per_class.jsonl") == read_json_lines(
        finished_workdir / "per_class.jsonl"
    )
    assert [row["count"] for row in read_json_lines(workdir_copy / "eval" / "per_class.jsonl")] == [
        3
    ]


def test_eval_resolves_relative_source_from_another_directory(fixture_root, tmp_path, monkeypatch):
    monkeypatch.chdir(fixture_root)
    flags = ["--config.data.source=photos", "--config.learning_rate=0.02"]
    assert run_finetune(fixture_root, tmp_path, *flags) == 0
    monkeypatch.chdir(tmp_path)
    assert main.main(["--mode=eval", "--workdir=."]) == 0
    assert read_metric(tmp_path, "eval/count")[-1][1] == get_holdout_count(tmp_path)


def test_per_class_report_matches_scikit_learn(workdir_copy, tmp_path):
    test_directory = tmp_path / "test"
    write_image_directory(test_directory, CLASS_NAMES[:3], 45, seed=5)
    flags = [f"--workdir={workdir_copy}", f"--output={tmp_path / 'out'}"]
    assert main.main(["--mode=eval", *flags, f"--config.data.source={test_directory}"]) == 0
    assert main.main(["--mode=predict", *flags, str(test_directory)]) == 0
    predictions = read_json_lines(tmp_path / "out" / "predictions.jsonl")
    true_labels = [prediction["image"].split("/")[-2] for prediction in predictions]
    predicted_labels = [prediction["labels"][0] for prediction in predictions]
    report = read_json_lines(tmp_path / "out" / "per_class.jsonl")
    assert [(row["class"], row["count"]) for row in report] == [
        (name, 15) for name in CLASS_NAMES[:3]
    ]
    expected = recall_score(true_labels, predicted_labels, labels=CLASS_NAMES[:3], average=None)
    assert [row["accuracy"] for row in report] == pytest.approx(expected.tolist())
    assert read_metric(workdir_copy, "eval/top1")[-1][1] == pytest.approx(expected.mean())
    for directory in (workdir_copy, tmp_path / "out"):
        assert Image.open(directory / "confusion.png").size == (640, 640)


def test_training_report_describes_best_checkpoint(finished_workdir):
    correct_count = sum(
        row["correct"] for row in read_json_lines(finished_workdir / "per_class.jsonl")
    )
    assert (
        correct_count / get_holdout_count(finished_workdir)
        == dict(read_metric(finished_workdir, "eval/top1"))[find_best_step(finished_workdir)]
    )


@pytest.mark.parametrize(
    ("flag", "trainable_prefixes"),
    [
        ("--config.head_only", ("head.",)),
        ("--config.frozen_stages=1", ("backbone.stages.1.", "norm.", "head.")),
    ],
)
def test_frozen_params_are_unchanged_in_ema(fixture_root, tmp_path, flag, trainable_prefixes):
    assert (
        run_finetune(fixture_root, tmp_path, flag, "--config.epochs=1", "--config.ema_decay=0.3")
        == 0
    )
    initial_params = (
        pretrained.read_weights(fixture_root / "weights").remap_classifier(CLASS_NAMES).params
    )
    trained_params = pretrained.read_weights(tmp_path).params
    changed_names = {
        name
        for name in trained_params
        if not np.array_equal(trained_params[name], initial_params[name])
    }
    assert changed_names == {name for name in trained_params if name.startswith(trainable_prefixes)}


def test_init_from_workdir_supports_new_window_size(
    fixture_root, finished_workdir, tmp_path, capsys
):
    flags = [
        f"--config.init_from={finished_workdir}",
        "--config.image_size=24",
        "--config.model.window=6",
    ]
    assert run_finetune(fixture_root, tmp_path, *flags, "--config.steps=1") == 0
    output = capsys.readouterr().out
    assert "from window 4 to 6" in output
    assert "New head" not in output
    assert json.loads((tmp_path / "config.json").read_text())["data"]["eval_crop"] == 0.8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=swin_t"], "does not match the config's model"),
        ([], "classes that are not in the model: '$5 note'"),
    ],
)
def test_eval_rejects_randomly_initialized_params(fixture_root, tmp_path, capsys, flags, message):
    assert run_finetune(fixture_root, tmp_path, "--mode=eval", *flags) == 1
    assert message in capsys.readouterr().err


def test_finetune_requires_data_source(tmp_path, capsys):
    assert main.main(["--config=finetune", f"--workdir={tmp_path}"]) == 1
    assert "--config.data.source=DIRECTORY" in capsys.readouterr().err
