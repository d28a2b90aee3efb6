"""Times the input pipeline against timm's transform and DataLoader, from file to batch.

python benchmarks/input_speed.py --data DIRECTORY    # any directory with JPEGs below it

Each measurement runs in a new process that is pinned to the case's cores, after a warmup.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from input_scale import create_train_loader
from PIL import Image

ENTRY_COUNT = 20_000  # symlinks per dataset, enough that no measurement reaches the end of an epoch


class BenchmarkCase(NamedTuple):
    image_set: str  # "original", "large" or "small"
    is_training: bool
    core_count: int
    batch_size: int = 128
    has_photo_cache: bool = True


CASES = {
    "train_1_core": BenchmarkCase("original", True, 1),
    "train_2_cores": BenchmarkCase("original", True, 2),
    "eval_1_core": BenchmarkCase("original", False, 1),
    "eval_2_cores": BenchmarkCase("original", False, 2),
    "train_12_megapixels": BenchmarkCase("large", True, 1, batch_size=8),
    "train_12_mp_uncached": BenchmarkCase("large", True, 1, 8, has_photo_cache=False),
    "eval_12_megapixels": BenchmarkCase("large", False, 1, batch_size=8),
    "train_32_px": BenchmarkCase("small", True, 1),
    "eval_32_px": BenchmarkCase("small", False, 1),
}


def measure_jax_throughput(directory: Path, case: BenchmarkCase, seconds: float) -> float:
    """Returns the images per second of swin_jax's input pipeline on `directory`."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # keeps the batches in host memory, like timm's
    os.environ["SWIN_JAX_DATA_CACHE"] = str(directory.with_name("cache"))
    if not case.has_photo_cache:
        os.environ["SWIN_JAX_DATA_CACHE"] += "-disabled"
        os.environ["SWIN_JAX_DATA_CACHE_GB"] = "0"
    from swin_jax import configs, input_pipeline
    from swin_jax.inputs import host
    from swin_jax.training.mesh import create_mesh

    config = configs.load("swin_t")
    mesh = create_mesh()
    config.batch_size = case.batch_size
    config.data.source = str(directory)
    loader = create_train_loader(config)
    dataset = loader.dataset
    preprocessing = loader.transform.preprocessing

    def load_eval_example(index: int) -> dict[str, Any]:
        image, label = dataset.read(index)
        return {"image": preprocessing.resize_image(image), "label": np.int32(label)}

    host.configure_malloc()  # as in training
    if case.is_training:
        batches = input_pipeline.create_train_iterator(loader, mesh, range(10**6), case.core_count)
    else:
        padding = {key: np.zeros_like(value) for key, value in load_eval_example(0).items()}
        batches = input_pipeline.create_eval_iterator(
            load_eval_example, padding, dataset.size, mesh, case.batch_size
        )
    with batches:
        batch_sizes = (len(batch["image"].block_until_ready()) for batch in batches)
        return measure_throughput(batch_sizes, case.core_count, seconds)


def measure_timm_throughput(
    directory: Path, case: BenchmarkCase, seconds: float, worker_count: int, use_uint8: bool
) -> float:
    """Returns the images per second of timm's transform and a DataLoader on `directory`.

    With `use_uint8`, timm leaves normalization and random erasing to the device, as swin_jax does.
    """
    import timm.data
    import torch

    torch.set_num_threads(1)
    transform = timm.data.create_transform(  # the arguments of the official data loader
        224,
        is_training=case.is_training,
        color_jitter=0.4,
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
        interpolation="bicubic",
        use_prefetcher=use_uint8,
    )
    loader = torch.utils.data.DataLoader(
        timm.data.ImageDataset(str(directory), transform=transform),
        case.batch_size,
        shuffle=case.is_training,
        num_workers=worker_count,
        collate_fn=timm.data.loader.fast_collate if use_uint8 else None,
        multiprocessing_context="fork" if worker_count else None,
    )
    return measure_throughput((len(images) for images, _ in loader), case.core_count, seconds)


def measure_throughput(batch_sizes: Iterator[int], worker_count: int, seconds: float) -> float:
    """Consumes `batch_sizes` for `seconds` after a warmup, and returns the images per second.

    Reads `worker_count` batches at a time, because the workers finish their batches together.
    """

    def measure_interval(min_seconds: float) -> float:
        start_time = time.perf_counter()
        image_count = 0
        while (elapsed_seconds := time.perf_counter() - start_time) < min_seconds:
            new_image_count = sum(itertools.islice(batch_sizes, worker_count))
            if not new_image_count:
                break
            image_count += new_image_count
        return image_count / elapsed_seconds

    next(batch_sizes)
    measure_interval(seconds / 4)  # drains the batches that were prefetched during startup
    return measure_interval(seconds)


def measure_device_throughput(batch_size: int = 128) -> tuple[str, float]:
    """Returns the device kind and the images per second of normalization, erasing and mixing.

    swin_jax runs these on the device, as part of the training step.
    """
    import jax

    from swin_jax import configs
    from swin_jax.inputs.preprocessing import Preprocessing
    from swin_jax.inputs.transforms import on_device

    config = configs.load("swin_t")
    config.data.source = "synthetic"
    config.batch_size = batch_size
    host_batch = create_train_loader(config)((0, range(batch_size)))
    del host_batch["error_message"]  # strings, which stay on the host
    batch = jax.device_put(host_batch)
    keys = jax.random.split(jax.random.key(0), batch_size)
    augment_batch = jax.jit(
        lambda batch, keys: on_device.augment_batch(batch, Preprocessing(), 1000, keys)
    )
    batch_sizes = (
        len(jax.block_until_ready(augment_batch(batch, keys))[0]) for _ in itertools.count()
    )
    return jax.devices()[0].device_kind, measure_throughput(batch_sizes, worker_count=1, seconds=3)


def run_on_cores(core_count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, computed in a new process pinned to `core_count` cores."""
    original_affinity = os.sched_getaffinity(0)
    # The new process and its children inherit this affinity.
    os.sched_setaffinity(0, sorted(original_affinity)[:core_count])
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        os.sched_setaffinity(0, original_affinity)


def create_linked_dataset(image_set: str, files: list[Path], root: Path) -> Path:
    """Returns `root / image_set`, a dataset of `ENTRY_COUNT` symlinks that is created if missing.

    The "large" and "small" images are resized copies of `files`, with noise added so that their
    file sizes are typical of photos.
    """
    directory = root / image_set
    if directory.exists():
        return directory
    if image_set != "original":
        rng = np.random.default_rng(0)
        size, image_count = {"large": ((4032, 3024), 8), "small": ((32, 32), 100)}[image_set]
        original_files = files[:image_count]
        files = []
        for index, original_file in enumerate(original_files):
            pixels = np.asarray(Image.open(original_file).convert("RGB").resize(size))
            noisy_pixels = pixels + rng.integers(-8, 9, (*pixels.shape[:2], 1), np.int16)
            files.append(root / f"{image_set}{index}.jpg")
            Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8)).save(files[-1], quality=90)
    for index, file in zip(range(ENTRY_COUNT), itertools.cycle(files)):
        class_directory = directory / str(index * 10 // ENTRY_COUNT)
        class_directory.mkdir(parents=True, exist_ok=True)
        (class_directory / f"{index:05}.jpg").symlink_to(file.absolute())
    return directory


def measure_case(
    directory: Path, case: BenchmarkCase, seconds: float, round_count: int
) -> dict[str, float]:
    """Returns each pipeline's median images per second over `round_count` interleaved rounds.

    On one core, "timm" is the faster of `num_workers=0` and `num_workers=1`.
    """
    worker_counts = (0, 1) if case.core_count == 1 else (case.core_count,)
    # A variant is a measurement function followed by its extra arguments.
    variants_by_pipeline = {
        "swin_jax": [(measure_jax_throughput,)],
        "timm": [(measure_timm_throughput, count, False) for count in worker_counts],
        "timm_uint8": [(measure_timm_throughput, worker_counts[0], True)],
    }
    throughputs: dict[Any, list[float]] = {
        variant: [] for variants in variants_by_pipeline.values() for variant in variants
    }
    for _, variant in itertools.product(range(round_count), throughputs):
        function, *options = variant
        throughput = run_on_cores(case.core_count, function, directory, case, seconds, *options)
        throughputs[variant].append(throughput)
    return {
        pipeline: max(statistics.median(throughputs[variant]) for variant in variants)
        for pipeline, variants in variants_by_pipeline.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=8, help="duration of each measurement")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    jpegs = (path for path in args.data.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".jpeg"))
    files = sorted(itertools.islice(jpegs, ENTRY_COUNT))
    if not files:
        parser.error(f"--data={args.data} contains no JPEG files")

    results: dict[str, Any] = {}
    print(f"{'images/s':<22}{'swin_jax':>8}{'timm':>8}{'ratio':>7}{'timm, uint8':>13}{'ratio':>7}")
    with tempfile.TemporaryDirectory() as root:
        for name in args.cases:
            case = CASES[name]
            directory = create_linked_dataset(case.image_set, files, Path(root))
            throughputs = measure_case(directory, case, args.seconds, args.rounds)
            jax_throughput, timm_throughput, uint8_throughput = throughputs.values()
            ratio = jax_throughput / timm_throughput
            results[name] = throughputs | {"ratio": ratio}
            print(
                f"{name:<22}{jax_throughput:8.1f}{timm_throughput:8.1f}{ratio:7.2f}"
                f"{uint8_throughput:13.1f}{jax_throughput / uint8_throughput:7.2f}",
                flush=True,
            )
    device_kind, device_throughput = measure_device_throughput()
    results["device_images_per_second"] = device_throughput
    print(f"Normalization, erasing and mixing on {device_kind}: {device_throughput:.0f} images/s")
    for mode in ("train", "eval"):  # report the lower of the one-core and two-core ratios
        case_names = (f"{mode}_1_core", f"{mode}_2_cores")
        if ratios := [results[name]["ratio"] for name in case_names if name in results]:
            results[f"{mode}_ratio"] = min(ratios)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
