"""Times a classifier's training and inference steps against PyTorch's, on the available device.

    python benchmarks/step_speed.py --model=swin_b --runs=3
    python benchmarks/step_speed.py --alone        # swin_jax only: no PyTorch; every TPU of a pod

Each variant runs in its own process. They compile concurrently, and are then timed in
round-robin order, so that drift affects all alike. A run's ratio is the median over its rounds of
swin_jax's throughput divided by that of the fastest baseline.
"""

import argparse
import contextlib
import itertools
import json
import os
import select
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

Record = dict[str, Any]
MODES = ("train", "infer")
BASELINES = [
    *(
        f"timm {compile_mode}{attention}"
        for compile_mode in ("max-autotune", "default", "eager")
        for attention in ("", " sdpa")
    ),
    *(
        f"{library} {compile_mode}"
        for library in ("transformers", "torchvision")
        for compile_mode in ("default", "eager")
    ),
]
ROUND_COUNT = 5


def time_round(
    run_step: Callable[[], Any], synchronize: Callable[[], Any], call_count: int
) -> float:
    """Returns the mean seconds of `call_count` calls of `run_step`, after one untimed call."""
    run_step()
    synchronize()
    start_time = time.perf_counter()
    for _ in range(call_count):
        run_step()
    synchronize()
    return (time.perf_counter() - start_time) / call_count


def iterate_jax_rounds(args: argparse.Namespace, mode: str, variant: str) -> Iterator[Any]:
    """Yields a record after compiling swin_jax's step, and then each round's images per second."""
    import jax
    from benchmark_step import BenchmarkStep, StepRunner, create_benchmark_config

    from swin_jax.models.numerics import resolve_compute_dtype
    from swin_jax.pretrained.model_spec import ModelSpec
    from swin_jax.training import compilation, peak_flops
    from swin_jax.training.mesh import create_mesh

    start_time = time.perf_counter()
    batch_size = args.batch * jax.device_count()
    config = create_benchmark_config(args.model, batch_size, kernels=variant.split()[1])
    mesh = create_mesh(batch_size)
    dtype = resolve_compute_dtype(config.dtype)
    architecture = ModelSpec.from_config(config).architecture
    kernels, _ = compilation.select_kernels(config, architecture, is_training=mode == "train")
    benchmark_step = BenchmarkStep(config, mode, kernels, mesh)
    runner = StepRunner(benchmark_step)
    memory = runner.compiled.memory_analysis()
    yield {
        "compile_seconds": time.perf_counter() - start_time,
        "kernels": kernels,
        "device": f"{mesh.size} x {jax.devices()[0].device_kind}, {dtype}, jax {jax.__version__}",
        "peak_gb": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e9,
        "image_flops": benchmark_step.task.count_forward_flops() * (3 if mode == "train" else 1),
        "peak_flops": peak_flops.get_peak_flops(dtype),
    }
    while True:
        seconds = time_round(runner, runner.block_until_ready, args.calls)
        if mode == "train" and (skipped_count := runner.result.totals["skipped"]):
            raise RuntimeError(f"{skipped_count} training steps were skipped for non-finite values")
        yield batch_size / seconds


def iterate_torch_rounds(args: argparse.Namespace, mode: str, variant: str) -> Iterator[Any]:
    """Yields a record after compiling a baseline's step, and then each round's images per second.

    It receives normalized, mixed images on the device, whereas swin_jax's step includes
    normalization and mixing.
    """
    os.environ["JAX_PLATFORMS"] = "cpu"
    import baselines
    import torch
    from benchmark_step import create_benchmark_config

    from swin_jax.pretrained.model_spec import ModelSpec

    config = create_benchmark_config(args.model, args.batch)
    is_training = mode == "train"
    step = baselines.create_step(variant, ModelSpec.from_config(config).architecture, is_training)
    shape = (args.batch, config.image_size, config.image_size, 3)
    images = torch.randn(shape, dtype=baselines.get_input_dtype(is_training)).permute(0, 3, 1, 2)
    targets = torch.rand(args.batch, baselines.CLASS_COUNT).softmax(dim=1)
    inputs = (images.to(baselines.DEVICE), targets.to(baselines.DEVICE))
    start_time = time.perf_counter()
    while True:
        try:
            step(*inputs)
            break
        except torch.OutOfMemoryError:  # another variant is running its first step
            time.sleep(1)
        finally:
            torch.cuda.empty_cache()
    library = sys.modules[variant.split()[0]]
    yield {
        "compile_seconds": time.perf_counter() - start_time,
        "device": f"torch {torch.__version__}, {library.__name__} {library.__version__}",
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9 if baselines.HAS_GPU else None,
    }
    while True:
        seconds = time_round(lambda: step(*inputs), baselines.synchronize_device, args.calls)
        torch.cuda.empty_cache()
        yield args.batch / seconds


def run_worker(args: argparse.Namespace) -> None:
    """Runs one variant in a subprocess, which waits for a line on stdin before each round."""
    result_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # redirects library output to stderr, so that the parent reads only results
    mode, variant = args.benchmark_name.split(" ", 1)
    iterate_rounds = iterate_jax_rounds if variant.startswith("swin_jax") else iterate_torch_rounds
    for result in iterate_rounds(args, mode, variant):
        print(json.dumps(result), file=result_stream, flush=True)
        if not sys.stdin.readline():
            return


def run_variants(names: list[str], deadline: float) -> dict[str, Record]:
    """Compiles the variants in concurrent subprocesses, then times them in alternating rounds.

    Args:
        names: Each is a mode followed by a variant, such as "train timm eager".
        deadline: The `time.time()` by which compilation must finish.

    Returns:
        The record of each variant that finished, with its "speeds" in images per second.
    """
    env = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TORCHINDUCTOR_COMPILE_THREADS": "4",
    }
    processes: dict[str, subprocess.Popen[str]] = {}
    records: dict[str, Record] = {}

    def kill_worker(name: str) -> None:
        process = processes.pop(name)
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def read_result(name: str, timeout: float | None = None) -> Any:
        stdout = processes[name].stdout
        if select.select([stdout], [], [], timeout)[0] and (line := stdout.readline()):
            return json.loads(line)
        kill_worker(name)
        return None

    try:
        for concurrent_names in itertools.batched(names, os.cpu_count()):  # noqa: B911 (Python 3.12)
            for name in concurrent_names:
                processes[name] = subprocess.Popen(
                    [sys.executable, *sys.argv, f"--variant={name}"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env=env,
                    start_new_session=True,  # so that killpg also kills its compiler subprocesses
                )
            for name in concurrent_names:
                if record := read_result(name, max(0, deadline - time.time())):
                    records[name] = record | {"speeds": []}
        for _ in range(ROUND_COUNT):
            for name in list(processes):
                with contextlib.suppress(BrokenPipeError):
                    print(file=processes[name].stdin, flush=True)
                records[name]["speeds"].append(read_result(name))
        return {name: records[name] for name in processes}
    finally:
        for name in list(processes):
            kill_worker(name)


def run_variants_in_process(args: argparse.Namespace, names: list[str]) -> dict[str, Record]:
    """Times one variant after another in this process, because only one process can use a TPU."""
    records = {}
    for name in names:
        rounds = iterate_jax_rounds(args, *name.split(" ", 1))
        records[name] = next(rounds) | {"speeds": list(itertools.islice(rounds, ROUND_COUNT))}
    return records


def report_run(records: dict[str, Record], jax_name: str) -> Record:
    """Prints one run of one mode as a table, and returns the metrics of `jax_name`."""
    print("\n" + "; ".join(dict.fromkeys(record["device"] for record in records.values())))
    print(f"{'':34}{'images/s':>10}{'range':>8}{'compile s':>11}{'peak GB':>9}{'of peak':>9}")
    throughputs = {name: statistics.median(record["speeds"]) for name, record in records.items()}
    jax_record = records.get(jax_name)
    for name, record in records.items():
        throughput = throughputs[name]
        relative_range = (max(record["speeds"]) - min(record["speeds"])) / throughput
        memory_text = f"{record['peak_gb']:.1f}" if record["peak_gb"] else "-"
        utilization_text = "-"
        if jax_record and jax_record["peak_flops"]:
            utilization = throughput * jax_record["image_flops"] / jax_record["peak_flops"]
            utilization_text = f"{utilization:.0%}"
        label = f"{name} ({record['kernels']})" if name.endswith("auto") else name
        print(
            f"{label:34}{throughput:10.1f}{relative_range:8.0%}"
            f"{record['compile_seconds']:11.0f}{memory_text:>9}{utilization_text:>9}",
            flush=True,
        )
    metrics: Record = {"images_per_second": {n: round(x, 2) for n, x in throughputs.items()}}
    baseline_names = [name for name in records if "swin_jax" not in name]
    if jax_record and baseline_names:
        baseline_name = max(baseline_names, key=throughputs.get)
        pairs = zip(jax_record["speeds"], records[baseline_name]["speeds"], strict=True)
        ratio = statistics.median(speed / baseline_speed for speed, baseline_speed in pairs)
        metrics |= {"baseline": baseline_name, "ratio": round(ratio, 2)}
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="swin_t", help="the name of a classifier's config")
    parser.add_argument("--batch", type=int, default=128, help="batch size per device")
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--calls", type=int, default=10, help="calls in each timed round")
    parser.add_argument("--runs", type=int, default=1, help="repetitions, each with new processes")
    parser.add_argument(
        "--kernels", nargs="+", default=["auto"], help="kernels to time; the ratios use the first"
    )
    parser.add_argument(
        "--baselines",
        "--timm",
        nargs="*",
        default=["timm"],
        help=f"substrings that select among {', '.join(BASELINES)}",
    )
    parser.add_argument("--alone", action="store_true", help="no baselines and no subprocesses")
    parser.add_argument("--seconds", type=float, default=36_000, help="compilation timeout")
    parser.add_argument("--variant", dest="benchmark_name", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.benchmark_name:
        run_worker(args)
        return

    variants = [f"swin_jax {kernels}" for kernels in args.kernels]
    if args.alone:
        from swin_jax.training import hosts

        hosts.join()
    else:
        variants += [name for name in BASELINES if any(part in name for part in args.baselines)]
    deadline = time.time() + args.seconds
    results: Record = {"model": args.model, "batch": args.batch, "unfinished": []}
    for mode in args.modes:
        names = [f"{mode} {variant}" for variant in variants]
        results[f"{mode}_runs"] = runs = []
        for _ in range(args.runs):
            records = (
                run_variants_in_process(args, names)
                if args.alone
                else run_variants(names, deadline)
            )
            results["unfinished"] += [name for name in names if name not in records]
            runs.append(report_run(records, names[0]))
        if ratios := [run["ratio"] for run in runs if "ratio" in run]:
            results[f"{mode}_ratio"] = statistics.median(ratios)
            results[f"{mode}_ratio_range"] = [min(ratios), max(ratios)]
    print(json.dumps(results))
    sys.exit(bool(results["unfinished"]))


if __name__ == "__main__":
    main()
