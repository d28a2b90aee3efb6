"""Fine-tunes pretrained weights on one image directory per class. See docs/finetuning.md."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.update(init_from="swin_t", image_size=None)  # the weights set the model and the size
    config.data.update(source=None, holdout=0.1)
    config.model.drop_path = 0.1
    config.augment.update(min_crop_area=0.7, randaugment_ops=0, erase_probability=0.0)
    config.augment.update(mixup_alpha=0.0, cutmix_alpha=0.0)
    config.update(batch_size=16, epochs=10, learning_rate=4e-4, warmup_fraction=0.1)
    config.update(layer_decay=0.9, head_rate_factor=10.0)
    config.update(log_every=10, keep_checkpoints=2, use_checkpoint="best")
    return config
