"""SwinV2-B on ImageNet-22k at 192 px, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    return base.get_pretrain_22k_config("swin_v2_b", drop_path=0.2)
