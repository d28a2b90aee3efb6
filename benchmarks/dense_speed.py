"""Times a segmenter against transformers' UperNet, or a detector against torchvision's Mask R-CNN.

    python benchmarks/dense_speed.py --model=upernet_swin_t
    python benchmarks/dense_speed.py --model=mask_rcnn_swin_t --image_size=400

Both implementations use random weights and images that are already on the device. The PyTorch
baselines run in eager mode. Their rounds alternate, and the ratio is the median over the rounds.
"""

import argparse
import json
import os
import statistics
from collections.abc import Callable
from typing import Any

import jax
import torch
import torchvision
import transformers
from baselines import DEVICE, HAS_GPU, synchronize_device
from benchmark_step import BenchmarkStep, StepRunner, create_benchmark_config
from step_speed import MODES, ROUND_COUNT, time_round

from swin_jax.pretrained.formats.torch_detector import Backbone
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.training.compilation import select_kernels
from swin_jax.training.mesh import create_mesh

SWIN_T_ARGS = {"embed_dim": 96, "depths": [2, 2, 6, 2], "num_heads": [3, 6, 12, 24]}
# A PyTorch model, and a function that returns its loss or its prediction.
Baseline = tuple[torch.nn.Module, Callable[[], Any]]


def create_upernet(images: torch.Tensor, batch: dict[str, torch.Tensor]) -> Baseline:
    """Returns transformers' UperNet on NCHW `images`. It computes a loss if `batch` has labels."""
    stage_names = [f"stage{stage}" for stage in range(1, 5)]
    backbone = transformers.SwinConfig(**SWIN_T_ARGS, drop_path_rate=0.3, out_features=stage_names)
    config = transformers.UperNetConfig(backbone_config=backbone, num_labels=150)
    model = transformers.UperNetForSemanticSegmentation(config).to(images.device)
    if "label" in batch:
        return model, lambda: model(images, labels=batch["label"].long() % 256).loss
    return model, lambda: model(images).logits


def create_mask_rcnn(images: torch.Tensor, batch: dict[str, torch.Tensor]) -> Baseline:
    """Returns torchvision's Mask R-CNN on NCHW `images`. It computes a loss if given boxes."""
    swin = Backbone(**SWIN_T_ARGS, patch_size=[4, 4], window_size=[7, 7])
    extra_blocks = torchvision.ops.feature_pyramid_network.LastLevelMaxPool()
    backbone = torch.nn.Sequential(
        swin, torchvision.ops.FeaturePyramidNetwork(swin.widths, 256, extra_blocks)
    )
    backbone.out_channels = 256
    height, width = images.shape[2:]
    # box_score_thresh=0 yields 100 detections, the count that swin_jax's static shapes compute.
    model = torchvision.models.detection.MaskRCNN(
        backbone, 81, height, width, rpn_post_nms_top_n_train=1000, box_score_thresh=0
    ).to(images.device)
    if "boxes" not in batch:
        # Disable mask pasting, which swin_jax does on the host, outside the timed step.
        model.transform.postprocess = lambda result, *sizes: result
        return model, lambda: model(list(images))
    targets = []
    for boxes, classes in zip(batch["boxes"], batch["classes"], strict=True):
        valid_mask = classes >= 0
        labels = classes[valid_mask].long() + 1
        masks = images.new_ones(int(valid_mask.sum()), height, width, dtype=torch.uint8)
        targets.append({"boxes": boxes[valid_mask], "labels": labels, "masks": masks})
    return model, lambda: sum(model(list(images), targets).values())


def create_torch_step(benchmark_step: BenchmarkStep) -> Callable[[], None]:
    """Returns the PyTorch equivalent of `benchmark_step`."""
    is_training = benchmark_step.mode == "train"
    config = benchmark_step.config
    torch.backends.cudnn.benchmark = True
    host_batch = benchmark_step.create_batch(config.batch_size)
    batch = {name: torch.from_numpy(array).to(DEVICE) for name, array in host_batch.items()}
    create_baseline = create_upernet if config.task == "segmentation" else create_mask_rcnn
    model, forward = create_baseline(batch["image"].permute(0, 3, 1, 2) / 255, batch)
    model.train(is_training).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7, fused=True)

    def run_step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16, HAS_GPU), torch.set_grad_enabled(is_training):
            output = forward()
        if is_training:
            output.backward()
            optimizer.step()
            optimizer.zero_grad()

    return run_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True, choices=("upernet_swin_t", "mask_rcnn_swin_t"))
    parser.add_argument(
        "--batch", type=int, default=2, help="training batch size; inference uses 1"
    )
    parser.add_argument("--image_size", type=int)
    parser.add_argument("--calls", type=int, default=1, help="calls per timed round")
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

    results = {"model": args.model, "device": jax.devices()[0].device_kind}
    overrides = {"image_size": args.image_size} if args.image_size else {}
    for mode in args.modes:
        batch_size = args.batch if mode == "train" else 1
        config = create_benchmark_config(args.model, batch_size, **overrides)
        architecture = ModelSpec.from_config(config).architecture
        kernels, _ = select_kernels(config, architecture, is_training=mode == "train")
        benchmark_step = BenchmarkStep(config, mode, kernels, create_mesh())
        runner = StepRunner(benchmark_step)
        steps = [
            (runner, runner.block_until_ready),
            (create_torch_step(benchmark_step), synchronize_device),
        ]
        rounds = [[time_round(*step, args.calls) for step in steps] for _ in range(ROUND_COUNT)]
        jax_seconds, torch_seconds = map(statistics.median, zip(*rounds, strict=True))
        print(f"{mode}: {jax_seconds:.4f} s in JAX, {torch_seconds:.4f} s in PyTorch", flush=True)
        ratios = [round(baseline_seconds / seconds, 2) for seconds, baseline_seconds in rounds]
        results[f"{mode}_ratio"] = statistics.median(ratios)
        results[f"{mode}_ratio_range"] = [min(ratios), max(ratios)]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
