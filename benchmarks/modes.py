"""Times every mode of every task end to end, including startup, on a small and a large input.

    python benchmarks/modes.py

The models use Swin-T at reduced image sizes, on synthetic photos of mixed sizes. The PyTorch
baseline is a minimal script that runs the loading code in the export's README.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).parent.parent
MAIN_SCRIPT = REPOSITORY_ROOT / "main.py"
sys.path.insert(0, str(REPOSITORY_ROOT / "tests"))

# Each task's config flags, export format, and number of images in the large input.
TASKS = {
    "classification": (["--config=finetune"], "timm", 200),
    "segmentation": (
        ["--config=finetune_segmentation", "--config.image_size=256"],
        "transformers",
        24,
    ),
    "detection": (["--config=finetune_detection", "--config.image_size=320"], "torchvision", 24),
}
BATCH_SIZE = 2
SHORT_RUN_STEPS = 2
LONG_RUN_STEPS = 10
# Arguments: the export directory, the image directory and the batch size.
TORCH_PROGRAM = """
import re, sys, torch
from pathlib import Path
from PIL import Image
exec(re.search(r"```python\\n(.*)```", Path(sys.argv[1], "README.md").read_text(), re.DOTALL)[1])
files = sorted(Path(sys.argv[2]).rglob("*.jpg"))
batch_size = int(sys.argv[3])
with torch.inference_mode():
    for start in range(0, len(files), batch_size):
        batch_files = files[start : start + batch_size]
        model(torch.cat([preprocess(Image.open(file)) for file in batch_files]))
"""
# Calls `main` twice in one process and prints the second call's seconds, which is the latency of
# rerunning a notebook cell. Each call takes the common flags and one of the last two arguments.
RERUN_PROGRAM = """
import sys, time
from swin_jax.main import main
for last_argument in sys.argv[-2:]:
    start_time = time.perf_counter()
    assert main([*sys.argv[1:-2], last_argument]) == 0
print(time.perf_counter() - start_time)
"""


class ProcessResult(NamedTuple):
    seconds: float
    peak_gb: float  # peak resident memory of the largest process in the process tree
    output: str  # stdout and stderr


def run_python(*arguments: object) -> ProcessResult:
    """Runs Python with `arguments` in a subprocess. Exits with its output if it fails."""
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        output = process.stdout.read().decode()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        sys.exit(output)
    return ProcessResult(time.perf_counter() - start_time, usage.ru_maxrss / 1e6, output)


def write_dataset(task: str, root: Path, image_count: int) -> Path:
    """Writes a training set for `task` under `root` and returns the directory of its images."""
    from dense_helpers import write_coco, write_masks
    from helpers import generate_photos

    def get_image_size(index: int) -> tuple[int, int]:
        return ((640, 480), (1200, 800), (375, 500))[index % 3]

    if task == "segmentation":
        return write_masks(root, "train", image_count, size=get_image_size) / "images"
    if task == "detection":
        annotation_file = write_coco(root, "train", image_count, size=get_image_size)
        return annotation_file.parent.with_name("train")
    for index, photo in enumerate(generate_photos(image_count, size_range=(200, 400))):
        class_directory = root / "train" / "ab"[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        photo.resize(get_image_size(index)).save(class_directory / f"{index}.jpg")
    return root


def measure_mode(
    flags: list[str],
    last_arguments: list[str],
    large_input: str | Path | None = None,
    extra_image_count: int = 0,
) -> dict[str, float]:
    """Returns the timings and the peak memory of one mode of main.py.

    Args:
        flags: The flags that all runs have in common.
        last_arguments: The last argument of each of four runs: two in separate processes, then
            two in one process.
        large_input: The last argument that selects the large input. If given, the result includes
            "rate", the marginal images per second.
        extra_image_count: The number of images that `large_input` adds.
    """
    first_run = run_python(MAIN_SCRIPT, *flags, last_arguments[0])
    second_run = run_python(MAIN_SCRIPT, *flags, last_arguments[1])
    metrics = {"first": first_run.seconds, "second": second_run.seconds, "gb": second_run.peak_gb}
    rerun = run_python("-c", RERUN_PROGRAM, *flags, *last_arguments[2:])
    metrics["python"] = float(rerun.output.split()[-1])
    if large_input:
        run_python(MAIN_SCRIPT, *flags, large_input)  # compiles for the new shapes
        large_run = run_python(MAIN_SCRIPT, *flags, large_input)
        metrics["gb"] = large_run.peak_gb
        metrics["rate"] = extra_image_count / (large_run.seconds - second_run.seconds)
    return metrics


def measure_task(task: str, root: Path) -> dict[str, dict[str, float]]:
    """Returns the metrics of each mode of `task`. Data and outputs are written under `root`."""
    config_flags, export_format, image_count = TASKS[task]
    extra_image_count = image_count - 1
    small_source = root / "small"
    large_source = root / "large"
    small_image_directory = write_dataset(task, small_source, 1)
    large_image_directory = write_dataset(task, large_source, image_count)
    os.environ["XDG_CACHE_HOME"] = str(root / "cache")

    def create_path_flags(flag: str, name: str) -> list[str]:
        """Returns four values of `flag` with distinct paths. The first path is `root / name`."""
        return [f"--{flag}={root / name}{suffix}" for suffix in ("", 2, 3, 4)]

    metrics = {}
    train_flags = [
        *config_flags,
        f"--config.data.source={large_source}",
        f"--config.batch_size={BATCH_SIZE}",
        "--config.data.eval_split=",
        "--config.data.holdout=0",
    ]
    metrics["train"] = measure_mode(
        [*train_flags, f"--config.steps={SHORT_RUN_STEPS}"], create_path_flags("workdir", "run")
    )
    step_flags = [f"--config.steps={LONG_RUN_STEPS}", f"--config.log_every={LONG_RUN_STEPS // 2}"]
    run_python(MAIN_SCRIPT, *train_flags, *step_flags, f"--workdir={root / 'long'}")
    last_record = (root / "long/metrics.jsonl").read_text().splitlines()[-1]
    metrics["train"]["rate"] = json.loads(last_record)["train/images_per_second"]

    workdir_flag = f"--workdir={root / 'run'}"
    metrics["export"] = measure_mode(
        [workdir_flag, "--mode=export", f"--format={export_format}"],
        create_path_flags("output", "export"),
    )
    metrics["eval"] = measure_mode(
        [workdir_flag, "--mode=eval", "--config.data.eval_split=train"],
        [f"--config.data.source={small_source}"] * 4,
        f"--config.data.source={large_source}",
        extra_image_count,
    )
    metrics["predict"] = measure_mode(
        [workdir_flag, "--mode=predict"],
        [str(small_image_directory)] * 4,
        large_image_directory,
        extra_image_count,
    )

    torch_batch_size = 8 if task == "classification" else 1
    small_run, large_run = (
        run_python("-c", TORCH_PROGRAM, root / "export", image_directory, torch_batch_size)
        for image_directory in (small_image_directory, large_image_directory)
    )
    metrics["predict in PyTorch"] = {
        "second": small_run.seconds,
        "rate": extra_image_count / (large_run.seconds - small_run.seconds),
        "gb": large_run.peak_gb,
    }
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    results = {"help_seconds": round(run_python(MAIN_SCRIPT, "--help").seconds, 2)}
    column_titles = {
        "first": "first s",
        "second": "second s",
        "python": "Python s",
        "rate": "images/s",
        "gb": "peak GB",
    }
    print(f"{'':36}", *(f"{title:>9}" for title in column_titles.values()))
    for task in args.tasks:
        with tempfile.TemporaryDirectory() as directory:
            for mode, row in measure_task(task, Path(directory)).items():
                cells = (f"{row[key]:9.1f}" if key in row else f"{'':9}" for key in column_titles)
                print(f"{task + ' ' + mode:36}", *cells, flush=True)
                results[f"{task} {mode}"] = {key: round(value, 2) for key, value in row.items()}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
