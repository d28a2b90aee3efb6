"""The state of a run, and the compiled step that advances it."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from swin_jax.models.kernels import cpu
from swin_jax.models.parameters import Params
from swin_jax.training.mesh import (
    bind_mesh,
    get_batch_sharding,
    get_replicated_sharding,
    get_state_shardings,
)
from swin_jax.training.optimizers import Optimizer, compute_global_norm

_TOTAL_NAMES = ("loss", "grad_norm", "applied", "skipped", "most_unreadable")
_MIN_CPU_MICROBATCH_PIXELS = 2 * 224**2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LossOutput:
    """A task's loss for one batch.

    Attributes:
        loss: The scalar to minimise.
        terms: Scalars that are logged as train/loss/NAME.
        batch_stats: The new running statistics, from `models.parameters.get_batch_stats`.
    """

    loss: jax.Array
    terms: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    batch_stats: Params = dataclasses.field(default_factory=dict)


# Takes the parameters, a batch and one random key per example.
LossFn = Callable[[Params, Any, jax.Array], LossOutput]


class TrainState(NamedTuple):
    """Everything that a checkpoint holds. The field names are its keys."""

    step: jax.Array
    params: Params
    optimizer: optax.OptState
    ema: Params | None
    # Sums since the last log line. Kept here, they need no host sync and survive a resume.
    totals: dict[str, Any]
    loss_terms: dict[str, Any]
    skipped_in_a_row: jax.Array
    unreadable: jax.Array  # images that were replaced in this epoch


class StepInputs(NamedTuple):
    """The arguments that keep a run's seed, schedule and length out of the compiled step."""

    seed: jax.Array
    learning_rate: jax.Array
    is_epoch_start: jax.Array


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The step's constants. Those that are config keys have the same names.

    Attributes:
        cpu_image_pixels: If set, a CPU may split a batch of images of this many pixels further
            than `accumulation` does. The loss must then be a mean over independent examples.
    """

    accumulation: int = 1
    fsdp: bool = False
    ema_decay: float = 0.0
    max_skipped_steps: int = 20
    cpu_image_pixels: int | None = None
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def create_zero_totals(loss_terms: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Returns the fields `totals` and `loss_terms` of a `TrainState` after a log line."""
    return {
        "totals": dict.fromkeys(_TOTAL_NAMES, np.float32(0)),
        "loss_terms": dict.fromkeys(loss_terms, np.float32(0)),
    }


def create_train_state(
    params: Params, optimizer: Optimizer, loss_terms: Iterable[str] = (), has_ema: bool = False
) -> TrainState:
    return TrainState(
        step=jnp.int32(0),
        params=params,
        optimizer=optimizer.transformation.init(optimizer.select_trainable(params)),
        # The average needs buffers of its own, because the step donates both.
        ema=jax.tree.map(jnp.copy, params) if has_ema else None,
        skipped_in_a_row=jnp.int32(0),
        unreadable=jnp.int32(0),
        **create_zero_totals(loss_terms),
    )


def create_step_inputs_fn(
    schedule: optax.Schedule, mesh: Mesh, seed: int = 0, steps_per_epoch: int = 1
) -> Callable[[jax.Array], StepInputs]:
    """Returns a function from `TrainState.step` to the next step's inputs, on the devices."""

    def compute_step_inputs(step: jax.Array) -> StepInputs:
        learning_rate = jnp.asarray(schedule(step), float)
        return StepInputs(jnp.int32(seed), learning_rate, step % steps_per_epoch == 0)

    return jax.jit(compute_step_inputs, out_shardings=get_replicated_sharding(mesh))


def make_train_step(
    loss_fn: LossFn, optimizer: Optimizer, mesh: Mesh, options: StepOptions
) -> jax.stages.Wrapped:
    """Returns `train_step(state, batch, inputs) -> state`, which reuses the old state's memory.

    A step whose loss or gradient is not finite changes only the counters.
    """
    constrain = jax.lax.with_sharding_constraint

    def apply_state_sharding(tree: Any) -> Any:
        return constrain(tree, get_state_shardings(tree, mesh, options.fsdp))

    def compute_gradients(state: TrainState, batch: Any, seed: Any) -> tuple[LossOutput, Params]:
        # Initialisation folds small integers into the key of `seed`, so this uses another key.
        step_key = jax.random.fold_in(jax.random.key(~seed), state.step)
        keys = jax.random.split(step_key, len(jax.tree.leaves(batch)[0]))

        def differentiate_microbatch(examples: tuple[Any, jax.Array]) -> Any:
            examples = constrain(examples, get_batch_sharding(mesh))
            # Gathering the weights keeps XLA from sharding the activations by channel instead.
            params = constrain(state.params, get_replicated_sharding(mesh))

            def compute_loss(trainable_params: Params) -> tuple[jax.Array, LossOutput]:
                output = loss_fn(params | trainable_params, *examples)
                return output.loss, output

            grads, output = jax.grad(compute_loss, has_aux=True)(optimizer.select_trainable(params))
            return apply_state_sharding((output, grads))

        microbatch_count = _count_microbatches(options, len(keys) // mesh.size)
        return _average_over_microbatches(differentiate_microbatch, (batch, keys), microbatch_count)

    def train_step(state: TrainState, batch: Any, inputs: StepInputs) -> TrainState:
        output, grads = compute_gradients(state, batch, inputs.seed)
        if output.terms.keys() != state.loss_terms.keys():
            raise ValueError(
                f"the loss has the terms {sorted(output.terms)}, but list_loss_terms returned"
                f" {sorted(state.loss_terms)}"
            )
        trainable_params = optimizer.select_trainable(state.params)
        updates, optimizer_state = optimizer.transformation.update(
            grads, state.optimizer, trainable_params
        )
        updates = optax.tree.scale(inputs.learning_rate, updates)
        new_values = optax.apply_updates(trainable_params, updates) | output.batch_stats
        ema = state.ema
        if ema:
            averages = {name: ema[name] for name in new_values}
            ema = ema | optax.incremental_update(new_values, averages, 1 - options.ema_decay)

        grad_norm = compute_global_norm(grads)
        unreadable = jnp.where(inputs.is_epoch_start, 0, state.unreadable)
        unreadable += jnp.sum(batch.get("unreadable", 0), dtype=jnp.int32)
        max_unreadable = jnp.maximum(state.totals["most_unreadable"], unreadable)
        totals = state.totals | {"most_unreadable": max_unreadable}
        increments: dict[str, Any] = {"loss": output.loss, "grad_norm": grad_norm, "applied": 1}
        skip_count = state.skipped_in_a_row
        applied_state = TrainState(
            step=state.step + 1,
            params=state.params | new_values,
            optimizer=optimizer_state,
            ema=ema,
            totals={name: total + increments.get(name, 0) for name, total in totals.items()},
            loss_terms=optax.tree.add(state.loss_terms, output.terms),
            # At the limit the count is not reset, so that the host detects it at its next check.
            skipped_in_a_row=jnp.where(skip_count < options.max_skipped_steps, 0, skip_count),
            unreadable=unreadable,
        )
        if jax.config.jax_debug_nans:  # it detects only the NaNs that reach an output
            return apply_state_sharding(applied_state)
        skipped_state = state._replace(
            step=state.step + 1,
            totals=totals | {"skipped": totals["skipped"] + 1},
            skipped_in_a_row=skip_count + 1,
            unreadable=unreadable,
        )
        is_finite = jnp.isfinite(output.loss) & jnp.isfinite(grad_norm)
        return apply_state_sharding(optax.tree.where(is_finite, applied_state, skipped_state))

    return jax.jit(
        bind_mesh(mesh, train_step),
        in_shardings=(None, get_batch_sharding(mesh), None),
        donate_argnums=() if jax.config.jax_debug_nans else 0,  # it runs the step again
        compiler_options=dict(options.compiler_options),
    )


def _count_microbatches(options: StepOptions, device_batch_size: int) -> int:
    """A CPU takes a few images at a time, or it spends its time paging in temporary memory."""
    if not (options.cpu_image_pixels and cpu.is_cpu_mesh()):
        return options.accumulation
    row_count = device_batch_size // options.accumulation
    min_size = _MIN_CPU_MICROBATCH_PIXELS / options.cpu_image_pixels
    sizes = (size for size in range(2, row_count, 2) if row_count % size == 0 and size >= min_size)
    return options.accumulation * row_count // next(sizes, row_count)


def _average_over_microbatches(function: Callable[[Any], Any], examples: Any, count: int) -> Any:
    """Averages `function` over `count` equal parts of `examples`, one part at a time."""
    if count == 1:
        return function(examples)

    def split_microbatches(rows: jax.Array) -> jax.Array:
        # Interleave rows across microbatches, so that no row changes device. Pairs stay together.
        pair = 1 if len(rows) // count % 2 else 2
        return einops.rearrange(rows, "(n m pair) ... -> m (n pair) ...", m=count, pair=pair)

    microbatches = jax.tree.map(split_microbatches, examples)
    function = jax.jit(function)  # traced once, for its shapes and for the loop
    abstract_output = jax.eval_shape(function, jax.tree.map(lambda rows: rows[0], microbatches))
    total, _ = jax.lax.scan(
        lambda total, microbatch: (optax.tree.add(total, function(microbatch)), None),
        optax.tree.zeros_like(abstract_output),
        microbatches,
    )
    return optax.tree.scale(1 / count, total)
