"""End-to-end training runs of a tiny model with the full recipe."""

import json
import os
import pty
import shutil
import termios
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import (
    create_task,
    create_tiny_config,
    create_tiny_flags,
    launch_process,
    open_training_splits,
    read_checkpoint_bytes,
    read_deterministic_metrics,
    read_metric,
    run_main,
)
from swin_jax import main, pretrained, train
from swin_jax.errors import UserError
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.inputs.transforms import on_device
from swin_jax.models import parameters
from swin_jax.training import checkpoints
from swin_jax.training.logs import TrainingLogger
from swin_jax.training.workdir import Workdir

EMA_OVERRIDES = {"ema_decay": 0.5}


@pytest.fixture(scope="module")
def finished_workdir(photo_directory, tmp_path_factory):
    """A run of six steps on eight devices, with checkpoints and evaluations at steps 3 and 6."""
    workdir = tmp_path_factory.mktemp("finished")
    train.train_and_evaluate(create_tiny_config(photo_directory, **EMA_OVERRIDES), workdir)
    return workdir


@pytest.fixture
def workdir_copy(finished_workdir, tmp_path):
    return shutil.copytree(finished_workdir, tmp_path / "run")


@pytest.fixture
def interrupted_workdir(workdir_copy):
    """The workdir of a run that was killed while saving step 6."""
    (workdir_copy / "checkpoints" / "6").rename(
        workdir_copy / "checkpoints" / "6.orbax-checkpoint-tmp"
    )
    with (workdir_copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "eval/to\n{"step": 6, "tr')
    return workdir_copy


def read_ema_params(workdir):
    return checkpoints.read_checkpoint(Workdir(workdir), 6)["ema"]


def assert_same_losses(workdir, expected_workdir, rtol):
    for name in ("train/loss", "train/grad_norm", "eval/loss"):
        np.testing.assert_allclose(
            read_metric(workdir, name), read_metric(expected_workdir, name), rtol=rtol
        )


def test_metrics_are_written_to_jsonl_and_tensorboard(finished_workdir):
    losses = read_metric(finished_workdir, "train/loss")
    assert [step for step, _ in losses] == [2, 4, 6]
    assert losses[0][1] == pytest.approx(np.log(3), abs=0.1)
    events = EventAccumulator(str(finished_workdir)).Reload().Scalars("train/loss")
    np.testing.assert_allclose([(event.step, event.value) for event in events], losses)
    assert json.loads((finished_workdir / "config.json").read_text())["batch_size"] == 16


def test_evaluation_matches_direct_computation(finished_workdir, photo_directory):
    config = create_tiny_config(photo_directory)
    _, dataset = open_training_splits(config)
    task = create_task(config, dataset.class_names)
    examples = [dataset.read(index) for index in range(dataset.size)]
    images = np.stack([task.preprocessing.resize_image(image) for image, _ in examples])
    labels = np.array([label for _, label in examples])
    model = parameters.merge_model(task.graph, read_ema_params(finished_workdir))
    images = on_device.normalize_images(images, Preprocessing())
    logits = np.asarray(jax.jit(lambda x: model(x))(images), np.float64)
    loss = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(101), labels]
    assert read_metric(finished_workdir, "eval/count") == [(3, 101), (6, 101)]
    assert read_metric(finished_workdir, "eval/top1")[-1] == (
        6,
        (logits.argmax(axis=1) == labels).mean(),
    )
    assert read_metric(finished_workdir, "eval/loss")[-1] == (
        6,
        pytest.approx(loss.mean(), rel=1e-6),
    )
    assert read_metric(finished_workdir, "eval/loss") != read_metric(
        finished_workdir, "eval_without_ema/loss"
    )


def test_losses_match_on_one_and_eight_devices(finished_workdir, photo_directory, tmp_path):
    output = run_main(*create_tiny_flags(photo_directory, tmp_path, **EMA_OVERRIDES), devices=1)
    assert_same_losses(tmp_path, finished_workdir, rtol=1e-5)
    assert "on 1 x cpu" in output
    assert "step 4/6  loss " in output
    assert "\r" not in output


def test_resume_is_exact_and_logs_each_step_once(finished_workdir, interrupted_workdir):
    assert main.main([f"--workdir={interrupted_workdir}"]) == 0
    assert read_deterministic_metrics(interrupted_workdir) == read_deterministic_metrics(
        finished_workdir
    )
    assert read_checkpoint_bytes(interrupted_workdir) == read_checkpoint_bytes(finished_workdir)
    assert sorted(
        directory.name for directory in (interrupted_workdir / "checkpoints").iterdir()
    ) == ["3", "6"]
    events = EventAccumulator(str(interrupted_workdir)).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [2, 4, 6]


def test_resume_on_fewer_devices_shows_progress_bar(finished_workdir, interrupted_workdir):
    reader_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 100))
    process = launch_process(f"--workdir={interrupted_workdir}", devices=1, stdout=terminal_fd)
    assert process.wait(timeout=300) == 0
    output = os.read(reader_fd, 100_000).decode()
    assert_same_losses(interrupted_workdir, finished_workdir, rtol=1e-5)
    assert "devices was 8 x cpu and is now 1 x cpu" in output
    progress_bar = [part for part in output.split("\r") if part.startswith("100%|")][-1]
    assert all(word in progress_bar for word in ("step 6/6", "loss", "images/s", "left"))


def test_resume_runs_missing_evaluation_once(finished_workdir, workdir_copy, photo_directory):
    metrics_file = workdir_copy / "metrics.jsonl"
    metrics_file.write_text("".join(metrics_file.read_text().splitlines(keepends=True)[:-1]))
    for _ in range(2):
        scores = train.train_and_evaluate(
            create_tiny_config(f"{photo_directory}/", **EMA_OVERRIDES), workdir_copy
        )
        assert metrics_file.read_text() == (finished_workdir / "metrics.jsonl").read_text()
        assert scores["eval/count"] == 101


def test_allow_changes_extends_run_and_keeps_latest_checkpoints(workdir_copy):
    assert main.main([f"--workdir={workdir_copy}", "--config.steps=10"]) == 1
    assert main.main([f"--workdir={workdir_copy}", "--config.steps=10", "--allow_changes"]) == 0
    first_start, second_start = Workdir(workdir_copy).read_start_records()
    assert (second_start["step"], second_start["changes"]) == (6, ("steps was 6 and is now 10",))
    assert (first_start["jax"], first_start["devices"]) == (jax.__version__, "8 x cpu")
    assert [step for step, _ in read_metric(workdir_copy, "train/loss")] == [2, 4, 6, 8, 10]
    best_step = Workdir(workdir_copy).find_best_step(range(11))
    assert set(Workdir(workdir_copy).list_checkpoint_steps()) == {6, 9, 10, best_step}
    assert main.main([f"--workdir={workdir_copy}", "--config.steps=8", "--allow_changes"]) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.5}, "learning_rate was 0.001 and is now 0.5"),
        ({"steps": None}, "steps was 6 and is now None"),
        ({"epochs": 1}, "epochs was 300 and is now 1"),
        ({"data.source": "digits"}, "data's size was 50 and is now 1437"),
    ],
)
def test_resume_rejects_changed_config_without_modifying_workdir(
    finished_workdir, workdir_copy, photo_directory, change, message
):
    with pytest.raises(UserError, match=message):
        train.train_and_evaluate(
            create_tiny_config(photo_directory, **EMA_OVERRIDES, **change), workdir_copy
        )
    for name in ("config.json", "metrics.jsonl"):
        assert (workdir_copy / name).read_text() == (finished_workdir / name).read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ema_decay": 0.0}, "unexpected 'ema/"),
        ({"data.source": "digits"}, "classes differ"),
    ],
)
def test_allow_changes_rejects_checkpoint_incompatible_changes(
    workdir_copy, photo_directory, change, message
):
    config = create_tiny_config(photo_directory, **EMA_OVERRIDES | change)
    with pytest.raises(UserError, match=f"{message}.*init_from"):
        train.train_and_evaluate(config, workdir_copy, allow_changes=True)
    assert len(Workdir(workdir_copy).read_start_records()) == 1


def test_resume_accepts_moved_data_and_rejects_modified_data(
    finished_workdir, interrupted_workdir, photo_directory, tmp_path
):
    moved_data = shutil.copytree(photo_directory, tmp_path / "moved")
    original_image = min((moved_data / "train" / "ant").iterdir())
    renamed_image = original_image.rename(original_image.with_stem("z"))
    with pytest.raises(UserError, match="the data's identity was"):
        train.train_and_evaluate(
            create_tiny_config(moved_data, **EMA_OVERRIDES), interrupted_workdir
        )
    renamed_image.rename(original_image)
    train.train_and_evaluate(create_tiny_config(moved_data, **EMA_OVERRIDES), interrupted_workdir)
    assert read_checkpoint_bytes(interrupted_workdir) == read_checkpoint_bytes(finished_workdir)


def find_largest_file(directory):
    return max(filter(Path.is_file, directory.rglob("d/*")), key=lambda file: file.stat().st_size)


def modify_array_element(checkpoint):
    """Changes one array element and leaves every file well-formed, like a bit flip."""
    store = {"driver": "ocdbt", "base": f"file://{checkpoint / 'ema'}", "path": "head.bias"}
    tensorstore.open({"driver": "zarr", "kvstore": store}).result()[0] = 7


CORRUPTIONS = {
    "truncated": lambda checkpoint: os.truncate(find_largest_file(checkpoint / "ema"), 100),
    "missing_item": lambda checkpoint: shutil.rmtree(checkpoint / "ema"),
    "empty": lambda checkpoint: [shutil.rmtree(item) for item in checkpoint.glob("*/")],
    "modified_value": modify_array_element,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_checkpoint_is_reported_preserved_and_skipped(
    finished_workdir, workdir_copy, capsys, corruption
):
    CORRUPTIONS[corruption](workdir_copy / "checkpoints" / "6")
    file_count = len(list((workdir_copy / "checkpoints" / "6").rglob("*")))
    assert pretrained.read_weights(workdir_copy).step == 3
    assert f"{workdir_copy}/checkpoints/6 is corrupt" in capsys.readouterr().out
    if corruption == "truncated":
        assert main.main([f"--workdir={workdir_copy}"]) == 0
        assert f"{workdir_copy}/checkpoints/6 is corrupt" in capsys.readouterr().out
        (preserved_checkpoint,) = (workdir_copy / "checkpoints").glob("6.damaged-*")
        assert len(list(preserved_checkpoint.rglob("*"))) == file_count
        assert read_deterministic_metrics(workdir_copy) == read_deterministic_metrics(
            finished_workdir
        )
        assert read_checkpoint_bytes(workdir_copy) == read_checkpoint_bytes(finished_workdir)


def test_resume_fails_when_all_checkpoints_are_corrupt(finished_workdir, workdir_copy, capsys):
    for step in "36":
        shutil.rmtree(workdir_copy / "checkpoints" / step / "training")
    assert main.main([f"--workdir={workdir_copy}"]) == 1
    assert "checkpoints/3 is corrupt" in capsys.readouterr().err
    assert Workdir(workdir_copy).list_checkpoint_steps() == [3, 6]
    assert read_deterministic_metrics(workdir_copy) == read_deterministic_metrics(finished_workdir)


def test_timed_checkpoints_and_profile_are_written(finished_workdir, photo_directory, tmp_path):
    settings = {"checkpoint_minutes": 1e-9, "keep_checkpoints": 9, "profile_step": 4}
    train.train_and_evaluate(
        create_tiny_config(photo_directory, **EMA_OVERRIDES, **settings), tmp_path
    )
    assert Workdir(tmp_path).list_checkpoint_steps() == [1, 2, 3, 4, 5, 6]
    assert read_checkpoint_bytes(tmp_path) == read_checkpoint_bytes(finished_workdir)
    (trace,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert b"train_step" in trace.read_bytes()


def test_consecutive_non_finite_steps_abort_without_checkpoint(photo_directory, tmp_path, capsys):
    settings = {"data.std": (1e-45,) * 3, "max_skipped_steps": 3}
    assert main.main(create_tiny_flags(photo_directory, tmp_path, **settings)) == 1
    assert "by step 3, 3 steps in a row" in capsys.readouterr().err
    assert read_metric(tmp_path, "train/skipped_steps") == [(2, 2)]
    assert Workdir(tmp_path).list_checkpoint_steps() == []


def test_eval_mode_requires_only_workdir(workdir_copy, capsys):
    assert main.main(["--mode=eval", f"--workdir={workdir_copy}"]) == 0
    assert "at step 6 (EMA)" in capsys.readouterr().out
    *_, training_result, eval_result = read_metric(workdir_copy, "eval/loss")
    assert eval_result == training_result


def test_eval_mode_rejects_training_images(workdir_copy, photo_directory, capsys):
    flags = [
        "--mode=eval",
        f"--workdir={workdir_copy}",
        f"--config.data.source={photo_directory}/train",
    ]
    assert main.main(flags) == 1
    assert "the run was trained on" in capsys.readouterr().err


def test_device_to_host_reads_occur_only_at_log_steps(photo_directory, tmp_path, monkeypatch):
    steps = []
    read_steps = set()
    array_type = type(jax.numpy.zeros(1))

    def patch_array_attribute(name):
        original = getattr(array_type, name)

        def record_read(*arguments, **options):
            read_steps.add(len(steps))
            return getattr(original, "fget", original)(*arguments, **options)

        monkeypatch.setattr(
            array_type, name, property(record_read) if name == "_value" else record_read
        )

    for name in ("_value", "__array__", "block_until_ready"):
        patch_array_attribute(name)
    monkeypatch.setattr(TrainingLogger, "advance_progress", lambda logger: steps.append(None))
    config = create_tiny_config(
        photo_directory, **EMA_OVERRIDES, log_every=4, eval_every=6, checkpoint_every=6
    )
    train.train_and_evaluate(config, tmp_path)
    assert read_steps - {0} == {4, 6}
