"""Swin-L on ImageNet-1k.

The authors only published Swin-L pretrained on ImageNet-22k. This config assumes that Swin-B's
1k recipe applies, including `model.drop_path`. No published accuracy validates it.
"""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    config = base.get_config()
    config.model.name = "swin_l"
    config.model.drop_path = 0.5
    return config
