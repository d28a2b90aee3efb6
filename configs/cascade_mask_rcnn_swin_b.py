"""Cascade Mask R-CNN on Swin-B for COCO, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.tasks.detection.config import get_mask_rcnn_config


def get_config(schedule: str = "3x") -> ConfigDict:
    return get_mask_rcnn_config("swin_b", schedule, drop_path=0.3, cascade=True)
