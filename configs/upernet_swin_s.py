"""UperNet on Swin-S for ADE20K, by the official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    return base.get_upernet_config("swin_s")
