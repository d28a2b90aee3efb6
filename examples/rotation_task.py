"""A new task: predict by how many quarter turns an image was rotated (arXiv 1803.07728).

It ignores the labels, so it pretrains a backbone that `--config.init_from=WORKDIR` can fine-tune.

    python main.py --config=examples/rotation_task.py
    python main.py --config=examples/rotation_task.py --mode=predict photo.jpg
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

from swin_jax.configs import base
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.decoding.images import LazyImage
from swin_jax.inputs.loader.sampler import Example, ExampleContext, Transform
from swin_jax.inputs.preprocessing import Preprocessing
from swin_jax.inputs.transforms.on_device import normalize_images
from swin_jax.models.heads import HEADS
from swin_jax.models.heads.base import HeadSpec, SwinModel
from swin_jax.models.layers import LayerNorm, gelu, linear
from swin_jax.models.parameters import Params
from swin_jax.models.swin import Backbone
from swin_jax.rules import NON_NEGATIVE, POSITIVE
from swin_jax.tasks import TASKS, add_task_sections
from swin_jax.tasks.definition import Setting, TaskDefinition
from swin_jax.tasks.fixed_size import FixedSizeTask
from swin_jax.tasks.task import Batch, Prediction
from swin_jax.training.step import LossOutput


@dataclasses.dataclass(frozen=True)
class RotationHeadSpec(HeadSpec):
    task: ClassVar = "rotation"

    hidden_width: int = 64  # set by config.rotation.hidden_width

    def build_model(self, backbone: Backbone, num_classes: int, **options: Any) -> SwinModel:
        return RotationModel(self, backbone, num_classes, rngs=options["rngs"])


class RotationModel(SwinModel):
    def __init__(
        self, spec: RotationHeadSpec, backbone: Backbone, num_classes: int, *, rngs: nnx.Rngs
    ) -> None:
        super().__init__(spec, backbone, num_classes)
        width = backbone.feature_channels[-1]
        create_linear = functools.partial(linear, dtype=jnp.float32, rngs=rngs)
        self.norm = LayerNorm(width)
        self.head = nnx.Sequential(
            create_linear(width, spec.hidden_width), gelu, create_linear(spec.hidden_width, 4)
        )

    def __call__(
        self, images: jax.Array, keys: jax.Array | None = None, remat: bool = False
    ) -> jax.Array:
        """Maps normalised images, (batch, height, width, 3), to logits, (batch, 4)."""
        features = self.backbone(images, keys, remat)[-1]
        return self.head(self.norm(features).mean(axis=(1, 2)))


def rotate_randomly(
    preprocessing: Preprocessing, image: LazyImage, label: int, context: ExampleContext
) -> Example:
    """Runs in the workers. Its randomness comes from `context`, so a resume repeats it."""
    turns = context.create_rng().integers(4)
    return {"image": np.rot90(preprocessing.resize_image(image), turns), "turns": np.int32(turns)}


class Rotation(FixedSizeTask):
    def create_train_transform(self, dataset: Dataset) -> Transform:
        return functools.partial(rotate_randomly, self.preprocessing)

    def list_loss_terms(self) -> list[str]:
        return ["cross_entropy", "z_loss"]

    def compute_loss(self, params: Params, batch: Batch, keys: jax.Array) -> LossOutput:
        logits = self._compute_logits(params, batch["image"], keys)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, batch["turns"])
        z_loss = self.settings.z_loss_weight * jnp.square(jax.nn.logsumexp(logits, axis=-1))
        terms = {"cross_entropy": cross_entropy.mean(), "z_loss": z_loss.mean()}
        return LossOutput(terms["cross_entropy"] + terms["z_loss"], terms)

    def prepare_eval_dataset(self, dataset: Dataset) -> Dataset:
        return dataset  # its classes need not match the training data's

    def compute_example_metrics(self, params: Params, batch: Batch) -> dict[str, jax.Array]:
        """Scores each image in all four orientations."""
        rotated = jnp.stack([jnp.rot90(batch["image"], turns, (1, 2)) for turns in range(4)], 1)
        logits = self._compute_logits(params, rotated.reshape(-1, *rotated.shape[2:]))
        predicted_turns = logits.argmax(axis=-1).reshape(-1, 4)
        return {"accuracy": (predicted_turns == jnp.arange(4)).mean(axis=1)}

    def forward(self, params: Params, batch: Batch) -> jax.Array:
        return jax.nn.softmax(self._compute_logits(params, batch["image"]))

    def create_prediction(self, outputs: np.ndarray) -> Prediction:
        return {"degrees": 90 * int(outputs.argmax()), "score": float(outputs.max())}

    def _compute_logits(
        self, params: Params, pixels: jax.Array, keys: jax.Array | None = None
    ) -> jax.Array:
        images = normalize_images(pixels, self.preprocessing)
        drop_path_keys = None if self.config.head_only else keys
        return self.build_model(params)(images, drop_path_keys, self.config.remat)


HEADS["rotation"] = RotationHeadSpec
TASKS["rotation"] = TaskDefinition(
    Rotation,
    target_type="label",
    metrics={"accuracy": "max"},
    settings={
        "hidden_width": Setting(64, POSITIVE, fixed_by="weights"),
        "z_loss_weight": Setting(1e-4, NON_NEGATIVE),
    },
    optional_keys=base.CROP_KEYS,
    is_loss_separable=True,
)


def get_config() -> ConfigDict:
    config = add_task_sections(base.get_config())
    config.task = "rotation"
    config.rotation.hidden_width = 128
    config.image_size = 16
    config.model.update(width=64, depths=(2, 2), heads=(2, 4), window=2, drop_path=0.1)
    config.data.update(source="digits", eval_crop=1.0)
    config.update(batch_size=64, epochs=10, learning_rate=1e-3, warmup_fraction=0.1, log_every=20)
    return config
