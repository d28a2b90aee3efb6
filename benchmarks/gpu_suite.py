"""Runs every check and benchmark that needs a GPU, in resumable parts of under ten minutes each.

    python benchmarks/gpu_suite.py --data DIRECTORY --output RESULTS

DIRECTORY has JPEGs below it. Each part writes RESULTS/PART.log, and RESULTS/results.json has all
metrics. Running the command again skips the parts that have succeeded. It needs no network.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

REPOSITORY_ROOT = Path(__file__).parent.parent
PART_TIMEOUT_SECONDS = 570

# Each part's arguments to Python, most valuable first.
_STEP_SPEED = "benchmarks/step_speed.py --seconds=400"
_CANDIDATES = f"{_STEP_SPEED} --kernels fused cudnn plain --baselines"
PARTS = {
    "kernel_tests": "-m pytest -q -rP -n 8 --dist=load tests/models/kernels/test_kernels.py",
    "whole_run": "benchmarks/end_to_end.py --data={data} --config.kernels=fused"
    " --config.deterministic",
    "profile_swin_b": "benchmarks/kernel_times.py --model=swin_b",
    "candidates_swin_b": f"{_CANDIDATES} --model=swin_b",
    "candidates_swin_v2_t_w16": f"{_CANDIDATES} --model=swin_v2_t_w16",
    "candidates_swin_b_384": f"{_CANDIDATES} --model=swin_b_384 --batch=32",
    **{
        f"timm_{model}_{mode}": f"{_STEP_SPEED} --kernels fused --model={model} --modes {mode}"
        for model in ("swin_b", "swin_t", "swin_v2_t")
        for mode in ("train", "infer")
    },
    "other_libraries": f"{_STEP_SPEED} --kernels fused --model=swin_b"
    " --baselines transformers torchvision --modes train",
    "whole_run_timm": "benchmarks/timm_run.py --data={data}",
    "upernet": "benchmarks/dense_speed.py --model=upernet_swin_t --calls=10",
    "mask_rcnn": "benchmarks/dense_speed.py --model=mask_rcnn_swin_t --calls=10",
}

# With --smoke_test, these parts run with arguments that override theirs with a tiny model.
_TINY_STEP = "--model=quickstart --batch=2 --calls=1 --kernels plain"
SMOKE_TEST_ARGUMENTS = {
    "kernel_tests": "-n 0 -k gelu",
    "whole_run": "--config=quickstart --config.kernels=plain --config.batch_size=8 --steps=400"
    " --images=1000",
    "profile_swin_b": "--model=quickstart --batch=2 --kernels=plain --mode=infer",
    "other_libraries": f"{_TINY_STEP} --baselines 'eager sdpa' 'transformers eager'"
    " 'torchvision eager'",
    "whole_run_timm": "--config=quickstart --batch=2 --steps=8 '--variant=timm eager'",
}


def run_part(arguments: list[str], log_file: Path, environment: dict[str, str]) -> dict[str, Any]:
    """Runs Python with `arguments`. Returns its exit code, duration and last line of JSON."""
    start_time = time.monotonic()
    with (
        log_file.open("w") as log,
        subprocess.Popen(
            [sys.executable, *arguments],
            cwd=REPOSITORY_ROOT,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that killpg also kills its subprocesses
        ) as process,
    ):
        try:
            process.wait(PART_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            print(f"Timed out after {PART_TIMEOUT_SECONDS} s", file=log)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    lines = log_file.read_text(errors="replace").splitlines()
    records = [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")]
    return {
        "exit_code": process.returncode,
        "seconds": round(time.monotonic() - start_time),
        "metrics": records[-1] if records else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="default: all")
    parser.add_argument("--count", type=int, help="stop after this many parts")
    parser.add_argument("--smoke_test", action="store_true", help="run a tiny model on the CPU")
    args = parser.parse_args()

    args.output.mkdir(parents=True, exist_ok=True)
    results_file = args.output / ("smoke_test.json" if args.smoke_test else "results.json")
    results = json.loads(results_file.read_text()) if results_file.exists() else {}
    names = args.parts or list(SMOKE_TEST_ARGUMENTS if args.smoke_test else PARTS)
    if args.smoke_test and not set(names) <= SMOKE_TEST_ARGUMENTS.keys():
        parser.error(f"--smoke_test supports the parts {', '.join(SMOKE_TEST_ARGUMENTS)}")
    # A part that failed is retried last, so that it cannot block the others under --count.
    pending_names = [name for name in names if name not in results]
    pending_names += [name for name in names if results.get(name, {}).get("exit_code")]
    for name in pending_names[: args.count]:
        command = f"{PARTS[name]} {SMOKE_TEST_ARGUMENTS[name] if args.smoke_test else ''}"
        arguments = [word.format(data=args.data.absolute()) for word in shlex.split(command)]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        if name == "kernel_tests" and not args.smoke_test:
            environment |= {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        print(f"Running {name}", flush=True)
        results[name] = run_part(arguments, args.output / f"{name}.log", environment)
        partial_file = results_file.with_suffix(".partial")
        partial_file.write_text(json.dumps(results, indent=2))
        partial_file.replace(results_file)

    for name in names:
        result = results.get(name)
        status = result and f"exit code {result['exit_code']} after {result['seconds']} s"
        print(f"{name:28}{status or 'pending'}")
    print(json.dumps(results))
    sys.exit(any(results[name]["exit_code"] for name in names if name in results))


if __name__ == "__main__":
    main()
