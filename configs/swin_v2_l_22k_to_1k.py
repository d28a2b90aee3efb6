"""SwinV2-L fine-tuned from ImageNet-22k on ImageNet-1k at 256 px, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base


def get_config() -> ConfigDict:
    return base.get_finetune_1k_config(
        "swin_v2_l", drop_path=0.2, init_from="swin_v2_l_22k", image_size=256
    )
