"""Tests how training and evaluation handle unreadable images and a slow input pipeline."""

import errno
import shutil
import time

import pytest

from helpers import (
    create_tiny_flags,
    read_checkpoint_bytes,
    read_deterministic_metrics,
    read_metric,
    write_image_directory,
)
from swin_jax import main, storage
from swin_jax.inputs.decoding import images
from swin_jax.tasks.classification.transforms import TrainTransform
from swin_jax.training import logs


@pytest.fixture
def data_directory(tmp_path):
    """A dataset with exactly three training batches per epoch."""
    write_image_directory(tmp_path / "data" / "train", ["ant", "bee", "cat"], 48)
    write_image_directory(tmp_path / "data" / "val", ["ant", "bee", "cat"], 20, seed=1)
    return tmp_path / "data"


def assert_file_decodes(file):
    """Positive control for failure tests, which would also pass if every decode failed."""
    image = images.open_file(str(file))
    assert image.image().size == image.size


def truncate_files(files):
    for file in files:
        file.write_bytes(file.read_bytes()[:-100])


def test_unreadable_images_are_reported_once_counted_and_replaced_deterministically(
    data_directory, tmp_path, capsys
):
    corrupt_files = [data_directory / "train" / "ant" / f"{index:04}.jpg" for index in (0, 3, 6)]
    truncate_files(corrupt_files[:1])
    corrupt_files[1].write_text("<html>")
    corrupt_files[2].unlink()
    corrupt_files[2].symlink_to("nowhere")
    first_workdir = tmp_path / "first"
    assert main.main(create_tiny_flags(data_directory, first_workdir, log_every=3)) == 0
    warnings = capsys.readouterr().err.splitlines()
    assert sorted(line.split()[5] for line in warnings) == [f"{file}:" for file in corrupt_files]
    assert read_metric(first_workdir, "train/unreadable_images") == [(3, 3), (6, 3)]

    resumed_workdir = shutil.copytree(first_workdir, tmp_path / "resumed")
    shutil.rmtree(resumed_workdir / "checkpoints" / "6")
    assert main.main([f"--workdir={resumed_workdir}", "--config.data.workers=2"]) == 0
    assert read_deterministic_metrics(resumed_workdir) == read_deterministic_metrics(first_workdir)
    assert read_checkpoint_bytes(resumed_workdir) == read_checkpoint_bytes(first_workdir)
    assert len(capsys.readouterr().err.splitlines()) == 3


@pytest.mark.parametrize(("count", "max_fraction"), [(16, 0.01), (1, 0)])
def test_too_many_unreadable_images_stop_training_before_checkpoint(
    data_directory, tmp_path, capsys, count, max_fraction
):
    truncate_files(sorted((data_directory / "train" / "bee").iterdir())[:count])
    flags = create_tiny_flags(
        data_directory, tmp_path / "run", **{"data.max_unreadable": max_fraction}
    )
    assert main.main(flags) == 1
    assert "too many unreadable images" in capsys.readouterr().err.splitlines()[-1]
    assert not any((tmp_path / "run" / "checkpoints").iterdir())


def test_unreadable_limit_applies_to_epoch_ending_between_log_steps(
    data_directory, tmp_path, capsys
):
    truncate_files(sorted((data_directory / "train" / "bee").iterdir())[:6])  # the limit is 5
    intervals = dict.fromkeys(("steps", "log_every", "eval_every", "checkpoint_every"), 4)
    assert main.main(create_tiny_flags(data_directory, tmp_path / "run", **intervals)) == 1
    assert read_metric(tmp_path / "run", "train/unreadable_images") == [(4, 6)]


@pytest.mark.parametrize("workers", [0, 1])
def test_fully_unreadable_dataset_gives_one_line_error(data_directory, tmp_path, capsys, workers):
    files = list(data_directory.glob("train/*/*"))
    assert_file_decodes(files[0])
    truncate_files(files)
    flags = create_tiny_flags(data_directory, tmp_path / "run", **{"data.workers": workers})
    assert main.main(flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot read the image {data_directory}/train/" in line


def test_io_error_is_not_treated_as_unreadable_image(data_directory, tmp_path, capsys, monkeypatch):
    assert_file_decodes(data_directory / "train/ant/0003.jpg")
    original_read_bytes = storage.read_bytes

    def read_with_io_error(file):
        if str(file).endswith("train/ant/0003.jpg"):
            raise OSError(errno.EIO, "Input/output error")
        return original_read_bytes(file)

    monkeypatch.setattr(storage, "read_bytes", read_with_io_error)
    assert main.main(create_tiny_flags(data_directory, tmp_path / "run")) == 1
    assert "0003.jpg: [Errno 5] Input/output error" in capsys.readouterr().err


def test_evaluation_reports_skipped_images(data_directory, tmp_path, capsys):
    corrupt_file = data_directory / "val" / "bee" / "0001.jpg"
    truncate_files([corrupt_file])
    workdir = tmp_path / "run"
    assert main.main(create_tiny_flags(data_directory, workdir)) == 0
    assert capsys.readouterr().err.count(f"cannot read the image {corrupt_file}") == 2
    assert main.main(["--mode=eval", f"--workdir={workdir}"]) == 1
    warning, error = capsys.readouterr().err.splitlines()
    assert str(corrupt_file) in warning
    assert "leave out 1 of 20 images" in error
    assert read_metric(workdir, "eval/count") == [(3, 19), (6, 19), (6, 19)]
    assert read_metric(workdir, "eval/unreadable") == [(3, 1), (6, 1), (6, 1)]

    corrupt_file.unlink()
    assert main.main(["--mode=eval", f"--workdir={workdir}"]) == 0
    *_, (_, loss_with_skip), (_, loss_after_delete) = read_metric(workdir, "eval/loss")
    assert loss_with_skip == pytest.approx(loss_after_delete, rel=1e-6)
    truncate_files(list(data_directory.glob("val/*/*")))
    assert main.main(["--mode=eval", f"--workdir={workdir}"]) == 1
    assert "too many unreadable images" in capsys.readouterr().err


def test_slow_input_is_logged_and_reported_as_bottleneck_once(
    data_directory, tmp_path, capsys, monkeypatch
):
    original_transform = TrainTransform.__call__

    def transform_slowly(self, image, label, context):
        if context.step > 3 and context.row == 0:
            time.sleep(0.5)
        return original_transform(self, image, label, context)

    monkeypatch.setattr(TrainTransform, "__call__", transform_slowly)
    monkeypatch.setattr(logs, "_BOTTLENECK_SECONDS", 0.1)
    flags = create_tiny_flags(
        data_directory, tmp_path / "run", eval_every=6, checkpoint_every=6, log_every=1
    )
    assert main.main(flags) == 0
    assert 0.3 < read_metric(tmp_path / "run", "train/input_wait")[-1][1] <= 1
    assert capsys.readouterr().out.count("Input is the bottleneck") == 1
