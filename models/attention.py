"""Multi-head self-attention inside windows: the paper's W-MSA and SW-MSA."""

import math
from collections.abc import Sequence
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from swin_jax.models.kernels import dispatch
from swin_jax.models.layers import linear, weight_init
from swin_jax.models.numerics import get_matmul_precision, upcast_to_float32
from swin_jax.models.ops.resampling import resize_position_table
from swin_jax.models.variants import Architecture
from swin_jax.models.windows import GlobalWindow, Windows, expand_position_bias


def dot_product_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, mask: np.ndarray | None
) -> jax.Array:
    """Returns softmax(q k^T / sqrt(d) + bias) v. The scores and softmax are at least float32.

    Args:
        q: Queries, (batch, windows, heads, tokens, d).
        k: Keys, of the same shape.
        v: Values, of the same shape.
        bias: (heads, query, key).
        mask: (windows, query, key), False where attention is masked out.
    """
    weights = _compute_softmax_weights(q, k, bias, mask).astype(v.dtype)
    return jnp.einsum("bwhqk,bwhkd->bwhqd", weights, v, precision=get_matmul_precision(v.dtype))


def _compute_softmax_weights(
    q: jax.Array, k: jax.Array, bias: jax.Array, mask: np.ndarray | None
) -> jax.Array:
    scores = _compute_scores(q, k)
    if mask is not None:
        # The official code adds -100, which fails to mask scores of that magnitude.
        scores = scores + np.where(mask[:, None], 0, -np.inf).astype(np.float32)
    return jax.nn.softmax(scores * q.shape[-1] ** -0.5 + bias)


class WindowAttention(nnx.Module):
    """Self-attention within each window of a (batch, height, width, channels) feature map.

    A subclass may override `add_weights`, `project` and `table`.
    """

    def __init__(
        self, arch: Architecture, stage: int, shifted: bool, *, dtype: np.dtype, rngs: nnx.Rngs
    ) -> None:
        self.heads = arch.heads[stage]
        self.window = arch.stage_window(stage)
        self.shifted = shifted
        self.is_global = arch.global_attention
        self.has_relative_position = arch.position in ("relative", "both")
        self.dense = arch.dense
        self.add_weights(arch, stage, dtype, rngs)

    def add_weights(self, arch: Architecture, stage: int, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        """Creates the projections `qkv` and `proj`, and the relative position bias table."""
        width = arch.stage_width(stage)
        self.qkv = linear(width, 3 * width, dtype=dtype, rngs=rngs)
        self.proj = linear(width, width, dtype=dtype, rngs=rngs)
        if self.has_relative_position:
            shape = (2 * self.window - 1) ** 2, self.heads
            self.bias_table = nnx.Param(weight_init(rngs.params(), shape, jnp.dtype("float32")))

    def __call__(self, x: jax.Array, kernels: str = "plain") -> jax.Array:
        """Returns a feature map of the shape of `x`, computed with the back end `kernels`."""
        windows = self.get_windows(x)
        bias = self.compute_position_bias(windows)
        if (output := dispatch.try_fused_attention(kernels, self, x, bias, windows)) is not None:
            return self.proj(output)
        mask = windows.mask() if windows.shift else None
        attention_fn = dispatch.select_attention_fn(kernels, dot_product_attention)
        output = attention_fn(*self._compute_qkv(windows.partition(x)), bias, mask)
        return self.proj(windows.reverse(einops.rearrange(output, "b w h t d -> b w t (h d)")))

    def compute_attention_weights(self, x: jax.Array) -> jax.Array:
        """Returns the softmax weights that `__call__` uses, (batch, windows, heads, query, key)."""
        windows = self.get_windows(x)
        q, k, _ = self._compute_qkv(windows.partition(x))
        mask = windows.mask() if windows.shift else None
        return _compute_softmax_weights(q, k, self.compute_position_bias(windows), mask)

    def get_windows(self, x: jax.Array) -> Windows:
        """Returns the window partition of the feature map `x`."""
        height, width = x.shape[1:3]
        if self.is_global:
            return GlobalWindow(height, width, max(height, width), shift=0)
        return Windows.fit(height, width, self.window, self.shifted, self.dense)

    def project(self, tokens: jax.Array) -> jax.Array:
        """Maps `tokens`, (..., channels), to concatenated queries, keys and values."""
        return self.qkv(tokens)

    def table(self, size: int) -> jax.Array:
        """Returns the position bias table, (offsets, heads), for a window of at least `size`."""
        side = 2 * max(size, self.window) - 1
        return resize_position_table(self.bias_table[...], (side, side))

    def compute_position_bias(self, windows: Windows) -> jax.Array:
        """Returns the bias of the scores, (heads, query, key)."""
        if self.has_relative_position:
            return expand_position_bias(self.table(windows.size), *windows.window_shape)
        token_count = math.prod(windows.window_shape)
        return jnp.zeros((self.heads, token_count, token_count), jnp.float32)

    def get_fused_weights(self) -> dict[str, Any]:
        """Returns the weights with which the fused kernels replace `project` and `proj`."""
        layers = {"qkv": self.qkv, "proj": self.proj}
        return nnx.to_pure_dict(nnx.state(layers)) | {"query_scale": None}

    def _compute_qkv(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        pattern = "b w t (qkv h d) -> qkv b w h t d"
        q, k, v = einops.rearrange(self.project(tokens), pattern, qkv=3, h=self.heads)
        return q, k, v


def _multiply_qk(q: jax.Array, k: jax.Array, output_dtype: np.dtype) -> jax.Array:
    precision = get_matmul_precision(q.dtype)
    return jnp.einsum(
        "...qd,...kd->...qk", q, k, precision=precision, preferred_element_type=output_dtype
    )


@jax.custom_jvp
def _compute_scores(q: jax.Array, k: jax.Array) -> jax.Array:
    return _multiply_qk(q, k, jnp.promote_types(q.dtype, jnp.float32))


@_compute_scores.defjvp
def _compute_scores_jvp(
    inputs: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[Any, Any]:
    """Keeps the two backward matmuls in the input dtype. Only the scores need float32."""
    q, k = inputs
    d_q, d_k = tangents
    scores = _compute_scores(q, k)
    d_scores = _multiply_qk(d_q, k, q.dtype) + _multiply_qk(q, d_k, q.dtype)
    return scores, upcast_to_float32(d_scores)
