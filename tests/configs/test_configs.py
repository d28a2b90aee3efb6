"""Tests for the built-in configs, including their agreement with the official recipes."""

import pytest

from helpers import REPOSITORY_ROOT
from swin_jax import command_line, configs, tasks
from swin_jax.configs import base
from swin_jax.configs.checks import flatten_config
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.pretrained.files import SHORT_NAMES
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.training.metrics import BestMetric
from swin_jax.training.schedules import create_schedule
from swin_jax.training.workdir import Workdir


@pytest.mark.parametrize("name", configs.list_builtin_configs())
def test_builtin_config_is_valid_and_has_base_and_task_keys(name):
    config = configs.load(name)
    tasks.check_values(config)
    tasks.check_ignored_keys(config)
    task_keys = {f"{config.task}.{key}" for key in tasks.TASKS[config.task].settings}
    assert flatten_config(config).keys() == flatten_config(base.get_config()).keys() | task_keys


@pytest.mark.parametrize(("name", "drop_path"), [("swin_t", 0.2), ("swin_s", 0.3), ("swin_b", 0.5)])
def test_1k_config_matches_official_recipe(name, drop_path):
    config = configs.load(name)
    assert (config.model.name, config.model.drop_path) == (name, drop_path)
    assert (config.batch_size, config.epochs, config.image_size) == (1024, 300, 224)
    assert (config.weight_decay, config.clip_norm, config.label_smoothing) == (0.05, 5, 0.1)
    assert (config.data.source, config.ema_decay, config.layer_decay) == ("imagenet2012", 0, 1)
    assert ModelSpec.from_config(config).preprocessing == Preprocessing(
        224, 224 / 256, False, "bicubic"
    )
    assert config.augment.to_dict() == {
        "min_crop_area": 0.08,
        "flip": True,
        "randaugment_ops": 2,
        "randaugment_magnitude": 9,
        "erase_probability": 0.25,
        "mixup_alpha": 0.8,
        "cutmix_alpha": 1,
    }
    steps_per_epoch = 1_281_167 // 1024
    schedule = create_schedule(config, 300 * steps_per_epoch)
    learning_rates = [float(schedule(epochs * steps_per_epoch)) for epochs in (0, 10, 20, 160, 300)]
    assert learning_rates == pytest.approx([1e-6, 5.005e-4, 1e-3, 5.05e-4, 1e-5], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "drop_path", "init_from"),
    [
        ("swin_t_22k", 0.1, None),
        ("swin_s_22k", 0.2, None),
        ("swin_b_22k", 0.2, None),
        ("swin_l_22k", 0.2, None),
        ("swin_t_22k_to_1k", 0.1, "swin_t_22k"),
        ("swin_s_22k_to_1k", 0.2, "swin_s_22k"),
        ("swin_b_22k_to_1k", 0.2, "swin_b_22k"),
        ("swin_l_22k_to_1k", 0.2, "swin_l_22k"),
        ("swin_b_22k_to_1k_384", 0.2, "swin_b_22k_384"),
        ("swin_l_22k_to_1k_384", 0.2, "swin_l_22k_384"),
        ("swin_b_384", 0.5, "swin_b"),
    ],
)
def test_22k_and_384_configs_match_official_recipes(name, drop_path, init_from):
    config = configs.load(name)
    assert (config.model.name, config.model.drop_path) == (name[:6], drop_path)
    assert config.init_from == init_from
    assert {name, init_from or name} <= SHORT_NAMES.keys()
    recipe = (1024, 30, 1e-8, 4e-5) if init_from else (4096, 90, 0.05, 1e-3)
    batch_size, epochs, weight_decay, peak_rate = recipe
    assert (config.batch_size, config.epochs, config.weight_decay) == (
        batch_size,
        epochs,
        weight_decay,
    )
    schedule = create_schedule(config, epochs * 100)
    learning_rates = [float(schedule(step)) for step in (0, 500, epochs * 100)]
    assert learning_rates == pytest.approx([peak_rate / 1000, peak_rate, peak_rate / 100], rel=1e-3)
    is_384 = name.endswith("384")
    assert ModelSpec.from_config(config).architecture.window == (12 if is_384 else 7)
    assert ModelSpec.from_config(config).preprocessing == (
        Preprocessing(384, 1.0, True) if is_384 else Preprocessing()
    )


def test_learning_rate_scales_with_batch_size_unless_set():
    config = configs.load("swin_b")
    config.batch_size = 256
    schedule = create_schedule(config, 300)
    assert [float(schedule(step)) for step in (0, 20, 300)] == pytest.approx(
        [2.5e-7, 2.5e-4, 2.5e-6], rel=1e-4
    )
    config.learning_rate = 3e-4
    config.batch_size = 64
    assert config.learning_rate == 3e-4


def test_config_round_trips_through_workdir_with_custom_keys(tmp_path):
    config = configs.load("quickstart")
    with config.unlocked():
        config.mixer = {"kernel": (3, 3)}
    Workdir(tmp_path).write_run_metadata(
        config,
        Dataset("data", 1, ("café",), read=None),
        {"step": 0},
        BestMetric("eval/top1", "max"),
    )
    assert flatten_config(Workdir(tmp_path).read_config()) == flatten_config(config)
    assert Workdir(tmp_path).read_class_names() == ("café",)


def test_every_config_key_is_documented_once():
    documentation = (REPOSITORY_ROOT / "docs" / "reference.md").read_text()
    keys = flatten_config(tasks.add_task_sections(base.get_config()))
    assert [key for key in keys if documentation.count(f"\n| `{key}` |") != 1] == []


def test_repeated_flag_uses_last_value():
    flags = ["--config.model.depths=2,2", "a.jpg", "--config.model.depths=1,3,1", "a.jpg"]
    config, inputs = command_line.apply_config_flags(configs.load("swin_t"), flags)
    assert (config.model.depths, inputs) == ((1, 3, 1), ["a.jpg", "a.jpg"])


@pytest.mark.parametrize(
    ("name", "size", "window", "drop_path", "weight_decay", "init_from"),
    [
        ("swin_v2_t", 256, 8, 0.2, 0.05, None),
        ("swin_v2_s_w16", 256, 16, 0.3, 0.05, None),
        ("swin_v2_b_22k", 192, 12, 0.2, 0.1, None),
        ("swin_v2_b_22k_to_1k", 256, 16, 0.2, 1e-8, "swin_v2_b_22k"),
        ("swin_v2_l_22k_to_1k_384", 384, 24, 0.2, 1e-8, "swin_v2_l_22k"),
        ("swin_mlp_t_c6", 256, 8, 0.2, 0.05, None),
        ("swin_mlp_b", 224, 7, 0.5, 0.05, None),
    ],
)
def test_v2_and_mlp_configs_match_official_recipes(
    name, size, window, drop_path, weight_decay, init_from
):
    config = configs.load(name)
    architecture = ModelSpec.from_config(config).architecture
    assert (architecture.image_size, architecture.window, architecture.drop_path) == (
        size,
        window,
        drop_path,
    )
    assert (config.weight_decay, config.init_from) == (weight_decay, init_from)
    assert (
        ModelSpec.from_config(config).preprocessing.resize_size
        == {192: 219, 224: 256, 256: 292, 384: 384}[size]
    )
