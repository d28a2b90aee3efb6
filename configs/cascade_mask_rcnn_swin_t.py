"""Cascade Mask R-CNN on Swin-T for COCO, with the official recipe."""

from ml_collections import ConfigDict

from swin_jax.tasks.detection.config import get_mask_rcnn_config


def get_config(schedule: str = "3x") -> ConfigDict:
    drop_path = 0.0 if schedule == "1x" else 0.2
    return get_mask_rcnn_config("swin_t", schedule, drop_path, cascade=True)
