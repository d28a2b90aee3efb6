"""UperNet (arXiv 1807.10221) with its auxiliary head, as in mmsegmentation."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, ClassVar

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.dense import Conv, ConvBnRelu, DenseModel, remove_batch_padding
from swin_jax.models.kernels.dispatch import conv2d
from swin_jax.models.layers import create_normal_initializer
from swin_jax.models.numerics import get_matmul_precision, upcast_to_float32
from swin_jax.models.ops.resampling import (
    adaptive_avg_pool,
    compute_bilinear_weights,
    resize_bilinear,
)
from swin_jax.models.swin import Backbone
from swin_jax.rules import MAX_IMAGE_SIZE, require_range

POOL_SCALES = (1, 2, 3, 6)
_DROPOUT = 0.1


@dataclasses.dataclass(frozen=True)
class UperNetSpec(HeadSpec):
    """The hyperparameters of a UperNet head.

    Attributes:
        width: Channels of the decode head.
        auxiliary_width: Channels of the auxiliary head. 0 omits that head.
    """

    task: ClassVar = "segmentation"
    dense: ClassVar = True
    default_image_size: ClassVar = 512
    max_aspect_ratio: ClassVar = Fraction(4)
    shape_fields: ClassVar = ("width", "auxiliary_width")
    exported_settings: ClassVar = {
        "void_label": (int, None),
        "zero_is_void": (bool, None),
        "short_side": (int, require_range(1, MAX_IMAGE_SIZE)),
    }

    width: int = 512
    auxiliary_width: int = 256

    def build_model(self, backbone: Backbone, num_classes: int, **options: Any) -> "UperNet":
        return UperNet(self, backbone, num_classes, rngs=options["rngs"])

    def is_class_dependent(self, parameter_name: str) -> bool:
        return "classifier" in parameter_name


class UperNet(DenseModel):
    """A Swin backbone with a UperNet head."""

    def __init__(
        self, spec: UperNetSpec, backbone: Backbone, num_classes: int, *, rngs: nnx.Rngs
    ) -> None:
        super().__init__(spec, backbone, num_classes)
        self.head = UperHead(backbone.feature_channels, num_classes, spec, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Returns logits, (batch, height, width, classes), which are 0 in the batch's padding."""
        if (unpadded_images := remove_batch_padding(images)) is None:
            return self._compute_logits(images)
        logits = jnp.zeros((*images.shape[:3], self.num_classes))
        for index, image in enumerate(unpadded_images):
            _, height, width, _ = image.shape
            logits = logits.at[index, :height, :width].set(self._compute_logits(image)[0])
        return logits

    @jax.jit
    def _compute_logits(self, images: jax.Array) -> jax.Array:
        return resize_bilinear(self.compute_coarse_logits(images), images.shape[1:3])

    def compute_coarse_logits(self, images: jax.Array) -> jax.Array:
        """Returns logits at the first stage's resolution, (batch, rows, columns, classes)."""
        return self.head(self.features(images))[0]


class UperHead(nnx.Module):
    """Pyramid pooling, a feature pyramid and a per-pixel classifier, with an auxiliary head."""

    def __init__(
        self,
        feature_channels: Sequence[int],
        num_classes: int,
        spec: UperNetSpec,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        def create_conv(
            in_features: int, kernel_size: int, out_features: int = spec.width
        ) -> ConvBnRelu:
            return ConvBnRelu(in_features, out_features, kernel_size, rngs=rngs)

        def create_classifier(in_features: int) -> Conv:
            return Conv(in_features, num_classes, 1, create_normal_initializer(0.01), rngs=rngs)

        *lateral_channels, top_channels = feature_channels
        self.pools = nnx.List(create_conv(top_channels, 1) for _ in POOL_SCALES)
        self.bottleneck = create_conv(top_channels + len(POOL_SCALES) * spec.width, 3)
        self.laterals = nnx.List(create_conv(channels, 1) for channels in lateral_channels)
        self.outputs = nnx.List(create_conv(spec.width, 3) for _ in lateral_channels)
        self.fuse = create_conv(len(feature_channels) * spec.width, 3)
        self.classifier = create_classifier(spec.width)
        self.auxiliary_stage = min(2, len(feature_channels) - 1) if spec.auxiliary_width else None
        if self.auxiliary_stage is not None:
            auxiliary_channels = feature_channels[self.auxiliary_stage]
            self.auxiliary = create_conv(auxiliary_channels, 3, spec.auxiliary_width)
            self.auxiliary_classifier = create_classifier(spec.auxiliary_width)

    def __call__(
        self, features: Sequence[jax.Array], keys: jax.Array | None = None
    ) -> list[jax.Array]:
        """Returns the logits, followed in training by those of the auxiliary head if there is one.

        Args:
            features: Each stage's feature map, finest first.
            keys: One random key per image, which enables training mode: dropout, batch statistics
                and the auxiliary head.
        """
        *lateral_features, top_features = features
        sample_mask = None if keys is None else jnp.ones(len(top_features), bool)
        top_size = top_features.shape[1:3]
        pooled_features = [
            resize_bilinear(conv(adaptive_avg_pool(top_features, scale), sample_mask), top_size)
            for scale, conv in zip(POOL_SCALES, self.pools, strict=True)
        ]
        x = self.bottleneck(jnp.concatenate([top_features, *pooled_features], axis=-1), sample_mask)
        levels = [x]
        for stage in reversed(range(len(lateral_features))):
            lateral = self.laterals[stage](lateral_features[stage], sample_mask)
            x = lateral + resize_bilinear(x, lateral.shape[1:3])
            levels.insert(0, self.outputs[stage](x, sample_mask))
        x = _convolve_upsampled(levels, self.fuse.conv.kernel[...])
        x = jax.nn.relu(self.fuse.bn(x, sample_mask))

        def apply_classifier(classifier: Conv, x: jax.Array, head_index: int) -> jax.Array:
            if keys is not None:
                dropout_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, head_index)
                samples = jax.vmap(lambda key: jax.random.uniform(key, x.shape[-1:]))(dropout_keys)
                x = (x * (samples >= _DROPOUT)[:, None, None] / (1 - _DROPOUT)).astype(x.dtype)
            return upcast_to_float32(classifier(x))

        logits = [apply_classifier(self.classifier, x, 0)]
        if keys is not None and self.auxiliary_stage is not None:
            x = self.auxiliary(features[self.auxiliary_stage], sample_mask)
            logits.append(apply_classifier(self.auxiliary_classifier, x, 1))
        return logits


def _convolve_upsampled(levels: Sequence[jax.Array], kernel: jax.Array) -> jax.Array:
    """Returns the 3x3 convolution of all `levels`, upsampled to the first's size and concatenated.

    Computed in that order, this is two thirds of the model's FLOPs. Both operations are linear, so
    each kernel tap is applied at the level's own resolution, and the upsampling matrices include
    the tap's offset.
    """
    finest_level, *coarse_levels = levels
    level_kernels = jnp.split(kernel, len(levels), axis=2)
    dtype = finest_level.dtype
    precision = get_matmul_precision(dtype)

    def compute_upsampling_weights(input_size: int, output_size: int) -> jax.Array:
        weights = compute_bilinear_weights(input_size, output_size)
        tap_weights = [np.eye(output_size, k=offset) @ weights for offset in (-1, 0, 1)]
        return einops.rearrange(jnp.asarray(tap_weights, dtype), "tap out i -> out (i tap)")

    output = upcast_to_float32(conv2d(finest_level, level_kernels[0]))
    for level, level_kernel in zip(coarse_levels, level_kernels[1:], strict=True):
        x = conv2d(level, einops.rearrange(level_kernel, "dy dx i o -> 1 1 i (dx dy o)"))
        x = einops.rearrange(x, "b y x (dx rest) -> b y (x dx) rest", dx=3)
        x_weights = compute_upsampling_weights(level.shape[2], finest_level.shape[2])
        y_weights = compute_upsampling_weights(level.shape[1], finest_level.shape[1])
        x = jnp.einsum("nx,byxr->bynr", x_weights, x, precision=precision)
        x = einops.rearrange(x, "b y x (dy o) -> b (y dy) x o", dy=3)
        output += jnp.einsum("ny,byxo->bnxo", y_weights, x, precision=precision)
    return output.astype(dtype)
