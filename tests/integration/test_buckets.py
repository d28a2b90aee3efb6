"""Workdirs and data at gs:// paths, using the real client libraries and a Cloud Storage stub."""

import shutil
import subprocess
import sys

import pytest
from cluster import SINGLE_STAGE_OVERRIDES, Cluster, run_cluster

from dense_helpers import write_coco, write_masks
from helpers import (
    convert_to_tfrecord,
    create_tiny_flags,
    read_checkpoint_bytes,
    read_deterministic_metrics,
    read_json_lines,
    read_metric,
    write_image_directory,
    write_tfds,
)

SETTINGS = {
    "steps": 40,
    "log_every": 5,
    "eval_every": 20,
    "checkpoint_every": 10,
} | SINGLE_STAGE_OVERRIDES

# Arguments: a config name and a data source. Prints the size of each image of the training split,
# and then the files that prediction would read.
READ_SOURCE_SCRIPT = """
import sys
from swin_jax import configs, tasks
from swin_jax.inputs import sources
from swin_jax.inputs.sources import image_folder

config = configs.load(sys.argv[1])
config.data.source = sys.argv[2]
dataset = sources.open_source(tasks.create_source_request(config)).open_split("train")
print([dataset.read(index)[0].size for index in range(dataset.size)])
print(image_folder.collect_image_files([sys.argv[2]], excluded_names=()))
"""


@pytest.mark.long
def test_two_host_bucket_run_killed_during_save_matches_local_run(gcs, tmp_path):
    counts = {"train": 40, "validation": 9}
    write_tfds(tmp_path / "tfds", "pets", ["dog", "cat"], counts, shard_count=2)
    gcs.upload_directory(tmp_path / "tfds", "tfds")
    settings = SETTINGS | {"keep_checkpoints": 2, "data.tfds_dir": tmp_path / "tfds"}
    run_cluster(create_tiny_flags("pets", tmp_path / "disk", **settings), 2)

    flags = create_tiny_flags(
        "pets", "gs://bucket/run", **settings | {"data.tfds_dir": "gs://bucket/tfds"}
    )
    with Cluster(flags, 2) as cluster:
        cluster.wait_until(lambda: any("checkpoints/30/" in name for name in list(gcs.objects)))
    assert "run/checkpoints/30/commit_success.txt" not in gcs.objects
    assert "Resuming at step 20" in run_cluster(["--workdir=gs://bucket/run"], 2)[0]

    local_workdir = gcs.download_directory("run", tmp_path / "local_workdir")
    assert read_deterministic_metrics(local_workdir) == read_deterministic_metrics(
        tmp_path / "disk"
    )
    assert read_checkpoint_bytes(local_workdir) == read_checkpoint_bytes(tmp_path / "disk")
    for pattern in ("checkpoints/*", "*.json*", "*.png", "lease", "probe*"):
        actual_names = {path.name for path in local_workdir.glob(pattern)}
        expected_names = {path.name for path in (tmp_path / "disk").glob(pattern)}
        assert actual_names == expected_names


def test_bucket_workdir_supports_locking_corruption_recovery_eval_and_predict(
    gcs, photo_directory, tmp_path
):
    gcs.upload_directory(photo_directory, "photos")
    gcs.put_object("photos/train/", b"")  # a directory placeholder, as the Cloud console creates
    flags = create_tiny_flags(
        "gs://bucket/photos", "gs://bucket/run", **SETTINGS | {"steps": 10**6}
    )
    with Cluster(flags) as first_run:
        first_run.wait_until(lambda: "run/checkpoints/20/commit_success.txt" in gcs.objects)
        with Cluster(flags) as second_run:
            assert second_run.wait() == [1]
            assert "another run is using gs://bucket/run" in second_run.read_output()
        first_run.processes[0].terminate()
        assert first_run.wait() == [143]
        latest_step = int(first_run.read_output().partition("Saved step ")[2].split()[0])

    resume_flags = [f"--config.steps={latest_step}", "--allow_changes"]
    original_objects = dict(gcs.objects)
    # A failed request must not be treated as a missing or corrupt checkpoint.
    for url_substring in ("run/checkpoints", f"run/checkpoints/{latest_step}/params/manifest"):
        gcs.forbidden_url_substring = url_substring
        with Cluster([*flags, *resume_flags]) as cluster:
            assert cluster.wait() == [1]
        assert gcs.objects == original_objects
    gcs.forbidden_url_substring = ""

    del gcs.objects[f"run/checkpoints/{latest_step}/params/manifest.ocdbt"]
    assert f"checkpoints/{latest_step} is corrupt" in run_cluster([*flags, *resume_flags])[0]
    assert any(name.startswith(f"run/checkpoints/{latest_step}.damaged-") for name in gcs.objects)

    run_cluster(["--mode=eval", "--workdir=gs://bucket/run"])
    weights_flag = f"--config.init_from=gs://bucket/run/checkpoints/{latest_step}"
    run_cluster(
        ["--mode=predict", weights_flag, "--output=gs://bucket/run", "gs://bucket/photos/val"]
    )
    local_workdir = gcs.download_directory("run", tmp_path)
    *_, training_eval_loss, checkpoint_eval_loss = read_metric(local_workdir, "eval/loss")
    assert checkpoint_eval_loss == training_eval_loss
    assert len(read_json_lines(local_workdir / "predictions.jsonl")) == 101
    assert read_json_lines(local_workdir / "eval" / "per_class.jsonl") == read_json_lines(
        local_workdir / "per_class.jsonl"
    )


def test_tfrecord_is_indexed_in_bucket_and_read_by_workers(gcs, tmp_path):
    convert_to_tfrecord(
        write_tfds(tmp_path / "tfds", "pets", ["dog", "cat"], {"train": 40}, shard_count=2)
    )
    gcs.upload_directory(tmp_path / "tfds", "tfds")
    for name, tfds_directory in ("disk", tmp_path / "tfds"), ("bucket", "gs://bucket/tfds"):
        settings = SINGLE_STAGE_OVERRIDES | {"data.tfds_dir": tfds_directory, "data.workers": 1}
        run_cluster(create_tiny_flags("pets", tmp_path / name, **settings))
    assert read_checkpoint_bytes(tmp_path / "bucket") == read_checkpoint_bytes(tmp_path / "disk")
    assert any(name.startswith("tfds/pets/5.1.0/swin-jax-index/") for name in gcs.objects)


def write_coco_beside_images(root):
    shutil.move(write_coco(root, "train", 3), root / "train" / "_annotations.coco.json")
    (root / "annotations").rmdir()


@pytest.mark.parametrize(
    ("config_name", "write_dataset"),
    [
        ("finetune", lambda root: write_image_directory(root, ["ant", "bee"], 3)),
        ("finetune_segmentation", lambda root: write_masks(root, "train", 3)),
        ("finetune_detection", write_coco_beside_images),
    ],
    ids=["classification", "segmentation", "detection"],
)
def test_source_in_bucket_root_or_subdirectory_matches_local_source(
    gcs, tmp_path, config_name, write_dataset
):
    def read_source(source):
        command = [sys.executable, "-c", READ_SOURCE_SCRIPT, config_name, source]
        return subprocess.check_output(command, text=True)

    root = tmp_path / "data"
    write_dataset(root)
    expected = read_source(root)
    gcs.upload_directory(root, "data")
    assert read_source("gs://bucket//./data/") == expected.replace(str(root), "gs://bucket/data")
    gcs.objects = {name.removeprefix("data/"): value for name, value in gcs.objects.items()}
    assert read_source("gs://bucket") == expected.replace(str(root), "gs://bucket")


def test_missing_bucket_reports_single_line_error(gcs):
    with Cluster(create_tiny_flags("synthetic", "gs://absent/run")) as cluster:
        assert cluster.wait() == [1]
        (line,) = cluster.read_output().splitlines()
    assert "gs://absent/run" in line
