"""Times timm's training from JPEG files to the optimizer step, as the baseline of end_to_end.py.

    python benchmarks/timm_run.py --data DIRECTORY --config=swin_b

It uses timm's loader with the config's augmentation, GPU prefetching and one worker per core.
"""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path

import baselines
import jax
import joblib
import torch
from benchmark_step import create_benchmark_config
from input_scale import find_jpegs, write_class_directories

from swin_jax.pretrained.model_spec import ModelSpec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--config", default="swin_b")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--variant", default="timm default sdpa", help="as in step_speed.py")
    args = parser.parse_args()

    jax.config.update("jax_platforms", "cpu")  # leaves the GPU's memory to PyTorch
    config = create_benchmark_config(args.config, args.batch)
    architecture = ModelSpec.from_config(config).architecture
    run_step = baselines.create_step(args.variant, architecture, is_training=True)

    import timm.data  # after `create_step`, which selects timm's attention

    augment = config.augment
    mix_options = {"label_smoothing": config.label_smoothing, "num_classes": baselines.CLASS_COUNT}
    is_mixing = bool(augment.mixup_alpha or augment.cutmix_alpha)
    collate = timm.data.FastCollateMixup(augment.mixup_alpha, augment.cutmix_alpha, **mix_options)
    policy = f"rand-m{augment.randaugment_magnitude:.0f}-n{augment.randaugment_ops}-mstd0.5-inc1"
    warmup_steps = args.steps // 4  # they compile, and consume the prefetched batches
    with tempfile.TemporaryDirectory() as directory:
        write_class_directories(Path(directory), find_jpegs(args.data), args.batch * args.steps)
        loader = timm.data.create_loader(
            timm.data.ImageDataset(directory),
            (3, config.image_size, config.image_size),
            args.batch,
            is_training=True,
            re_prob=augment.erase_probability,
            re_mode="pixel",
            scale=(augment.min_crop_area, 1.0),
            auto_augment=policy,
            interpolation="bicubic",
            num_workers=joblib.cpu_count(),
            collate_fn=collate if is_mixing else None,
            pin_memory=baselines.HAS_GPU,
            device=torch.device(baselines.DEVICE),
        )
        batches = iter(loader)
        for step_count in (warmup_steps, args.steps - warmup_steps):
            start_time = time.perf_counter()
            for images, targets in itertools.islice(batches, step_count):
                run_step(images.contiguous(memory_format=torch.channels_last), targets)
            baselines.synchronize_device()
            images_per_second = step_count * args.batch / (time.perf_counter() - start_time)
    print(f"{args.variant}, {args.config}: {images_per_second:.1f} images/s")
    print(json.dumps({"variant": args.variant, "images_per_second": round(images_per_second, 1)}))


if __name__ == "__main__":
    main()
