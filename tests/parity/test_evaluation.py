"""Command-line evaluation of the published Swin-T, compared with timm."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import ImageNetInfo, create_transform

from helpers import (
    TIMM_SWIN_T,
    generate_photos,
    read_metric,
    run_main,
)
from swin_jax.inputs import imagenet

WORDNET_IDS = ImageNetInfo().label_names()


def test_imagenet_class_order_matches_timm():
    assert list(imagenet.load_synsets_1k()) == WORDNET_IDS
    lemmas = ImageNetInfo().label_descriptions()
    assert [imagenet.get_display_name(name).split(" (")[0] for name in WORDNET_IDS] == lemmas


def test_eval_on_wordnet_directories_matches_timm_metrics(tmp_path):
    """Labels each image with timm's rank 1, 3 or 10 prediction, so that no accuracy is 0 or 1."""
    model = timm.create_model(f"hf-hub:{TIMM_SWIN_T}", pretrained=True).eval()
    transform = create_transform(**timm.data.resolve_model_data_config(model))
    losses = []
    for index, photo in enumerate(generate_photos(9, size_range=(200, 400))):
        path = tmp_path / f"{index}.JPEG"
        photo.save(path)
        with torch.no_grad():
            log_probabilities = model(transform(Image.open(path))[None])[0].log_softmax(0)
        label = log_probabilities.argsort(descending=True)[(0, 2, 9)[index % 3]]
        losses.append(-log_probabilities[label].item())
        class_directory = tmp_path / "data" / "val" / WORDNET_IDS[label]
        class_directory.mkdir(parents=True, exist_ok=True)
        path.rename(class_directory / path.name)
    output = run_main(
        "--mode=eval",
        "--config=configs/swin_t.py",
        f"--workdir={tmp_path}",
        "--config.batch_size=4",
        f"--config.init_from={TIMM_SWIN_T}",
        f"--config.data.source={tmp_path / 'data'}",
    )
    assert f"Weights: {TIMM_SWIN_T}" in output
    metrics = [
        read_metric(tmp_path, f"eval/{name}")[0][1] for name in ("top1", "top5", "loss", "count")
    ]
    assert metrics == pytest.approx([1 / 3, 2 / 3, np.mean(losses), 9], abs=1e-4)
