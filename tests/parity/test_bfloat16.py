"""bfloat16 training error, bounded by that of PyTorch's autocast.

Rounding changes a trained Swin's gradient by several percent, so a fixed tolerance is unsuitable.
"""

import jax
import numpy as np
import pytest
import timm
import torch
from oracles import convert_to_torch, normalize_pixels

from helpers import TIMM_SWIN_T, compute_relative_error, create_task, generate_photos
from swin_jax import configs, pretrained


def run_jax_step(pixels, labels, dtype):
    weights = pretrained.read_weights(TIMM_SWIN_T)
    config = configs.load("swin_t")
    config.dtype = dtype
    config.model.drop_path = 0.0
    task = create_task(config, weights.class_names)
    step = jax.jit(jax.value_and_grad(lambda *arguments: task.compute_loss(*arguments).loss))
    keys = jax.random.split(jax.random.key(0), len(pixels))
    loss, grads = step(weights.params, {"image": pixels, "label": labels}, keys)
    return float(loss), list(grads.values())


def run_torch_step(pixels, labels, dtype):
    model = timm.create_model(f"hf-hub:{TIMM_SWIN_T}", pretrained=True).eval()
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
        logits = model(convert_to_torch(normalize_pixels(pixels)).float())
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), label_smoothing=0.1)
    loss.backward()
    return loss.item(), [parameter.grad for parameter in model.parameters()]


def flatten_gradients(grads):
    return np.concatenate([np.ravel(grad) for grad in grads])


def measure_bfloat16_errors(run_step):
    """Returns the relative errors of `run_step` in bfloat16 against float32.

    The entries are for the loss, the concatenated gradient, and the median and maximum over the
    gradient's tensors.
    """
    pixels = np.stack(
        [photo.resize((224, 224)) for photo in generate_photos(4, size_range=(200, 400))]
    )
    labels = np.array([698, 985, 698, 985])  # the ImageNet classes "palace" and "daisy"
    loss, grads = run_step(pixels, labels, "bfloat16")
    expected_loss, expected_grads = run_step(pixels, labels, "float32")
    loss_error = abs(loss / expected_loss - 1)
    global_error = compute_relative_error(
        flatten_gradients(grads), flatten_gradients(expected_grads)
    )
    tensor_errors = list(map(compute_relative_error, grads, expected_grads))
    errors = np.array([loss_error, global_error, np.median(tensor_errors), max(tensor_errors)])
    print(run_step.__name__, errors)
    return errors


@pytest.mark.long
def test_bfloat16_error_is_comparable_to_pytorch_autocast():
    jax_errors = measure_bfloat16_errors(run_jax_step)
    torch_errors = measure_bfloat16_errors(run_torch_step)
    assert jax_errors[0] == pytest.approx(0, abs=1e-2)
    assert (jax_errors[1:] > 0).all()
    assert (jax_errors[1:] < 1.5 * torch_errors[1:]).all()
