"""UperNet on Swin-B for ADE20K, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.tasks.segmentation.config import get_upernet_config


def get_config() -> ConfigDict:
    return get_upernet_config("swin_b")
