"""Parts of the programs that load an export. Each defines `model`, `preprocess` and `labels`."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from swin_jax.inputs.preprocessing import KeepRatioResize, Preprocessing

CLASSIFIER_USAGE = "`model(preprocess(image))` scores a Pillow image. `labels[i]` names class `i`."


def format_call(function: str, arguments: Mapping[str, Any]) -> str:
    return f"{function}({', '.join(f'{key}={value}' for key, value in arguments.items())})"


def generate_program(
    imports: Sequence[str], directory: str, preprocessing: Preprocessing, body: Sequence[str]
) -> str:
    """Returns a program whose `body` may use `directory`, and `to_rgb` for a Pillow image."""
    conversion = f"{preprocessing.alpha!r}, {preprocessing.value_range}"
    lines = [
        "import runpy",
        *imports,
        "",
        f"directory = {directory!r}",
        'load_upright_rgb = runpy.run_path(f"{directory}/conversion.py")["load_upright_rgb"]',
        f"to_rgb = lambda image: load_upright_rgb(image, {conversion})",
        *body,
    ]
    return "\n".join(lines) + "\n"


def generate_resize_transforms(preprocessing: Preprocessing) -> list[str]:
    """Returns torchvision's transforms for the evaluation crop, with that module named T."""
    side = preprocessing.resize_size
    size = (side, side) if preprocessing.squash else side
    return [
        f"T.Resize({size}, T.InterpolationMode.{preprocessing.interpolation.upper()})",
        f"T.CenterCrop({preprocessing.size})",
    ]


def generate_classifier_program(
    model_import: str, constructor: str, directory: str, preprocessing: Preprocessing
) -> str:
    """For a library that has neither a loader nor a transform of its own."""
    imports = [
        "import json",
        model_import,
        "from safetensors.torch import load_file",
        "from torchvision import transforms as T",
    ]
    body = [
        f"model = {constructor}.eval()",
        'model.load_state_dict(load_file(f"{directory}/model.safetensors"))',
        "transform = T.Compose([",
        *(f"    {transform}," for transform in generate_resize_transforms(preprocessing)),
        "    T.ToTensor(),",
        f"    T.Normalize({preprocessing.mean}, {preprocessing.std}),",
        "])",
        *APPLY_TRANSFORM_LINES,
    ]
    return generate_program(imports, directory, preprocessing, body)


APPLY_TRANSFORM_LINES = (
    "preprocess = lambda image: transform(to_rgb(image))[None]",
    'labels = list(json.load(open(f"{directory}/config.json"))["label_descriptions"].values())',
)


def generate_dense_program(
    imports: Sequence[str], directory: str, preprocessing: Preprocessing, body: Sequence[str]
) -> str:
    """Adds a `preprocess` that keeps the aspect ratio."""
    assert isinstance(preprocessing, KeepRatioResize)
    short_side, long_side = preprocessing.short_side, preprocessing.long_side
    preprocess = f"""
        def preprocess(image):
            image = to_rgb(image)
            scale = min({short_side} / min(image.size), {long_side} / max(image.size))
            size = [int(side * scale + 0.5) for side in image.size]
            pixels = F.to_tensor(image.resize(size, 2))  # bilinear
            return F.normalize(pixels, {preprocessing.mean}, {preprocessing.std})[None]"""
    imports = [*imports, "from torchvision.transforms import functional as F"]
    return generate_program(imports, directory, preprocessing, [*body, textwrap.dedent(preprocess)])
