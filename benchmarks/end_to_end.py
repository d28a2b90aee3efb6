"""Times main.py from JPEG files to checkpoints, then kills and resumes a second run.

    python benchmarks/end_to_end.py --data DIRECTORY --config.kernels=fused

DIRECTORY is any directory with JPEGs below it; the dataset consists of symlinks to them in 1,000
classes. Other arguments are passed to main.py. On a GPU, add --config.deterministic for identical
checkpoints.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from input_scale import find_jpegs, write_class_directories

MAIN_SCRIPT = Path(__file__).parent.parent / "main.py"
EVALUATION_IMAGE_COUNT = 1_001  # leaves a partial last batch


def run_main(flags: list[str], kill_after: Path | None = None) -> float:
    """Runs main.py with `flags` and returns the seconds until its first step is logged.

    Sends SIGKILL to the process once the path `kill_after` exists.
    """
    start_time = time.monotonic()
    first_step_seconds = None
    command = [sys.executable, MAIN_SCRIPT, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            elapsed_seconds = time.monotonic() - start_time
            is_step_line = line.startswith("step ") and "images/s" in line
            if not (is_step_line and first_step_seconds):
                print(f"[{elapsed_seconds:6.1f} s] {line}", end="", flush=True)
            if is_step_line:
                first_step_seconds = first_step_seconds or elapsed_seconds
            if kill_after and kill_after.exists():
                process.kill()
    expected_code = -signal.SIGKILL if kill_after else 0
    if process.returncode != expected_code:
        sys.exit(f"main.py exited with code {process.returncode}; expected {expected_code}")
    return first_step_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--config", default="swin_b")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--images", type=int, default=100_000, help="size of the training set")
    args, overrides = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        files = find_jpegs(args.data)
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")  # an empty cache forces compilation
        write_class_directories(root / "data" / "train", files, args.images)
        write_class_directories(root / "data" / "val", files, EVALUATION_IMAGE_COUNT)
        save_step = args.steps // 2
        flags = [
            f"--config={args.config}",
            f"--config.data.source={root / 'data'}",
            "--config.data.eval_split=val",  # its images are also training images
            f"--config.steps={args.steps}",
            f"--config.checkpoint_every={save_step}",
            f"--config.eval_every={args.steps}",
            "--config.log_every=1",
            *overrides,
        ]
        uninterrupted_workdir = root / "uninterrupted"
        killed_workdir = root / "killed"
        results = {"first_step_seconds": run_main([*flags, f"--workdir={uninterrupted_workdir}"])}
        lines = (uninterrupted_workdir / "metrics.jsonl").read_text().splitlines()
        *step_records, eval_record = map(json.loads, lines)
        # Skip the first quarter of the steps, which consumes the prefetched batches.
        steady_records = step_records[args.steps // 4 :]
        throughputs = [record["train/images_per_second"] for record in steady_records]
        start_record = json.loads((uninterrupted_workdir / "run.json").read_text())["starts"][0]
        results |= {
            "images_per_second": statistics.harmonic_mean(throughputs),
            "median_images_per_second": statistics.median(throughputs),
            "input_wait": statistics.mean(record["train/input_wait"] for record in steady_records),
            "evaluated_images": eval_record["eval/count"],
            **{key: start_record[key] for key in ("devices", "kernels", "accumulation")},
        }
        print(json.dumps(results), flush=True)

        flags.append(f"--workdir={killed_workdir}")
        checkpoint_directory = killed_workdir / "checkpoints" / str(save_step)
        results["cached_first_step_seconds"] = run_main(flags, kill_after=checkpoint_directory)
        results["resumed_first_step_seconds"] = run_main(flags)
        checksums = {
            (workdir / "checkpoints" / str(args.steps) / "checksums" / "metadata").read_text()
            for workdir in (uninterrupted_workdir, killed_workdir)
        }
        results["identical_checkpoints"] = len(checksums) == 1

    for name, value in results.items():
        print(f"{name:30}{value:.2f}" if isinstance(value, float) else f"{name:30}{value}")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
