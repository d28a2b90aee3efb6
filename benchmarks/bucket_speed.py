"""Compares the training input pipeline on 1,024 shards in a bucket stub and on a local disk.

python benchmarks/bucket_speed.py --data DIRECTORY    # any directory with JPEGs below it

The stub adds 30 ms of latency to each request. Each measurement starts a new process and times its
second epoch, because the first opens every shard; only "cold" times the first. The measurements of
the local disk and of the warm cache alternate.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from input_scale import SHARD_COUNT, create_train_loader, find_jpegs, write_tfds

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from fake_gcs import FakeGcs

BATCH_SIZE = 128
LATENCY_SECONDS = 0.03
BUCKET_SOURCE = "gs://bucket/data"


def read_two_epochs(source: str, worker_count: int) -> None:
    """Prints each epoch's images per second and maximum TCP connection count per worker."""
    from swin_jax import configs, input_pipeline
    from swin_jax.training.mesh import create_mesh

    config = configs.load("swin_b")
    config.batch_size = BATCH_SIZE
    config.data.source = source
    loader = create_train_loader(config)
    dataset = loader.dataset
    steps_per_epoch = dataset.size // BATCH_SIZE
    steps = range(3 * steps_per_epoch)  # keeps prefetching active until the second epoch ends
    with input_pipeline.create_train_iterator(
        loader, create_mesh(), steps, worker_count
    ) as batches:
        for _ in range(2):
            start_time = time.perf_counter()
            for _ in range(steps_per_epoch):
                next(batches)
            throughput = dataset.size / (time.perf_counter() - start_time)
            workers = psutil.Process().children()
            connection_count = max(len(worker.net_connections("tcp")) for worker in workers)
            metrics = {"images_per_second": throughput, "connections": connection_count}
            print(json.dumps(metrics), flush=True)


def measure_epochs(
    bucket: FakeGcs, source: str, args: argparse.Namespace, **extra_env: str
) -> list[dict[str, float]]:
    """Reads `source` in a subprocess and returns two epochs' metrics and `bucket` request rates."""
    program = f"import bucket_speed; bucket_speed.read_two_epochs({source!r}, {args.workers})"
    epochs = []
    bucket.request_count = 0
    with subprocess.Popen(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent,
        env=os.environ | extra_env,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        for line in process.stdout:
            if line.startswith("{"):
                request_rate = 100 * bucket.request_count / args.images
                epochs.append(json.loads(line) | {"requests_per_100_images": request_rate})
                bucket.request_count = 0
    if process.returncode:
        sys.exit(f"the subprocess reading {source} exited with code {process.returncode}")
    return epochs


def measure_format(file_format: str, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Returns the metrics of the "disk", "warm", "cold" and "uncached" cases of `file_format`."""
    with tempfile.TemporaryDirectory() as directory, FakeGcs() as bucket:
        os.environ.update(bucket.get_client_environment(), XDG_CACHE_HOME=f"{directory}/cache")
        write_tfds(Path(directory), find_jpegs(args.data), args.images, file_format)
        local_source = Path(directory, "many", "1.0.0")
        bucket.upload_directory(local_source, "data")
        bucket.latency_seconds = LATENCY_SECONDS

        cold_metrics, _ = measure_epochs(bucket, BUCKET_SOURCE, args)
        epochs_by_case: dict[str, list[dict[str, float]]] = {"disk": [], "warm": []}
        for _ in range(args.rounds):
            epochs_by_case["disk"].append(measure_epochs(bucket, str(local_source), args)[1])
            epochs_by_case["warm"].append(measure_epochs(bucket, BUCKET_SOURCE, args)[1])
        no_cache_env = {"SWIN_JAX_DATA_CACHE": f"{directory}/empty", "SWIN_JAX_DATA_CACHE_GB": "0"}
        _, uncached_metrics = measure_epochs(bucket, BUCKET_SOURCE, args, **no_cache_env)
        bucket.shutdown()
    medians = {
        name: {key: statistics.median(epoch[key] for epoch in epochs) for key in epochs[0]}
        for name, epochs in epochs_by_case.items()
    }
    return medians | {"cold": cold_metrics, "uncached": uncached_metrics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument(
        "--images", type=int, default=8 * SHARD_COUNT, help=f"a multiple of {SHARD_COUNT}"
    )
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    results = {}
    print(f"{'':24}{'images/s':>10}{'of disk':>9}{'requests per 100':>18}{'connections':>13}")
    for file_format in ("array_record", "tfrecord"):
        cases = measure_format(file_format, args)
        results[file_format] = cases
        for name, case in cases.items():
            case["ratio"] = case["images_per_second"] / cases["disk"]["images_per_second"]
            print(
                f"{file_format:14}{name:10}{case['images_per_second']:10.0f}{case['ratio']:9.0%}"
                f"{case['requests_per_100_images']:18.2f}{case['connections']:13.0f}",
                flush=True,
            )
    print(json.dumps(results))


if __name__ == "__main__":
    main()
