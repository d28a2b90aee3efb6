"""A small Swin for 32-pixel images: five epochs, with flips as the only augmentation."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.image_size = 32
    config.model.update(width=48, depths=(2, 2, 2), heads=(3, 6, 12), window=4, patch=2)
    config.model.drop_path = 0.1
    config.data.update(source="cifar10", eval_crop=1.0)
    config.augment.update(min_crop_area=1.0, randaugment_ops=0, erase_probability=0.0)
    config.augment.update(mixup_alpha=0.0, cutmix_alpha=0.0)
    config.update(batch_size=64, epochs=5, learning_rate=1e-3, warmup_fraction=0.1, log_every=20)
    return config
