"""A new optimizer: AdaBelief (arXiv 2010.07468) with decoupled weight decay.

python main.py --config=examples/adabelief_optimizer.py
"""

import optax
from ml_collections import ConfigDict

from swin_jax.configs import quickstart
from swin_jax.training.optimizers import OPTIMIZERS, ParameterInfos, create_decay_mask


def create_adabelief(config: ConfigDict, infos: ParameterInfos) -> optax.GradientTransformation:
    """The learning rate is 1 here. The step applies the schedule, clipping and layer decay."""
    return optax.chain(
        optax.scale_by_belief(),
        optax.add_decayed_weights(config.weight_decay, create_decay_mask(config, infos)),
        optax.scale_by_learning_rate(1.0),
    )


OPTIMIZERS["adabelief"] = create_adabelief


def get_config() -> ConfigDict:
    config = quickstart.get_config()
    config.optimizer = "adabelief"
    return config
