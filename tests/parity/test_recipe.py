"""Twenty float64 optimizer steps, compared per tensor with PyTorch and timm."""

import jax
import numpy as np
import pytest
import timm
import torch
from oracles import (
    SMALL_CONFIG_OVERRIDES,
    convert_to_jax_params,
    convert_to_torch,
    create_timm_model,
    get_numpy_state_dict,
    infer_timm_architecture,
    normalize_pixels,
)
from timm.data.mixup import mixup_target
from timm.loss import SoftTargetCrossEntropy
from timm.optim import param_groups_weight_decay
from timm.scheduler import CosineLRScheduler

from helpers import TIMM_SWIN_T, compute_relative_error, create_task, generate_photos
from swin_jax import configs
from swin_jax.training import optimizers
from swin_jax.training_setup import StepBuilder

STEP_COUNT = 20
WARMUP_STEPS = 5
TOLERANCE = 1e-5  # relative error of each tensor's total update


def generate_batches(size, num_classes):
    """Yields batches of two images, alternating between cutmix and mixup."""
    rng = np.random.default_rng(0)
    for step in range(STEP_COUNT):
        pixels = [
            photo.resize((size, size))
            for photo in generate_photos(2, seed=step, size_range=(100, 400))
        ]
        if step % 2:
            blend = rng.random()
            box = [0, 0, 0, 0]
        else:
            blend = 0
            box = [3, 9, 20 + step, 50]
        yield {
            "image": np.stack(pixels),
            "label": rng.choice(num_classes, 2, replace=False),
            "mix_blend": np.float64([blend] * 2),
            "mix_box": np.int32([box] * 2),
        }


def apply_layer_decay(groups, model, layer_decay, head_factor):
    """Splits `groups` into one parameter group per tensor, each with its `lr_scale`.

    The layers are the stem, each block together with any patch merging after it, and the head.
    """
    layers = [[model.patch_embed]]
    for stage in model.layers:
        layers[-1].append(stage.downsample)
        layers += [[block] for block in stage.blocks]
    layers.append([model.norm, model.head])
    scales = {
        parameter: layer_decay**depth
        for depth, modules in enumerate(reversed(layers))
        for parameter in torch.nn.ModuleList(modules).parameters()
    } | dict.fromkeys(model.head.parameters(), head_factor)
    return [
        group | {"params": [parameter], "lr_scale": scales[parameter]}
        for group in groups
        for parameter in group["params"]
    ]


def train_in_pytorch(model, batches, peak_lr, *lr_factors):
    """Trains with the official recipe's hard-coded values. Returns each step's gradient norm."""
    groups = param_groups_weight_decay(model, 0.05, no_weight_decay_list=model.no_weight_decay())
    adamw = torch.optim.AdamW(
        apply_layer_decay(groups, model, *lr_factors), lr=peak_lr, betas=(0.9, 0.999), eps=1e-8
    )
    schedule = CosineLRScheduler(
        adamw, STEP_COUNT - WARMUP_STEPS, lr_min=peak_lr / 100, warmup_t=WARMUP_STEPS,
        warmup_lr_init=peak_lr / 1000, warmup_prefix=True, t_in_epochs=False,
    )  # fmt: skip
    norms = []
    for step, batch in enumerate(batches):
        images = convert_to_torch(normalize_pixels(batch["image"]))
        blend = float(batch["mix_blend"][0])
        left, top, right, bottom = batch["mix_box"][0].tolist()
        mixed = (1 - blend) * images + blend * images.flip(0)
        mixed[..., top:bottom, left:right] = images.flip(0)[..., top:bottom, left:right]
        mix_lambda = 1 - blend - (right - left) * (bottom - top) / images[0, 0].numel()
        targets = mixup_target(torch.from_numpy(batch["label"]), model.num_classes, mix_lambda, 0.1)
        schedule.step_update(step)
        adamw.zero_grad()
        SoftTargetCrossEntropy()(model(mixed), targets).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0).item())
        adamw.step()
    return norms


def convert_timm_params(model, size):
    """Returns `model`'s parameters in float64, which `pretrained.read_weights` would downcast."""
    architecture = infer_timm_architecture(model, image_size=size)
    return convert_to_jax_params(get_numpy_state_dict(model), "timm", architecture)


class TrainingComparison:
    """Trains `model` in PyTorch once, as the reference for JAX runs from the same weights."""

    def __init__(self, model, settings):
        self.settings = settings
        self.num_classes = model.num_classes
        self.batches = list(generate_batches(settings["image_size"], model.num_classes))
        self.initial_params = convert_timm_params(model.double(), settings["image_size"])
        rates = [
            settings.get(name, 1) for name in ("learning_rate", "layer_decay", "head_rate_factor")
        ]
        norms = train_in_pytorch(model.train(), self.batches, *rates)
        assert np.mean(np.greater(norms, 5)) >= 0.5, f"too few norms exceed clip_norm=5: {norms}"
        self.expected_params = convert_timm_params(model, settings["image_size"])

    def compute_max_update_error(self, **overrides):
        """Trains in JAX with config `overrides`. Returns the largest relative update error."""
        config = configs.load("swin_t")
        test_settings = {
            "dtype": "float64",
            "model.drop_path": 0.0,
            "warmup_fraction": WARMUP_STEPS / STEP_COUNT,
        }
        config.update_from_flattened_dict(self.settings | test_settings | overrides)
        mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
        with jax.enable_x64():
            task = create_task(config, [str(label) for label in range(self.num_classes)])
            builder = StepBuilder(task, mesh, STEP_COUNT)
            step = builder.create_step()
            state = builder.create_state(jax.tree.map(jax.numpy.array, self.initial_params))
            state = state._replace(
                totals=jax.tree.map(np.float64, state.totals),
                loss_terms=jax.tree.map(np.float64, state.loss_terms),
            )
            state = jax.device_put(state, jax.NamedSharding(mesh, jax.P()))
            for batch in self.batches:
                state = step(state, batch, builder.compute_step_inputs(state.step))
            actual_params = jax.device_get(state.params)
        assert actual_params.keys() == self.expected_params.keys()
        assert {value.dtype.name for value in actual_params.values()} == {"float64"}
        frozen_names = {
            name
            for name in actual_params
            if np.array_equal(self.expected_params[name], self.initial_params[name])
        }
        assert frozen_names == {
            name
            for name in actual_params
            if np.array_equal(actual_params[name], self.initial_params[name])
        }
        errors = {
            name: compute_relative_error(
                actual_params[name] - self.initial_params[name],
                self.expected_params[name] - self.initial_params[name],
            )
            for name in actual_params.keys() - frozen_names
        }
        max_error_name = max(errors, key=errors.get)
        print(f"max relative update error: {max_error_name} {errors[max_error_name]:.1e}")
        return errors[max_error_name]


@pytest.fixture(scope="module")
def small_comparison():
    return TrainingComparison(
        create_timm_model(10), SMALL_CONFIG_OVERRIDES | {"learning_rate": 1e-3}
    )


def test_updates_match_pytorch_with_random_weights(small_comparison, fast_compile):
    assert small_comparison.compute_max_update_error() < TOLERANCE


@pytest.mark.parametrize("frozen_stages", [0, 2])
def test_updates_match_pytorch_with_layer_decay_and_frozen_stages(frozen_stages, fast_compile):
    model = create_timm_model(10)
    if frozen_stages:
        for module in (model.patch_embed, *model.layers[:frozen_stages]):
            module.requires_grad_(False)
    settings = {"learning_rate": 1e-3, "layer_decay": 0.7, "frozen_stages": frozen_stages}
    settings["head_rate_factor"] = 1 + frozen_stages
    comparison = TrainingComparison(model, SMALL_CONFIG_OVERRIDES | settings)
    assert comparison.compute_max_update_error() < TOLERANCE


@pytest.mark.long
def test_updates_match_pytorch_for_published_swin_t():
    model = timm.create_model(f"hf-hub:{TIMM_SWIN_T}", pretrained=True, drop_path_rate=0.0)
    # 4e-5 is the official fine-tuning learning rate. At 1e-3 training from these weights is
    # chaotic: rounding the input to float32 changes PyTorch's own updates by 14%.
    comparison = TrainingComparison(model, {"image_size": 224, "learning_rate": 4e-5})
    assert comparison.compute_max_update_error() < TOLERANCE


@pytest.mark.parametrize("disabled_key", ["weight_decay", "clip_norm"])
def test_comparison_detects_disabled_setting(small_comparison, disabled_key, fast_compile):
    assert small_comparison.compute_max_update_error(**{disabled_key: 0.0}) > 100 * TOLERANCE


@pytest.mark.parametrize(
    "is_decayed",
    [lambda name, info: len(info.shape) > 1, lambda name, info: not name.endswith("bias_table")],
    ids=["tables", "vectors"],
)
def test_comparison_detects_missing_weight_decay_exclusion(
    small_comparison, monkeypatch, is_decayed, fast_compile
):
    monkeypatch.setattr(
        optimizers,
        "create_decay_mask",
        lambda config, infos: {name: is_decayed(name, info) for name, info in infos.items()},
    )
    assert small_comparison.compute_max_update_error() > 100 * TOLERANCE
