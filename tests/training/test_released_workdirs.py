"""Compatibility with workdirs of earlier versions: digits runs killed between steps 3 and 6."""

import shutil

import pytest
from PIL import Image

from helpers import REPOSITORY_ROOT, read_deterministic_metrics, read_metric, write_image_directory
from swin_jax import main, pretrained
from swin_jax.training import resuming
from swin_jax.training.workdir import FORMAT_VERSION, Workdir


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def workdir(request, tmp_path):
    return shutil.copytree(
        REPOSITORY_ROOT / f"tests/workdirs/format_{request.param}", tmp_path / "run"
    )


def test_released_workdir_reproduces_eval_loss(workdir):
    expected_loss = dict(read_metric(workdir, "eval/loss"))[3]
    assert main.main(["--mode=eval", f"--workdir={workdir}"]) == 0
    assert read_metric(workdir, "eval/loss")[-1] == (3, pytest.approx(expected_loss, rel=1e-5))
    assert pretrained.load(workdir).class_names == tuple("0123456789")


def test_released_workdir_resumes_with_optimizer_state_and_metrics(workdir, monkeypatch):
    recorded_devices = Workdir(workdir).read_start_records()[-1]["devices"]
    monkeypatch.setattr(resuming, "_describe_devices", lambda: recorded_devices)
    original_losses = read_metric(workdir, "train/loss"), read_metric(workdir, "eval/loss")
    assert main.main([f"--workdir={workdir}"]) == 0
    assert Workdir(workdir).list_checkpoint_steps() == [3, 6]
    for name, expected in zip(("train/loss", "eval/loss"), original_losses, strict=True):
        assert dict(read_metric(workdir, name)) == pytest.approx(dict(expected), rel=1e-4)


@pytest.fixture(params=["1_classification", "1_segmentation", "1_detection", "2_classification"])
def holdout_run(request, tmp_path):
    """Returns the workdir, data directory and flags of a run with a 25% holdout."""
    fixture_root = REPOSITORY_ROOT / "tests" / "workdirs"
    workdir = shutil.copytree(fixture_root / f"format_{request.param}", tmp_path / "run")
    data_directory = shutil.copytree(fixture_root / "data" / request.param[2:], tmp_path / "data")
    return (
        workdir,
        data_directory,
        [f"--workdir={workdir}", f"--config.data.source={data_directory}"],
    )


def test_released_workdir_keeps_holdout_and_resumes_for_each_task(holdout_run):
    workdir, data_directory, flags = holdout_run
    original_records = {
        (record["step"], "eval/count" in record): record
        for record in read_deterministic_metrics(workdir)
    }

    def assert_step_3_metrics():
        init_flag = f"--config.init_from={workdir}/checkpoints/3"
        assert main.main(["--mode=eval", *flags, init_flag]) == 0
        expected = original_records[3, True]
        actual = read_deterministic_metrics(workdir)[-1]
        assert {key: actual[key] for key in expected} == pytest.approx(expected, rel=1e-4)

    assert_step_3_metrics()
    assert main.main(flags) == 0
    resumed_records = [
        # Formats 1 and 2 did not log the terms of the loss.
        {key: value for key, value in record.items() if not key.startswith("train/loss/")}
        for record in read_deterministic_metrics(workdir)
        if "weights" not in record
    ]
    assert resumed_records == [
        pytest.approx(record, rel=1e-3) for record in original_records.values()
    ]
    assert Workdir(workdir).get_format() == FORMAT_VERSION
    assert sorted(Workdir(workdir).read_scores([3, 6])) == [3, 6]

    if (data_directory / "a").exists():  # the upgraded workdir identifies images by content
        (data_directory / "a" / "0.png").rename(data_directory / "a" / "renamed.png")
    assert_step_3_metrics()


def test_format_1_run_rejects_unrecoverable_holdout(tmp_path, capsys):
    fixture_root = REPOSITORY_ROOT / "tests" / "workdirs"
    workdir = shutil.copytree(fixture_root / "format_1_classification", tmp_path / "run")
    data_directory = shutil.copytree(fixture_root / "data" / "classification", tmp_path / "data")
    for file in (workdir / "run.json", workdir / "config.json"):
        file.write_text(
            file.read_text().replace("/tmp/swin-jax-fixtures/classification", str(data_directory))
        )
    data_copy = shutil.copytree(data_directory, tmp_path / "copy")
    (data_copy / "a" / "0.png").rename(data_copy / "a" / "renamed.png")
    assert (
        main.main(["--mode=eval", f"--workdir={workdir}", f"--config.data.source={data_copy}"]) == 0
    )
    assert read_metric(workdir, "eval/count")[-1] == (3, 4)
    (data_directory / "a" / "0.png").unlink()
    for flag in ("--mode=eval", "--allow_changes"):
        assert main.main([flag, f"--workdir={workdir}"]) == 1
        assert "did not record its images" in capsys.readouterr().err
    assert (
        main.main(["--mode=eval", f"--workdir={workdir}", f"--config.data.source={data_copy}"]) == 1
    )


def test_format_1_run_ignores_heic_files_and_dev_split(tmp_path):
    fixture_root = REPOSITORY_ROOT / "tests" / "workdirs"
    workdir = shutil.copytree(fixture_root / "format_1_classification", tmp_path / "run")
    data_directory = shutil.copytree(
        fixture_root / "data" / "classification", tmp_path / "data" / "train"
    )
    Image.new("RGB", (16, 16)).save(data_directory / "a" / "phone.heic")
    write_image_directory(tmp_path / "data" / "dev", ["a", "b"], 2)
    flags = [f"--workdir={workdir}", f"--config.data.source={data_directory.parent}"]
    for mode in ("eval", "train", "train", "eval"):
        assert main.main([f"--mode={mode}", *flags]) == 0
    assert {count for _, count in read_metric(workdir, "eval/count")} == {4}


def test_format_1_run_rejects_missing_checkpoints(tmp_path, capsys):
    workdir = shutil.copytree(REPOSITORY_ROOT / "tests" / "workdirs" / "format_1", tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "3")
    assert main.main([f"--workdir={workdir}"]) == 1
    assert "checkpoints are missing" in capsys.readouterr().err


def test_newer_workdir_format_is_rejected(workdir, capsys):
    (workdir / "run.json").write_text(f'{{"format": {FORMAT_VERSION + 1}}}')
    assert main.main([f"--workdir={workdir}"]) == 1
    assert "written by a newer swin-jax" in capsys.readouterr().err
