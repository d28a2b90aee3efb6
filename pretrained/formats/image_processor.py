"""Converts between `Preprocessing` and transformers' preprocessor_config.json."""

from typing import Any

from PIL import Image

from swin_jax.inputs.preprocessing import KeepRatioResize, Preprocessing, compute_crop_fraction
from swin_jax.inputs.transforms import resizing
from swin_jax.pretrained.metadata import parse_square_size

_KNOWN_PROCESSORS = ("ViT", "DeiT", "Bit", "CLIP", "ConvNext")


def parse_image_processor(config: dict[str, Any]) -> tuple[Preprocessing, str]:
    """Returns the preprocessing, and a warning if it is not exactly the processor's."""
    name = config.get("image_processor_type") or config.get("feature_extractor_type", "ViT")
    resize = config.get("size", 224)
    if isinstance(resize, dict):
        squash = "shortest_edge" not in resize
    else:
        squash = name.startswith(("ViT", "DeiT"))
    resize_size, warning = parse_square_size(resize)
    size = resize_size
    if name.startswith("ConvNext"):
        squash = size >= 384
        resize_size = size if squash else int(size / (config.get("crop_pct") or 0.875))
    elif config.get("do_center_crop"):
        size, warning = parse_square_size(config["crop_size"])
    elif not squash:
        warning = "its image processor does not crop, and swin-jax crops the centre"
    if not name.startswith(_KNOWN_PROCESSORS):
        warning = f"swin-jax does not know its image processor, {name}"

    statistics = [config.get(key, 0.5) for key in ("image_mean", "image_std")]
    if not config.get("do_normalize", True):
        statistics = [0.0, 1.0]
    # `Preprocessing` has them on a scale of 0 to 1, whatever the processor rescales to.
    rescale_factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    max_value = 255 * rescale_factor
    mean, std = (
        tuple(value / max_value for value in (values if isinstance(values, list) else [values] * 3))
        for values in statistics
    )
    interpolation = Image.Resampling(config.get("resample", 2)).name.lower()
    crop = compute_crop_fraction(size, resize_size)
    return Preprocessing(size, crop, squash, interpolation, mean, std), warning


def create_image_processor(preprocessing: Preprocessing) -> dict[str, Any]:
    statistics = {"image_mean": preprocessing.mean, "image_std": preprocessing.std}
    if isinstance(preprocessing, KeepRatioResize):
        size = {"height": preprocessing.short_side, "width": preprocessing.short_side}
        return {"image_processor_type": "SegformerImageProcessor", "size": size, **statistics}
    size_keys = ("height", "width") if preprocessing.squash else ("shortest_edge",)
    return {
        "image_processor_type": "BitImageProcessor",  # Swin's usual one, ViT's, only squashes
        "do_convert_rgb": True,
        "size": dict.fromkeys(size_keys, preprocessing.resize_size),
        "resample": int(resizing.get_pillow_filter(preprocessing.interpolation)),
        "do_center_crop": True,
        "crop_size": {"height": preprocessing.size, "width": preprocessing.size},
        **statistics,
    }
