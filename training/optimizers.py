"""The registry of optimizers, and the clipping and layer-wise rates that all of them share."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from swin_jax.errors import UserError
from swin_jax.models.parameters import ParameterInfo, Params
from swin_jax.training.schedules import create_schedule

ParameterInfos = Mapping[str, ParameterInfo]

_MUON_UPDATE_RMS = 0.2  # about AdamW's, so that its learning rate and weight decay carry over


class Optimizer(NamedTuple):
    """What the training step needs to update a model.

    `transformation` gives the updates for a learning rate of 1. The step multiplies them by
    `schedule`, so that a skipped step advances the schedule and not the optimizer's state.
    """

    transformation: optax.GradientTransformation
    schedule: optax.Schedule
    trainable_names: frozenset[str]

    def select_trainable(self, params: Params) -> Params:
        """Returns the trainable parameters. The others get no gradient, state or weight decay."""
        return {name: value for name, value in params.items() if name in self.trainable_names}


def create_decay_mask(config: ConfigDict, infos: ParameterInfos) -> dict[str, bool]:
    """Returns which parameters get weight decay. Vectors get it only with `decay_biases`."""
    return {
        name: not info.no_weight_decay and (config.decay_biases or len(info.shape) > 1)
        for name, info in infos.items()
    }


def create_adamw(config: ConfigDict, infos: ParameterInfos) -> optax.GradientTransformation:
    mask = create_decay_mask(config, infos)
    return optax.adamw(1.0, weight_decay=config.weight_decay, mask=mask)


def create_sgd(config: ConfigDict, infos: ParameterInfos) -> optax.GradientTransformation:
    """As in the official code: Nesterov momentum of 0.9, and weight decay in the gradient."""
    return optax.chain(
        optax.add_decayed_weights(config.weight_decay, create_decay_mask(config, infos)),
        optax.sgd(1.0, momentum=0.9, nesterov=True),
    )


def create_lamb(config: ConfigDict, infos: ParameterInfos) -> optax.GradientTransformation:
    return optax.lamb(1.0, weight_decay=config.weight_decay, mask=create_decay_mask(config, infos))


def create_lion(config: ConfigDict, infos: ParameterInfos) -> optax.GradientTransformation:
    return optax.lion(1.0, weight_decay=config.weight_decay, mask=create_decay_mask(config, infos))


def create_muon(config: ConfigDict, infos: ParameterInfos) -> optax.GradientTransformation:
    """Muon for the matrices of the backbone's stages, and Adam with Nesterov momentum elsewhere."""

    def is_hidden_matrix(name: str, info: ParameterInfo) -> bool:
        is_in_stage = name.startswith("backbone.stages.")
        return is_in_stage and len(info.shape) == 2 and not info.no_weight_decay

    dimension_numbers = {
        name: optax.contrib.MuonDimensionNumbers() if is_hidden_matrix(name, info) else None
        for name, info in infos.items()
    }
    return optax.chain(
        optax.contrib.muon(
            1.0, muon_weight_dimension_numbers=dimension_numbers, consistent_rms=_MUON_UPDATE_RMS
        ),
        # Separate, because optax's own mask does not apply to the parameters that Adam updates.
        optax.add_decayed_weights(-config.weight_decay, create_decay_mask(config, infos)),
    )


# Each maps the config and the trainable parameters to a transformation with a learning rate of 1.
OPTIMIZERS: dict[str, Callable[[ConfigDict, ParameterInfos], optax.GradientTransformation]] = {
    "adamw": create_adamw,
    "sgd": create_sgd,
    "lamb": create_lamb,
    "lion": create_lion,
    "muon": create_muon,
}


def check_optimizer_name(name: str) -> None:
    if name not in OPTIMIZERS:
        raise UserError(
            f"optimizer must be one of {', '.join(OPTIMIZERS)}, not {name!r}: for an optimizer of"
            " your own, give the --config that registers it"
        )


def create_optimizer(config: ConfigDict, infos: ParameterInfos, total_steps: int) -> Optimizer:
    """Returns `config.optimizer` between gradient clipping and the layer-wise learning rates.

    `infos` is `models.parameters.describe_parameters` of the model.
    """

    def is_trainable(info: ParameterInfo) -> bool:
        if config.head_only:
            return info.is_head
        return info.stage is None or info.stage >= config.frozen_stages

    def clip_gradients(grads: Params, params: Params | None) -> Params:
        """optax's clipping divides each gradient, for which XLA makes an extra pass."""
        scale = jnp.minimum(1, config.clip_norm / compute_global_norm(grads))
        return optax.tree.scale(scale, grads)

    def scale_by_layer(updates: Params, params: Params | None) -> Params:
        return {name: rate_factors[name] * update for name, update in updates.items()}

    infos = {name: info for name, info in infos.items() if is_trainable(info)}
    rate_factors = {
        name: config.head_rate_factor if info.is_head else config.layer_decay**info.layers_from_head
        for name, info in infos.items()
    }
    transformation = optax.chain(
        optax.stateless(clip_gradients) if config.clip_norm else optax.identity(),
        OPTIMIZERS[config.optimizer](config, infos),
        optax.stateless(scale_by_layer),
    )
    return Optimizer(transformation, create_schedule(config, total_steps), frozenset(infos))


def compute_global_norm(grads: Params) -> jax.Array:
    """Returns the L2 norm. Arrays of one shape share a reduction, which costs a GPU two kernels."""
    squares_by_shape: dict[tuple[int, ...], jax.Array] = {}
    for array in grads.values():
        squares_by_shape[array.shape] = squares_by_shape.get(array.shape, 0) + array * array
    return jnp.sqrt(sum(map(jnp.sum, squares_by_shape.values())))
