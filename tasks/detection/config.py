"""The detection task's config section and official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base
from swin_jax.rules import FRACTION_BELOW_ONE, POSITIVE, require_range
from swin_jax.tasks.definition import Setting, TaskDefinition

_AP_NAMES = ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")

DETECTION = TaskDefinition(
    "swin_jax.tasks.detection.task:Detection",
    target_type="boxes",
    metrics={f"{output}_{name}": "max" for output in ("box", "mask") for name in _AP_NAMES},
    settings={
        "width": Setting(256, POSITIVE, fixed_by="weights"),
        "cascade": Setting(False, fixed_by="weights"),
        "masks": Setting(bool, fixed_by="weights"),
        "category_ids": Setting(tuple, is_resume_mutable=True, fixed_by="weights"),
        "skip_empty": Setting(False),
        "multi_scale": Setting(True),
        "proposals": Setting(1000, require_range(4, 4096)),
        "samples": Setting(512, require_range(4, 4096)),
        "max_detections": Setting(100, require_range(1, 4096), is_resume_mutable=True),
        "min_score": Setting(0.05, FRACTION_BELOW_ONE, is_resume_mutable=True),
    },
    optional_keys=("augment.flip",),
)


def get_mask_rcnn_config(
    name: str | None, schedule: str, drop_path: float, cascade: bool = False
) -> ConfigDict:
    """Returns the official COCO recipe. `schedule` is "3x" for 36 epochs, or "1x" for 12."""
    if schedule not in ("1x", "3x"):
        raise ValueError(f"the schedule must be 1x or 3x, not {schedule!r}")
    config = base.get_dense_config("detection", name, drop_path)
    DETECTION.add_section(config, "detection")
    config.update(image_size=800, epochs=36, learning_rate=1e-4, schedule="steps", warmup_steps=500)
    if schedule == "1x":
        config.update(epochs=12, rate_drops=(8 / 12, 11 / 12))
    if name:
        config.detection.update(cascade=cascade, skip_empty=True)
    return config
