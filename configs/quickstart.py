"""Trains a small Swin on scikit-learn's digits dataset. It needs no accelerator or download."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.image_size = 16
    config.model.update(width=64, depths=(2, 2), heads=(2, 4), window=2, drop_path=0.1)
    config.data.update(source="digits", eval_crop=1.0)
    # Flips, RandAugment's inversion and random erasing do not preserve a digit's label.
    config.augment.update(min_crop_area=0.75, flip=False, randaugment_ops=0, erase_probability=0.0)
    config.augment.update(mixup_alpha=0.0, cutmix_alpha=0.0)
    config.update(batch_size=64, epochs=50, learning_rate=1e-3, warmup_fraction=0.1)
    config.update(log_every=20, eval_every=220, checkpoint_every=220)
    return config
