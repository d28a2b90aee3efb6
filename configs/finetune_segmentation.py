"""Trains a segmentation model on custom images and masks. See docs/segmentation.md."""

from ml_collections import ConfigDict

from swin_jax.tasks.segmentation.config import get_upernet_config


def get_config() -> ConfigDict:
    config = get_upernet_config(None)
    config.model.drop_path = 0.1
    config.data.holdout = 0.1
    config.update(batch_size=4, steps=2000, learning_rate=1e-4, warmup_fraction=0.05)
    config.update(head_rate_factor=10.0, clip_norm=5.0)
    config.update(log_every=10, eval_every=200, checkpoint_every=200)
    config.update(keep_checkpoints=2, use_checkpoint="best")
    return config
