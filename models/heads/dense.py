"""What the dense heads share: normalised feature maps, convolutions and batch norm."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Initializer

from swin_jax.models.heads.base import HeadSpec, SwinModel
from swin_jax.models.kernels import dispatch
from swin_jax.models.layers import LayerNorm, create_normal_initializer, create_scaled_initializer
from swin_jax.models.numerics import NORM_EPSILON, upcast_to_float32
from swin_jax.models.swin import Backbone

_BATCH_NORM_MOMENTUM = 0.1


def xavier_uniform(key: jax.Array, shape: Sequence[int], dtype: np.dtype) -> jax.Array:
    """Flax's `xavier_uniform()`, without a sampler for each shape."""
    bound = math.sqrt(6 / (math.prod(shape[:-2]) * sum(shape[-2:])))
    sampler = functools.partial(jax.random.uniform, minval=-1)
    return create_scaled_initializer(sampler, bound)(key, shape, dtype)


def kaiming_normal(key: jax.Array, shape: Sequence[int], dtype: np.dtype) -> jax.Array:
    """Flax's `variance_scaling(2, "fan_out", "normal")`, without a sampler for each shape."""
    fan_out = math.prod(shape) // shape[-2]
    return create_normal_initializer(math.sqrt(2 / fan_out))(key, shape, dtype)


class DenseModel(SwinModel):
    """A model whose head takes every stage's feature map, each through its own layer norm."""

    def __init__(self, spec: HeadSpec, backbone: Backbone, num_classes: int) -> None:
        super().__init__(spec, backbone, num_classes)
        self.norms = nnx.List(
            LayerNorm(width, kernels=backbone.kernels) for width in backbone.feature_channels
        )

    def features(
        self, images: jax.Array, key: jax.Array | None = None, remat: bool = False
    ) -> list[jax.Array]:
        """Returns each stage's normalised feature map. The arguments are the backbone's."""
        features = self.backbone(images, key, remat)
        return [norm(x) for norm, x in zip(self.norms, features, strict=True)]


def remove_batch_padding(images: jax.Array) -> list[np.ndarray] | None:
    """Returns each image as a batch of one, without the zeros that `preprocess` padded it with.

    Returns None if there is no padding, or under a JAX transformation, where shapes are fixed.
    """
    if isinstance(images, jax.core.Tracer):
        return None
    cropped = []
    for image in np.asarray(images):
        height, width = (len(np.trim_zeros(image.any(axes), "b")) for axes in ((1, 2), (0, 2)))
        cropped.append(image[None, : height or None, : width or None])
    return None if all(image.shape[1:] == images.shape[1:] for image in cropped) else cropped


def _apply_conv(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return dispatch.conv2d(x, kernel)


def _keep_dtypes[Arrays](arrays: Arrays, **_: Any) -> Arrays:
    return arrays


class Conv(nnx.Conv):
    """A same-size `nnx.Conv` in the input's dtype, with the bias added in float32."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int,
        kernel_init: Initializer = kaiming_normal,
        *,
        use_bias: bool = True,
        rngs: nnx.Rngs,
    ) -> None:
        kernel_key = rngs.params()  # the bias is zero, so it takes no key of the model's
        super().__init__(
            in_features,
            out_features,
            (kernel_size, kernel_size),
            use_bias=use_bias,
            kernel_init=lambda _, shape, dtype: kernel_init(kernel_key, shape, dtype),
            conv_general_dilated=_apply_conv,
            promote_dtype=_keep_dtypes,
            rngs=nnx.Rngs(0),
        )

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return super().__call__(x).astype(x.dtype)


class BatchNorm(nnx.Module):
    """PyTorch's batch norm, whose running variance is unbiased, unlike `nnx.BatchNorm`'s.

    Under `jax.jit`, the statistics span all devices.
    """

    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.running_mean = nnx.BatchStat(jnp.zeros(width, jnp.float32))
        self.running_var = nnx.BatchStat(jnp.ones(width, jnp.float32))

    def __call__(self, x: jax.Array, sample_mask: jax.Array | None) -> jax.Array:
        """Normalises `x`, (batch, height, width, channels).

        In training, `sample_mask`, (batch,), selects the rows that the statistics are computed
        from. If it is None, the running statistics are used.
        """
        mean = self.running_mean[...]
        variance = self.running_var[...]
        if sample_mask is not None:
            count = jnp.maximum(sample_mask.sum() * x.shape[1] * x.shape[2], 1)
            mask = sample_mask[:, None, None, None]
            mean = jnp.sum(upcast_to_float32(x) * mask, (0, 1, 2)) / count
            variance = jnp.sum(jnp.square(x - mean) * mask, (0, 1, 2)) / count
            unbiased_variance = variance * count / jnp.maximum(count - 1, 1)
            _update_running_average(self.running_mean, mean)
            _update_running_average(self.running_var, unbiased_variance)
        scale = self.scale[...] * jax.lax.rsqrt(variance + NORM_EPSILON)
        return ((x - mean) * scale + self.bias[...]).astype(x.dtype)


def _update_running_average(average: nnx.BatchStat, value: jax.Array) -> None:
    average.set_value((1 - _BATCH_NORM_MOMENTUM) * average[...] + _BATCH_NORM_MOMENTUM * value)


class ConvBnRelu(nnx.Module):
    def __init__(
        self, in_features: int, out_features: int, kernel_size: int, *, rngs: nnx.Rngs
    ) -> None:
        self.conv = Conv(in_features, out_features, kernel_size, use_bias=False, rngs=rngs)
        self.bn = BatchNorm(out_features)

    def __call__(self, x: jax.Array, sample_mask: jax.Array | None) -> jax.Array:
        return jax.nn.relu(self.bn(self.conv(x), sample_mask))
