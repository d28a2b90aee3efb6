"""Trains a detector on a custom dataset in COCO format. See docs/detection.md."""

from ml_collections import ConfigDict

from swin_jax.tasks.detection.config import get_mask_rcnn_config


def get_config() -> ConfigDict:
    config = get_mask_rcnn_config(None, "3x", drop_path=0.1)
    config.data.holdout = 0.1
    config.update(batch_size=4, steps=2000, warmup_steps=None, warmup_fraction=0.05)
    config.update(schedule="cosine", head_rate_factor=5.0, clip_norm=5.0)
    config.update(log_every=10, eval_every=200, checkpoint_every=200)
    config.update(keep_checkpoints=2, use_checkpoint="best")
    return config
