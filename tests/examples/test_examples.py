"""Runs the files of examples/ as their docstrings say, in real processes."""

import json
import shutil
import signal
import subprocess

import numpy as np
import pytest
from cluster import Cluster, read_last_logged_step, run_cluster
from sklearn.datasets import load_digits

from helpers import (
    generate_photos,
    launch_process,
    read_checkpoint_bytes,
    read_deterministic_metrics,
    read_json_lines,
    read_metric,
    run_main,
)

SMALL_MODEL = ["--config.model.width=16", "--config.model.depths=1,1", "--config.model.heads=1,2"]
ROTATION = ["--config=examples/rotation_task.py", *SMALL_MODEL]
ROTATION_TRAINING = [
    *ROTATION,
    "--config.steps=120",
    "--config.learning_rate=5e-3",
    "--config.log_every=10",
    "--config.checkpoint_every=15",
    "--config.eval_every=60",
    "--config.data.workers=1",
]


@pytest.fixture(scope="module")
def rotation_run(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("rotation")
    run_cluster([*ROTATION_TRAINING, f"--workdir={workdir}"], hosts=2)
    return workdir


def test_task_learns_on_two_hosts_and_logs_its_loss_terms(rotation_run):
    assert read_metric(rotation_run, "eval/count")[-1] == (120, 360)
    assert read_metric(rotation_run, "eval/accuracy")[-1][1] > 0.4  # chance is 0.25
    record = read_json_lines(rotation_run / "metrics.jsonl")[0]
    total = record["train/loss/cross_entropy"] + record["train/loss/z_loss"]
    assert record["train/loss"] == pytest.approx(total)


def test_task_resumes_bit_for_bit_after_a_kill(rotation_run, tmp_path):
    flags = [*ROTATION_TRAINING, f"--workdir={tmp_path}"]
    with Cluster(flags, hosts=2) as cluster:
        cluster.wait_until(lambda: read_last_logged_step(tmp_path) >= 40)
        for process in cluster.processes:
            process.kill()
        assert cluster.wait() == [-signal.SIGKILL] * 2
    assert "Resuming at step" in run_cluster(flags, hosts=2)[0]
    assert read_checkpoint_bytes(tmp_path) == read_checkpoint_bytes(rotation_run)
    assert read_deterministic_metrics(tmp_path) == read_deterministic_metrics(rotation_run)


def test_task_predicts_on_two_hosts_as_on_one(rotation_run, tmp_path):
    (tmp_path / "photos").mkdir()
    for index, photo in enumerate(generate_photos(5)):
        photo.save(tmp_path / "photos" / f"{index}.png")
    flags = [*ROTATION, "--mode=predict", f"--workdir={rotation_run}", f"{tmp_path}/photos"]
    run_cluster([*flags, f"--output={tmp_path}/two"], hosts=2)
    run_main(*flags, f"--output={tmp_path}/one")
    expected = read_json_lines(tmp_path / "one" / "predictions.jsonl")
    assert [row.keys() for row in expected] == [{"image", "degrees", "score"}] * 5
    actual = read_json_lines(tmp_path / "two" / "predictions.jsonl")
    assert actual == [pytest.approx(row, abs=1e-5) for row in expected]


def test_task_run_without_its_config_can_be_fine_tuned_but_not_evaluated(rotation_run, tmp_path):
    process = launch_process("--mode=eval", f"--workdir={rotation_run}", stderr=subprocess.PIPE)
    assert "give the --config that registers it" in process.communicate()[1]
    assert process.returncode == 1
    flags = ["--config=quickstart", *SMALL_MODEL, "--config.steps=1", "--config.head_only"]
    run_main(*flags, f"--config.init_from={rotation_run}", f"--workdir={tmp_path}")
    key = "params", "backbone.stages.1.blocks.0.mlp.fc1.kernel"
    assert read_checkpoint_bytes(tmp_path)[key] == read_checkpoint_bytes(rotation_run)[key]


def test_source_gives_the_losses_of_the_same_built_in_data(tmp_path):
    digits = load_digits()
    images = np.round(digits.images * 255 / 16).astype(np.uint8)
    is_validation = np.arange(len(images)) % 5 == 0
    np.savez(
        tmp_path / "digits.npz",
        train_images=images[~is_validation],
        train_labels=digits.target[~is_validation, None],
        val_images=images[is_validation],
        val_labels=digits.target[is_validation, None],
    )
    flags = ["--config=examples/npz_source.py", *SMALL_MODEL, "--config.steps=3"]
    npz_flags = [f"--config.data.source={tmp_path}/digits.npz", "--config.data.workers=1"]
    run_main(*flags, *npz_flags, f"--workdir={tmp_path}/npz")
    run_main(*flags, "--config.data.source=digits", f"--workdir={tmp_path}/digits")
    expected = read_deterministic_metrics(tmp_path / "digits")
    assert read_deterministic_metrics(tmp_path / "npz") == expected


def test_optimizer_lowers_the_loss_and_resumes_bit_for_bit(tmp_path):
    flags = ["--config=examples/adabelief_optimizer.py", *SMALL_MODEL, f"--workdir={tmp_path}"]
    flags += ["--config.steps=60", "--config.checkpoint_every=30"]
    run_main(*flags)
    assert json.loads((tmp_path / "config.json").read_text())["optimizer"] == "adabelief"
    losses = read_metric(tmp_path, "train/loss")
    assert losses[-1][1] < losses[0][1]
    expected_arrays = read_checkpoint_bytes(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "60")
    assert "Resuming at step 30" in run_main(*flags)
    assert read_checkpoint_bytes(tmp_path) == expected_arrays


def test_wandb_callback_records_the_metrics_offline(tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flags = ["--config=examples/wandb_callback.py", *SMALL_MODEL, "--config.steps=40"]
    run_main(*flags, f"--workdir={tmp_path}/run")

    (log_file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert (tmp_path / "run" / "wandb_run_id").read_text() in log_file.name
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in map(Record.FromString, read_leveldb_records(log_file))
    ]
    for name in ("train/loss", "eval/top1"):
        logged = [(row["step"], row[name]) for row in rows if name in row]
        assert logged == read_metric(tmp_path / "run", name)


def read_leveldb_records(path):
    """Yields the records of W&B's log, which has LevelDB's format after a header of 7 bytes."""
    content = path.read_bytes()
    block_size = 32768
    offset = header_size = 7
    record = b""
    while offset < len(content):
        length = int.from_bytes(content[offset + 4 : offset + 6], "little")
        record += content[offset + header_size :][:length]
        if content[offset + 6] in (1, 4):  # a complete record, or the last part of one
            yield record
            record = b""
        offset += header_size + length
        if -offset % block_size < header_size:
            offset += -offset % block_size
