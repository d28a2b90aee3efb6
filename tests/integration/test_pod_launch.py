"""scripts/tpu_pod.sh over loopback SSH, with the data and the workdir in a bucket."""

import json
import re
import shlex

import pytest
from cluster import SINGLE_STAGE_OVERRIDES, run_cluster
from loopback_pod import LoopbackPod, wait_until

from helpers import (
    REPOSITORY_ROOT,
    create_tiny_flags,
    read_checkpoint_bytes,
    read_deterministic_metrics,
    write_tfds,
)

SETTINGS = SINGLE_STAGE_OVERRIDES | {
    "steps": 400,
    "log_every": 10,
    "eval_every": 200,
    "checkpoint_every": 20,
}


@pytest.fixture
def pod(gcs, tmp_path):
    with LoopbackPod(tmp_path / "pod", gcs.get_client_environment()) as pod:
        yield pod


def get_documented_start_flags():
    text = (REPOSITORY_ROOT / "docs" / "scaling.md").read_text().replace("\\\n", "")
    (command,) = re.findall(r"^scripts/tpu_pod\.sh start NAME ZONE (.*)", text, re.MULTILINE)
    return shlex.split(command.replace("BUCKET", "bucket"))


def test_stopped_and_preempted_pod_run_matches_uninterrupted_run(pod, gcs, tmp_path):
    counts = {"train": 64, "validation": 9}
    write_tfds(tmp_path / "tfds", "imagenet2012", ["dog", "cat"], counts, shard_count=8)
    gcs.upload_directory(tmp_path / "tfds", "tfds")
    cache_directory = tmp_path / "a cache; with $quoting"
    overrides = create_tiny_flags("imagenet2012", "", **SETTINGS)[2:]
    arguments = [
        f"SWIN_JAX_DATA_CACHE={cache_directory}",
        *get_documented_start_flags(),
        *overrides,
    ]
    assert pod.run_script("log").stdout.count("No run has been started") == 2

    invalid_start = pod.run_script("start", *arguments, "--config.bach_size=8")
    assert invalid_start.returncode == 1
    assert invalid_start.stdout.count("did you mean 'batch_size'?") == 2, invalid_start.stdout

    # gcloud retries a command when its connection drops.
    started = pod.run_script("start", *arguments, FAKE_TPU_REPEATED_ACTION="start")
    assert started.returncode == 0, started.stdout
    assert "Starting from scratch" in started.stdout
    assert re.search(r"Host: \S+, process 1 of 2. Progress is in the log of", pod.read_log(0))
    assert re.search(r"Host: \S+, process 0 of 2. Progress is in this log", pod.read_log(1))
    assert pod.read_log(1).count("Host: ") == 1
    second_start = pod.run_script("start", *arguments)
    assert second_start.returncode == 1
    assert "A run is in progress" in second_start.stdout

    wait_until(lambda: "step 10/400" in pod.read_log(1))
    stopped = pod.run_script("stop")
    assert (stopped.returncode, stopped.stdout.count("Exited with 143")) == (0, 2), stopped.stdout
    saved_step = int(re.search(r"Saved step (\d+)", stopped.stdout)[1])
    assert len([file for file in (cache_directory / "shards").iterdir() if file.is_file()]) >= 8

    assert f"Resuming at step {saved_step} " in pod.run_script("start", *arguments).stdout
    next_step = (saved_step // 20 + 2) * 20
    wait_until(lambda: f"swin_b/checkpoints/{next_step}/commit_success.txt" in gcs.objects)
    pod.recreate_workers()
    cache_directory.rename(tmp_path / "old_cache")
    del gcs.objects["swin_b/lease"]  # otherwise the next start polls the lease for 30 seconds
    assert "swin_b/checkpoints/400/commit_success.txt" not in gcs.objects

    assert "Resuming at step" in pod.run_script("start", *arguments).stdout
    wait_until(lambda: not pod.list_processes())
    finished = pod.run_script("log").stdout
    assert finished.count("Exited with 0") == 2, finished
    assert "step 400/400  eval/top1" in finished

    local_flags = ["--config=swin_b", f"--config.data.tfds_dir={tmp_path / 'tfds'}", *overrides]
    run_cluster([*local_flags, f"--workdir={tmp_path / 'local'}"], 2)
    from_pod = gcs.download_directory("swin_b", tmp_path / "from_pod")
    assert len(json.loads((from_pod / "run.json").read_text())["starts"]) == 3
    assert read_deterministic_metrics(from_pod) == read_deterministic_metrics(tmp_path / "local")
    assert read_checkpoint_bytes(from_pod) == read_checkpoint_bytes(tmp_path / "local")
