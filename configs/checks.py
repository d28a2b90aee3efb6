"""Validates a config's keys and values, before anything is loaded or compiled."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from swin_jax.configs import base
from swin_jax.errors import UserError
from swin_jax.rules import (
    FRACTION_BELOW_ONE,
    MAX_IMAGE_SIZE,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    require_choice,
    require_numbers,
    require_range,
)

MAX_BATCH_SIZE = 2**17
MAX_STEPS = 2**31 - 1  # the step counter is an int32

_NULLABLE_KEYS = ("image_size", "data.source")  # besides the keys that are unset by default


def _has_three_numbers_above(values: tuple[Any, ...], low: float) -> bool:
    numbers = [value for value in values if isinstance(value, int | float)]
    return len(numbers) == len(values) == 3 and all(low < value < math.inf for value in numbers)


# Each rule, and the space-separated keys that it applies to.
_KEYS_BY_RULE: list[tuple[Rule, str]] = [
    (
        POSITIVE,
        "epochs learning_rate head_rate_factor log_every eval_every checkpoint_every"
        " keep_checkpoints early_stopping_rounds accumulation profile_step"
        " model.width model.window model.patch model.mlp_ratio",
    ),
    (
        NON_NEGATIVE,
        "weight_decay clip_norm frozen_stages checkpoint_minutes warmup_steps data.workers"
        " augment.randaugment_ops augment.mixup_alpha augment.cutmix_alpha",
    ),
    (
        FRACTION_BELOW_ONE,
        "label_smoothing ema_decay model.drop_path data.holdout data.max_unreadable",
    ),
    (
        require_range(0, 1),
        "warmup_fraction start_rate_ratio end_rate_ratio augment.erase_probability",
    ),
    (
        Rule("above 0 and at most 1", lambda value: 0 < value <= 1),
        "layer_decay augment.min_crop_area",
    ),
    (require_range(0.1, 1), "data.eval_crop"),
    (require_range(0, 10), "augment.randaugment_magnitude"),
    (require_range(1, MAX_IMAGE_SIZE), "image_size"),
    (require_range(1, MAX_BATCH_SIZE), "batch_size"),
    (require_range(1, MAX_STEPS), "steps max_skipped_steps"),
    (require_range(0, 2**31 - 1), "seed"),
    (require_numbers(0, 1), "rate_drops"),
    (require_choice("cosine", "linear", "steps"), "schedule"),
    (require_choice("auto", "bfloat16", "float32"), "dtype"),
    (require_choice("auto", "plain", "fused", "cudnn"), "kernels"),
    (require_choice("newest", "best"), "use_checkpoint"),
    (require_choice("bicubic", "bilinear", "lanczos", "nearest"), "data.interpolation"),
    (require_choice("composite", "drop"), "data.alpha"),
    (Rule("a name or a path", bool), "model.name data.source data.train_split"),
    (
        Rule(
            "integers above 0",
            lambda values: all(isinstance(value, int) and value > 0 for value in values),
        ),
        "model.depths model.heads model.pretrained_windows",
    ),
    (
        Rule(
            "two increasing integers from 0 to 65535",
            lambda pair: [*map(type, pair)] == [int, int] and 0 <= pair[0] < pair[1] <= 65_535,
        ),
        "data.value_range",
    ),
    (Rule("three numbers", lambda v: _has_three_numbers_above(v, -math.inf)), "data.mean"),
    (Rule("three numbers above 0", lambda v: _has_three_numbers_above(v, 0)), "data.std"),
]
_RULES = {key: rule for rule, keys in _KEYS_BY_RULE for key in keys.split()}


def flatten_config(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the values by the dotted keys that flags use, such as "data.source"."""
    values = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            values.update(flatten_config(value, f"{prefix}{key}."))
        else:
            values[prefix + key] = value
    return values


def check_keys(config: ConfigDict, keys: Iterable[str]) -> None:
    """Rejects the first of `keys` that `config` lacks, and suggests a similar key."""
    known_keys = flatten_config(config)
    for key in keys:
        if key not in known_keys:
            suffix = "." + key.split(".")[-1]
            suggestions = [name for name in known_keys if name.endswith(suffix)]
            suggestions = suggestions or difflib.get_close_matches(key, known_keys, n=1)
            hint = f"did you mean {suggestions[0]!r}?" if suggestions else "see docs/reference.md"
            raise UserError(f"the config has no key {key!r}: {hint}")


def check_base_values(config: ConfigDict) -> None:
    """Validates every key of `base.get_config()`."""
    values = flatten_config(config)
    defaults = flatten_config(base.get_config())
    if missing_keys := sorted(defaults.keys() - values.keys()):
        raise UserError(
            f"the config lacks {missing_keys[0]!r}: start it from configs.base.get_config()"
        )
    for key, default in defaults.items():
        is_nullable = default is None or key in _NULLABLE_KEYS
        if values[key] is not None or not is_nullable:
            try:
                check_value(key, values[key])
            except ValueError as error:
                raise UserError(str(error)) from None


def check_value(key: str, value: Any) -> None:
    """Raises ValueError if `value` is not valid for the base config's `key`."""
    if key in _RULES:
        _RULES[key].check_value(key, value)
