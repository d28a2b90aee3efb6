"""Profiles a training or inference step on a device: each kernel's launch count and milliseconds.

python benchmarks/kernel_times.py --model=swin_b --mode=infer
"""

import argparse
import collections
import json
import re
import tempfile
from pathlib import Path

import jax
from benchmark_step import BenchmarkStep, StepRunner, create_benchmark_config
from step_speed import time_round

from swin_jax.training.mesh import create_mesh

PROFILED_CALL_COUNT = 4


def profile_kernel_launches(runner: StepRunner) -> list[tuple[str, float]]:
    """Returns the name and milliseconds of each kernel of a step on the first device, in order."""
    time_round(runner, runner.block_until_ready, call_count=1)  # warmup
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(PROFILED_CALL_COUNT):
                runner()
            runner.block_until_ready()
        profile_path = next(Path(directory).rglob("*.xplane.pb"))
        profile = jax.profiler.ProfileData.from_file(str(profile_path))
    if jax.default_backend() == "gpu":
        lines = profile.find_plane_with_name("/device:GPU:0").lines
        events = [event for line in lines if "Stream" in line.name for event in line.events]
    else:
        lines = profile.find_plane_with_name("/host:CPU").lines
        events = [event for line in lines for event in line.events if "hlo_op" in dict(event.stats)]
    events.sort(key=lambda event: event.start_ns)
    last_call_events = events[-len(events) // PROFILED_CALL_COUNT :]
    return [(event.name, event.duration_ns / 1e6) for event in last_call_events]


def print_totals(launches: list[tuple[str, float]]) -> None:
    """Groups `launches` by kernel name and prints the 20 groups with the most total time."""
    durations_by_kernel = collections.defaultdict(list)
    for name, milliseconds in launches:
        if re.match(r"nvjet|sm\d\d_xmma|void cutlass|cudnn", name):
            kernel_name = "cuBLAS or cuDNN"
        else:
            kernel_name = re.sub(r"[_.\d]+$", "", name)[:50]
        durations_by_kernel[kernel_name].append(milliseconds)
    print(f"{'':50}{'launches':>10}{'ms':>8}")
    for name, durations in sorted(durations_by_kernel.items(), key=lambda item: -sum(item[1]))[:20]:
        print(f"{name:50}{len(durations):10}{sum(durations):8.2f}")
    total_milliseconds = sum(map(sum, durations_by_kernel.values()))
    print(f"{'all':50}{len(launches):10}{total_milliseconds:8.2f}")
    totals = {name: round(sum(durations), 3) for name, durations in durations_by_kernel.items()}
    print(json.dumps({"launch_count": len(launches), "milliseconds": totals}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="swin_t", help="name of any config")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--mode", default="train", choices=("train", "infer"))
    parser.add_argument("--kernels", default="fused", choices=("fused", "cudnn", "plain"))
    args = parser.parse_args()
    config = create_benchmark_config(args.model, args.batch)
    benchmark_step = BenchmarkStep(config, args.mode, args.kernels, create_mesh())
    print_totals(profile_kernel_launches(StepRunner(benchmark_step)))


if __name__ == "__main__":
    main()
