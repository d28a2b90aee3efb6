"""Randomly initialized PyTorch reference models, and helpers shared by the parity tests."""

import re

import numpy as np
import timm
import torch
import torchvision
import transformers

from helpers import generate_photos
from swin_jax.inputs.decoding.images import MEAN, STD
from swin_jax.models import parameters
from swin_jax.pretrained.formats import FORMATS, shapes
from swin_jax.pretrained.metadata import CheckpointMetadata

# With image_size=64 and window_size=4, stages 0 and 1 use shifted windows, stage 2 is exactly one
# window, and stage 3 clamps the window to its 2x2 feature map.
SMALL_MODEL_ARGS = {
    "embed_dim": 8,
    "depths": (2, 2, 2, 2),
    "num_heads": (1, 2, 4, 4),
    "window_size": 4,
}
SMALL_CONFIG_OVERRIDES = {
    "image_size": 64,
    "model.width": 8,
    "model.depths": (2, 2, 2, 2),
    "model.heads": (1, 2, 4, 4),
    "model.window": 4,
    "model.patch": 4,
}


def randomize_parameters(model):
    """Resamples every parameter, including norms and biases, and returns `model` in eval mode."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(float(is_scale), 0.2)
    return model.eval()


def create_timm_model(num_classes, size=64, **overrides):
    options = SMALL_MODEL_ARGS | {"img_size": size, "drop_path_rate": 0.0} | overrides
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=num_classes, **options)
    model.pretrained_cfg["input_size"] = (3, size, size)
    return randomize_parameters(model)


def create_torchvision_model(num_classes):
    options = {"window_size": [4, 4], "num_classes": num_classes}
    return randomize_parameters(
        torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], **options)
    )


def create_transformers_model(num_classes, **overrides):
    options = SMALL_MODEL_ARGS | {"image_size": 128, "num_labels": num_classes} | overrides
    return randomize_parameters(
        transformers.SwinForImageClassification(transformers.SwinConfig(**options))
    )


def save_timm_model(model, directory, **config):
    """Writes `model` to `directory` in timm's Hugging Face Hub layout and returns the path."""
    timm.models._hub.save_for_hf(model, directory, model_config=config, safe_serialization=True)
    return str(directory)


def load_export_via_readme(directory):
    """Executes the code in an export's README and returns its model, preprocess and labels."""
    (code,) = re.findall(r"```python\n(.*)```", (directory / "README.md").read_text(), re.DOTALL)
    namespace = {}
    exec(code, namespace)
    return namespace["model"], namespace["preprocess"], namespace["labels"]


def convert_to_torch(images):
    """Converts an NHWC array to an NCHW tensor."""
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)


def normalize_pixels(pixels):
    return (np.asarray(pixels) / 255 - MEAN) / STD


def compute_torch_logits(model, batch):
    """Returns the logits of a timm, torchvision or transformers model for an NCHW `batch`."""
    with torch.no_grad():
        output = model(batch)
    return getattr(output, "logits", output).numpy()


def create_photo_batch(count, height, width):
    """Returns normalized float32 images of shape (count, height, width, 3)."""
    pixels = [
        photo.resize((width, height)) for photo in generate_photos(count, size_range=(200, 400))
    ]
    return normalize_pixels(pixels).astype(np.float32)


def convert_to_jax_params(tensors, format_name, architecture):
    """Converts a state dict without the cast to float32 that `pretrained.read_weights` applies."""
    format = FORMATS[format_name]
    tensors = format.normalize_keys(tensors)
    head, class_count = shapes.infer_head(tensors, format.table)
    _, abstract_params = parameters.create_abstract_model(architecture, head, class_count)
    read_keys = {key for name in abstract_params for key in format.table.get_keys(name, head)}
    assert read_keys == {key for key in tensors if not format.is_unused_key(key, head)}
    params = {name: format.table.read_parameter(tensors, name, head) for name in abstract_params}
    assert not parameters.describe_mismatch(params, abstract_params)
    return params


def infer_timm_architecture(model, **metadata_fields):
    """Returns the `Architecture` of a timm classifier, given fields of `CheckpointMetadata`."""
    metadata = CheckpointMetadata(**metadata_fields)
    tensors = get_numpy_state_dict(model)
    return shapes.infer_architecture(tensors, FORMATS["timm"].table, metadata, False, "timm")


def get_numpy_state_dict(model):
    return {name: tensor.detach().numpy().copy() for name, tensor in model.state_dict().items()}
