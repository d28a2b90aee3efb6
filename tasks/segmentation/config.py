"""The segmentation task's config section and official recipe."""

from ml_collections import ConfigDict

from swin_jax.configs import base
from swin_jax.rules import (
    MAX_IMAGE_SIZE,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    require_numbers,
    require_range,
)
from swin_jax.tasks.definition import Setting, TaskDefinition

_SCALES = require_numbers(0.1, 4)
_SCALE_RANGE = Rule(
    f"two increasing {_SCALES.description}",
    lambda pair: len(pair) == 2 and _SCALES.is_valid(pair) and pair[0] <= pair[1],
)

SEGMENTATION = TaskDefinition(
    "swin_jax.tasks.segmentation.task:Segmentation",
    target_type="mask",
    metrics={"miou": "max", "pixel_accuracy": "max"},
    settings={
        "width": Setting(512, POSITIVE, fixed_by="weights"),
        "auxiliary_width": Setting(256, NON_NEGATIVE, fixed_by="weights"),
        "classes": Setting(int, require_range(2, 4096), fixed_by="weights"),
        "void_label": Setting(255, fixed_by="run"),
        "zero_is_void": Setting(False, fixed_by="run"),
        "short_side": Setting(int, require_range(1, MAX_IMAGE_SIZE)),
        "scale_range": Setting((0.5, 2.0), _SCALE_RANGE),
        "jitter": Setting(True),
        "scales": Setting((1.0,), _SCALES, is_resume_mutable=True),
        "flip": Setting(False, is_resume_mutable=True),
        "slide": Setting(False, is_resume_mutable=True),
    },
    optional_keys=("label_smoothing", "augment.flip"),
)


def get_upernet_config(name: str | None) -> ConfigDict:
    """Returns the official ADE20K recipe. If `name` is None, the weights select the model."""
    config = base.get_dense_config("segmentation", name, drop_path=0.3)
    SEGMENTATION.add_section(config, "segmentation")
    config.update(image_size=512, steps=160_000, eval_every=16_000, checkpoint_every=16_000)
    config.update(learning_rate=6e-5, weight_decay=0.01, schedule="linear", end_rate_ratio=0.0)
    config.update(warmup_fraction=1500 / 160_000, start_rate_ratio=1e-6, label_smoothing=0.0)
    if name:
        config.segmentation.update(classes=150, zero_is_void=True)
    return config
