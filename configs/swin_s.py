"""Swin-S on ImageNet-1k, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.name = "swin_s"
    config.model.drop_path = 0.3
    return config
