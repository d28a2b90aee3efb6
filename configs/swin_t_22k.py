"""Swin-T on ImageNet-22k, by the official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    return base.pretrain_22k("swin_t", drop_path=0.1)
