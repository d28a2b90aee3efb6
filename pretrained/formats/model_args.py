"""A model's constructor arguments and config.json, as named by timm and the official code."""

from typing import Any

from swin_jax.inputs import imagenet
from swin_jax.models.variants import VARIANTS, Architecture
from swin_jax.pretrained.files import SIZE_NAMES
from swin_jax.pretrained.weights import Weights

# The official code's name for each pair of mixer and post_norm that it has.
_FAMILIES = {("attention", False): "swin", ("cosine", True): "swinv2", ("mlp", False): "swin_mlp"}


def get_family(architecture: Architecture) -> str:
    """Returns "swin", "swinv2", "swin_mlp", or "" for a model that the official code lacks."""
    return _FAMILIES.get((architecture.mixer, architecture.post_norm), "")


def find_size_letter(architecture: Architecture) -> str | None:
    """Returns "t", "s", "b" or "l" if the model has that published size."""
    fields = ("width", "depths", "heads", "patch", "mlp_ratio")
    for letter in SIZE_NAMES:
        variant = VARIANTS[f"swin_{letter}"]
        if all(getattr(variant, field) == getattr(architecture, field) for field in fields):
            return letter
    return None


def get_model_args(architecture: Architecture) -> dict[str, Any]:
    arguments = {
        "img_size": architecture.image_size,
        "patch_size": architecture.patch,
        "embed_dim": architecture.width,
        "depths": list(architecture.depths),
        "num_heads": list(architecture.heads),
        "window_size": architecture.stage_window(0),
        "mlp_ratio": architecture.mlp_ratio,
    }
    if architecture.mixer == "cosine":
        windows = list(architecture.pretrained_windows) or [0] * len(architecture.depths)
        arguments["pretrained_window_sizes"] = windows
    if architecture.position in ("absolute", "both"):
        arguments["ape"] = True
    return arguments


def create_timm_config(weights: Weights) -> dict[str, Any]:
    """Returns timm's config.json. Libraries that have no config file of their own use it too."""
    preprocessing = weights.preprocessing
    input_fields = {
        "input_size": [3, preprocessing.size, preprocessing.size],
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }
    config = {
        "model_args": get_model_args(weights.architecture),
        "pretrained_cfg": input_fields,
        "label_names": weights.class_names,
    }
    if weights.get_spec().head.dense:
        return config
    family = get_family(weights.architecture)
    size_name = SIZE_NAMES[find_size_letter(weights.architecture) or "t"]
    v2_geometry = "window12_192" if size_name == "large" else "window8_256"
    geometry = v2_geometry if family == "swinv2" else "patch4_window7_224"
    class_count = len(weights.class_names)
    return config | {
        "architecture": f"{family}_{size_name}_{geometry}",  # model_args take precedence
        "num_classes": class_count,
        "pretrained_cfg": {
            **input_fields,
            "num_classes": class_count,
            "fixed_input_size": True,
            "interpolation": preprocessing.interpolation,
            "crop_pct": preprocessing.crop,
            "crop_mode": "squash" if preprocessing.squash else "center",
            "first_conv": "patch_embed.proj",
            "classifier": "head.fc",
        },
        "label_descriptions": {
            name: imagenet.get_display_name(name) for name in weights.class_names
        },
    }
