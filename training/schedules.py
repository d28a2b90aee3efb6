"""Learning rate schedules: a linear warm-up, and a cosine, linear or stepwise decay."""

import collections

import optax
from ml_collections import ConfigDict

_DROP_FACTOR = 0.1


def create_schedule(config: ConfigDict, total_steps: int) -> optax.Schedule:
    """Returns the function from the number of completed steps to the next step's learning rate."""
    peak_rate = config.learning_rate
    end_rate = peak_rate * config.end_rate_ratio
    warmup_steps = config.warmup_steps
    if warmup_steps is None:
        warmup_steps = round(total_steps * config.warmup_fraction)
    warmup_steps = min(warmup_steps, total_steps - 1)
    if config.schedule == "cosine":
        start_rate = peak_rate * config.start_rate_ratio
        return optax.warmup_cosine_decay_schedule(
            start_rate, peak_rate, warmup_steps, total_steps, end_rate
        )

    if config.schedule == "linear":
        decay = optax.linear_schedule(peak_rate, end_rate, total_steps)
    else:
        drop_counts = collections.Counter(round(f * total_steps) for f in config.rate_drops)
        factors = {step: _DROP_FACTOR**count for step, count in drop_counts.items()}
        decay = optax.piecewise_constant_schedule(peak_rate, factors)
    if not warmup_steps:
        return decay
    # As in mmcv, the decay starts at once, and the warm-up multiplies it.
    warmup = optax.linear_schedule(config.start_rate_ratio, 1, warmup_steps)
    return lambda step: decay(step) * warmup(step)
