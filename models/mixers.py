"""Token mixers: window attention and its alternatives. docs/extending.md shows how to add one."""

import math
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from swin_jax.models.attention import WindowAttention
from swin_jax.models.layers import linear
from swin_jax.models.numerics import MIN_SQUARED_NORM, get_matmul_precision, upcast_to_float32
from swin_jax.models.variants import Architecture
from swin_jax.models.windows import Windows

_MAX_LOGIT_SCALE = 100


class ContinuousBias(nnx.Module):
    """Swin V2's continuous position bias: an MLP applied to each log-spaced relative offset."""

    def __init__(
        self, head_count: int, pretrained_window: int, *, dtype: np.dtype, rngs: nnx.Rngs
    ) -> None:
        dtype = jnp.promote_types(dtype, jnp.float32)
        self.pretrained_window = pretrained_window
        self.fc1 = linear(2, 512, dtype=dtype, rngs=rngs)
        self.fc2 = linear(512, head_count, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, window: int) -> jax.Array:
        """Returns the bias table for the size `window`, ((2 * window - 1)**2, heads)."""
        offsets = jnp.asarray(compute_log_offsets(window, self.pretrained_window).reshape(-1, 2))
        return 16 * jax.nn.sigmoid(self.fc2(jax.nn.relu(self.fc1(offsets))))


def compute_log_offsets(window: int, pretrained_window: int) -> np.ndarray:
    """Returns the log-spaced relative offsets (dy, dx), (2 * window - 1, 2 * window - 1, 2).

    The largest offset within `pretrained_window` maps to about 1.
    """
    offsets = np.arange(1 - window, window) * 8 / max(pretrained_window - 1, 1)
    offsets = np.sign(offsets) * np.log2(1 + np.abs(offsets)) / 3
    return np.stack(np.meshgrid(offsets, offsets, indexing="ij"), axis=-1)


class CosineAttention(WindowAttention):
    """Swin V2's attention (arXiv 2111.09883): cosine similarity times a learned per-head scale."""

    def add_weights(self, arch: Architecture, stage: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        width = arch.stage_width(stage)
        self.qkv = linear(width, 3 * width, use_bias=False, dtype=dtype, rngs=rngs)
        self.proj = linear(width, width, dtype=dtype, rngs=rngs)
        self.q_bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.v_bias = nnx.Param(jnp.zeros(width, jnp.float32))
        self.logit_scale = nnx.Param(jnp.full(self.heads, math.log(10), jnp.float32))
        if self.has_relative_position:
            window = arch.get_pretrained_window(stage)
            self.position_mlp = ContinuousBias(self.heads, window, dtype=dtype, rngs=rngs)

    def project(self, tokens: jax.Array) -> jax.Array:
        qkv = self.qkv(tokens)
        q, k, v = einops.rearrange(
            upcast_to_float32(qkv), "... (qkv h d) -> qkv ... h d", qkv=3, h=self.heads
        )
        q += self.q_bias[...].reshape(self.heads, -1)
        v += self.v_bias[...].reshape(self.heads, -1)
        q = _l2_normalize(q) * self._compute_query_scale()[:, None]
        return jnp.stack([q, _l2_normalize(k), v], axis=-3).astype(qkv.dtype).reshape(qkv.shape)

    def table(self, size: int) -> jax.Array:
        return self.position_mlp(size)

    def get_fused_weights(self) -> dict[str, Any]:
        q_bias = self.q_bias[...]
        qkv_bias = jnp.concatenate([q_bias, jnp.zeros_like(q_bias), self.v_bias[...]])
        return {
            "qkv": {"kernel": self.qkv.kernel[...], "bias": qkv_bias},
            "proj": nnx.to_pure_dict(nnx.state(self.proj)),
            "query_scale": self._compute_query_scale(),
        }

    def _compute_query_scale(self) -> jax.Array:
        """Returns each head's L2 norm of the queries, (heads,)."""
        scale = jnp.exp(jnp.minimum(self.logit_scale[...], math.log(_MAX_LOGIT_SCALE)))
        # Cancels the division by sqrt(d) in `dot_product_attention`.
        return scale * math.sqrt(self.q_bias.shape[0] // self.heads)


def _l2_normalize(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(
        jnp.maximum(jnp.square(x).sum(axis=-1, keepdims=True), MIN_SQUARED_NORM)
    )


class SpatialMlp(nnx.Module):
    """SwinMLP's token mixer: each head multiplies a window's tokens by one learned matrix."""

    def __init__(
        self, arch: Architecture, stage: int, shifted: bool, *, dtype: np.dtype, rngs: nnx.Rngs
    ) -> None:
        self.heads = arch.heads[stage]
        self.window = arch.stage_window(stage)
        self.shifted = shifted
        self.mix = linear(self.window**2, self.heads * self.window**2, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, kernels: str = "plain") -> jax.Array:
        # A cyclic shift would need a mask, so top and left zero padding shifts the windows instead.
        shift = Windows.fit(x.shape[1], x.shape[2], self.window, self.shifted).shift
        padding = -shift % self.window
        x = jnp.pad(x, ((0, 0), (padding, 0), (padding, 0), (0, 0)))
        windows = Windows(x.shape[1], x.shape[2], self.window, shift=0)
        tokens = einops.rearrange(windows.partition(x), "b w t (h d) -> b w t h d", h=self.heads)
        kernel = einops.rearrange(self.mix.kernel[...], "t (h u) -> h t u", h=self.heads)
        output = jnp.einsum(
            "bwthd,htu->bwuhd",
            tokens,
            kernel.astype(x.dtype),
            precision=get_matmul_precision(x.dtype),
        )
        assert self.mix.bias is not None
        output += einops.rearrange(self.mix.bias[...], "(h u) -> u h 1", h=self.heads)
        output = einops.rearrange(output.astype(x.dtype), "b w u h d -> b w u (h d)")
        return windows.reverse(output)[:, padding:, padding:]


# Each takes the constructor arguments of `SpatialMlp`. It is called as `mixer(x, kernels)`, and
# returns a feature map of the shape of `x`, (batch, height, width, channels).
MIXERS: dict[str, Callable[..., Callable[[jax.Array, str], jax.Array]]] = {
    "attention": WindowAttention,
    "cosine": CosineAttention,
    "mlp": SpatialMlp,
}
