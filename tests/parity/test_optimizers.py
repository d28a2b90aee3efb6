"""Each built-in optimizer against PyTorch's or timm's, on the same gradients."""

import numpy as np
import optax
import pytest
import timm.optim
import torch

from helpers import compute_relative_error, create_tiny_config
from swin_jax.models.parameters import ParameterInfo
from swin_jax.training.optimizers import OPTIMIZERS

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.3
SHAPES = {"backbone.stages.0.blocks.0.mlp.fc1.kernel": (12, 20), "head.kernel": (20, 5)}
SHAPES["head.bias"] = (5,)


def create_torch_optimizer(name, tensors):
    hidden_kernel, head_kernel, bias = tensors
    groups = [
        {"params": [hidden_kernel, head_kernel], "weight_decay": WEIGHT_DECAY},
        {"params": [bias], "weight_decay": 0.0},
    ]
    if name == "adamw":
        return torch.optim.AdamW(groups, LEARNING_RATE)
    if name == "sgd":
        return torch.optim.SGD(groups, LEARNING_RATE, momentum=0.9, nesterov=True)
    if name == "lion":
        return timm.optim.Lion(groups, LEARNING_RATE)
    if name == "lamb":
        return timm.optim.Lamb(groups, LEARNING_RATE, max_grad_norm=None, always_adapt=True)
    options = {"weight_decay": WEIGHT_DECAY, "adjust_lr_fn": "match_rms_adamw"}
    return torch.optim.Muon([hidden_kernel], LEARNING_RATE, **options)


def compute_total_updates(name, weight_decay):
    """Returns the change of each parameter over ten steps, here and in PyTorch."""
    rng = np.random.default_rng(0)
    initial = {key: rng.normal(size=shape).astype(np.float32) for key, shape in SHAPES.items()}
    infos = {key: ParameterInfo(shape, 0, None, False, False) for key, shape in SHAPES.items()}
    transformation = OPTIMIZERS[name](create_tiny_config(weight_decay=weight_decay), infos)
    tensors = {key: torch.tensor(value, requires_grad=True) for key, value in initial.items()}
    torch_optimizer = create_torch_optimizer(name, tensors.values())
    params = initial
    state = transformation.init(params)
    for _ in range(10):
        grads = {key: rng.normal(size=shape).astype(np.float32) for key, shape in SHAPES.items()}
        updates, state = transformation.update(grads, state, params)
        params = optax.apply_updates(params, optax.tree.scale(LEARNING_RATE, updates))
        for key, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[key])
        torch_optimizer.step()
    return {
        key: (params[key] - initial[key], tensors[key].detach().numpy() - initial[key])
        for key in SHAPES
    }


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb", "lion"])
def test_optimizer_matches_pytorch(name):
    for actual, expected in compute_total_updates(name, WEIGHT_DECAY).values():
        assert compute_relative_error(actual, expected) < 1e-4
    actual, expected = compute_total_updates(name, weight_decay=0.0)["head.kernel"]
    assert compute_relative_error(actual, expected) > 0.05


def test_muon_matches_pytorch_on_hidden_matrices():
    """PyTorch orthogonalises in bfloat16, which sets the tolerance."""
    key = next(iter(SHAPES))
    assert compute_relative_error(*compute_total_updates("muon", WEIGHT_DECAY)[key]) < 2e-2
    assert compute_relative_error(*compute_total_updates("muon", 0.0)[key]) > 0.5
