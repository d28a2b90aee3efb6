"""Compares the logits and top-1 accuracy of published weights in swin_jax and in timm.

Each library decodes and crops the image files independently.

python benchmarks/parity.py --data DIRECTORY    # DIRECTORY/val/WORDNET_ID/*.JPEG
"""

import argparse
import dataclasses
import itertools
import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import timm
import timm.data
import torch
from torchvision.datasets import ImageFolder

from swin_jax import configs, evaluation, pretrained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--weights", default="timm/swin_tiny_patch4_window7_224.ms_in1k")
    parser.add_argument("--config", default="swin_t")
    parser.add_argument("--crop", type=float, default=0.875)
    args = parser.parse_args()

    config = configs.load(args.config)
    config.update(init_from=args.weights, dtype="float32", batch_size=20 * jax.device_count())
    config.data.update(source=str(args.data), eval_crop=args.crop)
    with tempfile.TemporaryDirectory() as workdir:
        eval_metrics = evaluation.evaluate(config, workdir)

    jax_model = pretrained.load(args.weights, dtype="float32")
    forward = jax.jit(lambda model, images: model(images))
    timm_model = timm.create_model(f"hf-hub:{args.weights}", pretrained=True).eval()
    timm_transform = timm.data.create_transform(
        config.image_size, crop_pct=args.crop, interpolation="bicubic"
    )
    dataset = ImageFolder(args.data / "val", timm_transform)
    wordnet_ids = timm.data.ImageNetInfo().label_names()
    imagenet_indices = np.array([wordnet_ids.index(name) for name in dataset.classes])
    paths = iter(path for path, _ in dataset.samples)
    preprocess = dataclasses.replace(jax_model.preprocess, crop=args.crop)
    max_difference = 0.0
    timm_correct_count = 0
    agreement_count = 0
    with torch.no_grad():
        for images, labels in torch.utils.data.DataLoader(dataset, batch_size=20):
            expected_logits = timm_model(images).numpy()
            jax_images = preprocess(itertools.islice(paths, len(images)))
            logits = np.asarray(forward(jax_model, jax_images))
            max_difference = max(max_difference, float(np.abs(logits - expected_logits).max()))
            timm_predictions = expected_logits.argmax(axis=1)
            timm_correct_count += int((timm_predictions == imagenet_indices[labels.numpy()]).sum())
            agreement_count += int((timm_predictions == logits.argmax(axis=1)).sum())

    results = {
        "images": eval_metrics["eval/count"],
        "max_logit_difference": max_difference,
        "same_class": agreement_count / len(dataset),
        "top1": eval_metrics["eval/top1"],
        "timm_top1": timm_correct_count / len(dataset),
    }
    for name, value in results.items():
        print(f"{name:<22}{value:>12.6g}")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
