"""Runs the GPU benchmarks on a CPU, with a tiny model."""

import json
import subprocess

from conftest import FAST_COMPILE_ENV

from helpers import launch_process


def test_smoke_test_runs_each_kind_of_part_and_resumes(photo_directory, tmp_path):
    def run_suite(*flags):
        flags = ("--smoke_test", f"--data={photo_directory}", f"--output={tmp_path}", *flags)
        process = launch_process(
            *flags, program="benchmarks/gpu_suite.py", env=FAST_COMPILE_ENV, stdout=subprocess.PIPE
        )
        output, _ = process.communicate()
        logs = {file.name: file.read_text()[-2000:] for file in tmp_path.glob("*.log")}
        assert process.returncode == 0, (output, logs)
        return output

    assert run_suite("--count=1").count("Running") == 1
    output = run_suite()
    assert "Running kernel_tests" not in output
    metrics = {name: part["metrics"] for name, part in json.loads(output.splitlines()[-1]).items()}
    assert metrics["whole_run"]["identical_checkpoints"]
    assert metrics["profile_swin_b"]["launch_count"] > 10
    assert len(metrics["other_libraries"]["train_runs"][0]["images_per_second"]) == 4
    assert metrics["other_libraries"]["train_ratio"] > 0
    assert metrics["whole_run_timm"]["images_per_second"] > 0
