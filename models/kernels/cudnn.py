"""Window attention through cuDNN, for NVIDIA GPUs that the fused kernels do not support."""

import einops
import jax
import jax.numpy as jnp
import numpy as np

from swin_jax.models.kernels.sharding import shard_map_batch

_MASK_VALUE = -(2.0**41)  # as in JAX's cuDNN wrapper: cuDNN mishandles larger magnitudes
_MAX_BATCH_SIZE = 65_535  # with a larger batch, cuDNN compiles but fails to launch


def dot_product_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array, mask: np.ndarray | None
) -> jax.Array:
    """Computes `models.attention.dot_product_attention`, with `bias` rounded to the dtype of `q`.

    Args:
        q: (batch, windows, heads, tokens, head_dim).
        k: Same shape as `q`.
        v: Same shape as `q`.
        bias: (heads, query, key).
        mask: (windows, query, key), False for masked pairs, or None.

    Returns:
        An array with the shape of `q`.
    """
    window_count, head_count, token_count = q.shape[1:4]
    padding = (0, -token_count % 64)

    def attend_shard(bias: jax.Array, *qkv: jax.Array) -> jax.Array:
        layout = "(b w) t h d"
        # cuDNN computes a bias gradient only if the bias is the same for the entire batch, so a
        # per-window mask requires merging the window axis into the head axis.
        if mask is not None or len(qkv[0]) * window_count > _MAX_BATCH_SIZE:
            allowed = np.ones((window_count, 1, 1, 1), bool) if mask is None else mask[:, None]
            bias = jnp.where(allowed, bias, _MASK_VALUE).reshape(-1, token_count, token_count)
            layout = "b t (w h) d"
        bias = jnp.pad(bias, ((0, 0), (0, 0), padding), constant_values=_MASK_VALUE)
        bias = jnp.pad(bias, ((0, 0), padding, (0, 0))).astype(qkv[0].dtype)
        qkv = tuple(einops.rearrange(x, f"b w h t d -> {layout}") for x in qkv)
        q, k, v = (jnp.pad(x, ((0, 0), padding, (0, 0), (0, 0))) for x in qkv)
        context = jax.nn.dot_product_attention(q, k, v, bias[None], implementation="cudnn")
        return einops.rearrange(
            context[:, :token_count], f"{layout} -> b w h t d", w=window_count, h=head_count
        )

    return shard_map_batch(attend_shard, bias, q, k, v)
