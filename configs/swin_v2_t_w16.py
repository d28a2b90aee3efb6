"""SwinV2-T with window 16 on ImageNet-1k, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    return base.get_train_1k_config("swin_v2_t", drop_path=0.2, image_size=256, window=16)
