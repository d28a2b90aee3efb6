"""SwinMLP-T with 12 channels per head on ImageNet-1k, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    return base.get_train_1k_config("swin_mlp_t_c12", drop_path=0.2, image_size=256)
