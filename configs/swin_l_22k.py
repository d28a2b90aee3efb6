"""Swin-L on ImageNet-22k, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    return base.get_pretrain_22k_config("swin_l", drop_path=0.2)
