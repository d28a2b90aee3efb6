"""Constraints on the values of settings, shared by configs and by the metadata of weights."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

MAX_IMAGE_SIZE = 8192


class Rule(NamedTuple):
    """A constraint on a value. `description` completes the sentence "KEY must be ..."."""

    description: str
    is_valid: Callable[[Any], bool]

    def check_value(self, key: str, value: Any) -> None:
        """Raises ValueError if `value` is None or breaks the rule."""
        if value is None or not self.is_valid(value):
            raise ValueError(f"{key} must be {self.description}, not {value!r}")


def require_range(low: float, high: float) -> Rule:
    return Rule(f"from {low} to {high}", lambda value: low <= value <= high)


def require_choice(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


def require_numbers(low: float, high: float) -> Rule:
    """Returns the rule for a non-empty tuple of numbers from `low` to `high`."""

    def is_valid(values: tuple[Any, ...]) -> bool:
        return bool(values) and all(isinstance(v, int | float) and low <= v <= high for v in values)

    return Rule(f"numbers from {low} to {high}", is_valid)


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
FRACTION_BELOW_ONE = Rule("0 or more and below 1", lambda value: 0 <= value < 1)
