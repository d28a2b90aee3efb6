"""The image classifier: backbone, layer norm, global average pooling and a linear layer."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from swin_jax.models.heads.base import HeadSpec, SwinModel
from swin_jax.models.layers import LayerNorm, linear
from swin_jax.models.numerics import upcast_to_float32
from swin_jax.models.swin import Backbone


@dataclasses.dataclass(frozen=True)
class ClassifierSpec(HeadSpec):
    task: ClassVar = "classification"

    def build_model(self, backbone: Backbone, num_classes: int, **options: Any) -> "Classifier":
        return Classifier(self, backbone, num_classes, **options)


class Classifier(SwinModel):
    def __init__(
        self,
        spec: HeadSpec,
        backbone: Backbone,
        num_classes: int,
        *,
        dtype: np.dtype,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(spec, backbone, num_classes)
        width = backbone.feature_channels[-1]
        self.norm = LayerNorm(width)
        # Logits in bfloat16 would tie, and the head is too small for its dtype to cost time.
        head_dtype = jnp.promote_types(dtype, jnp.float32)
        self.head = linear(width, num_classes, dtype=head_dtype, rngs=rngs)

    def __call__(
        self, images: jax.Array, key: jax.Array | None = None, remat: bool = False
    ) -> jax.Array:
        """Maps normalised `images`, (batch, height, width, 3), to logits, (batch, classes).

        A random `key`, or one per image, enables stochastic depth. `remat` is the backbone's.
        """
        return self.forward_head(self.backbone(images, key, remat)[-1])

    def forward_head(self, features: jax.Array) -> jax.Array:
        """Maps the last stage's `features`, (batch, height, width, channels), to logits."""
        return self.head(self.norm(upcast_to_float32(features)).mean(axis=(1, 2)))

    def features(self, images: jax.Array, key: jax.Array | None = None) -> list[jax.Array]:
        """Returns each stage's feature map, with no norm: strides 4, 8, 16 and 32 by default."""
        return self.backbone(images, key)
