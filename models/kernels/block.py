"""The fused back end's entry points: a Swin block, window attention and layer norm."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from swin_jax.models.kernels import attention, branches, large_attention, norm
from swin_jax.models.kernels.branches import Weights
from swin_jax.models.kernels.scores import HEAD_DIM
from swin_jax.models.kernels.sharding import shard_map_batch
from swin_jax.models.windows import Windows


def can_fuse_norm(x: jax.Array) -> bool:
    """Returns whether the layer norm kernels support the dtype and channel count of `x`."""
    return x.dtype == jnp.bfloat16 and x.shape[-1] % 32 == 0 and x.shape[-1] <= norm.MAX_WIDTH


def can_fuse_attention(x: jax.Array, head_count: int, windows: Windows) -> bool:
    """Returns whether the attention kernels support the dtype, head size and window shape."""
    return (
        x.dtype == jnp.bfloat16
        and x.shape[-1] == head_count * HEAD_DIM
        and windows.size in (*attention.WINDOW_SIZES, *large_attention.WINDOW_SIZES)
        and windows.window_shape[0] == windows.window_shape[1]
    )


def can_fuse_block(x: jax.Array, hidden_width: int, head_count: int, windows: Windows) -> bool:
    """Returns whether `apply_block` supports this block, as it does every published V1 and V2."""
    return (
        can_fuse_norm(x) and can_fuse_attention(x, head_count, windows) and hidden_width % 64 == 0
    )


def apply_block(
    x: jax.Array,
    drop_path_scales: jax.Array | None,
    attention_weights: Weights,
    mlp_weights: Weights,
    windows: Windows,
    post_norm: bool,
) -> jax.Array:
    """Computes a `Block` with the fused kernels.

    Args:
        x: (batch, height, width, channels).
        drop_path_scales: (2, batch), for the attention and MLP branches. None disables drop path.
        attention_weights: The layers "norm", "qkv" and "proj", and the "bias" and "query_scale" of
            `scores.Operands`.
        mlp_weights: The layers "norm", "fc1" and "fc2".
        windows: The window geometry.
        post_norm: Whether the norms end the branches, instead of starting them.

    Returns:
        An array with the shape of `x`.
    """
    if drop_path_scales is None:
        scales = jnp.ones((len(x), 2), jnp.float32)
    else:
        scales = drop_path_scales.T.astype(jnp.float32)
    apply_to_shard = functools.partial(_apply_block_to_shard, windows, post_norm)
    return shard_map_batch(apply_to_shard, (attention_weights, mlp_weights), x, scales)


def apply_window_attention(
    project_qkv: Callable[[jax.Array], jax.Array], x: jax.Array, bias: jax.Array, windows: Windows
) -> jax.Array:
    """Computes fused window attention for a block that is otherwise not fused.

    Args:
        project_qkv: Maps (..., channels) to concatenated queries, keys and values.
        x: (batch, height, width, channels).
        bias: The position bias, (heads, query, key).
        windows: The window geometry.

    Returns:
        The input of the output projection, with the shape of `x`.
    """
    to_kernel_layout, from_kernel_layout = _get_layout_transforms(windows)
    qkv = project_qkv(to_kernel_layout(x))
    context = shard_map_batch(functools.partial(branches.apply_attention, windows), bias, qkv)
    return from_kernel_layout(context)


def apply_layer_norm(x: jax.Array, weights: Weights) -> jax.Array:
    """Computes `LayerNorm` over the last axis of `x`, with the "scale" and "bias" in `weights`."""

    def normalize_shard(weights: Weights, x: jax.Array) -> jax.Array:
        return branches.normalize_tokens(x.reshape(-1, x.shape[-1]), weights).reshape(x.shape)

    return shard_map_batch(normalize_shard, weights, x)


def _get_layout_transforms(
    windows: Windows,
) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array]]:
    """Returns functions that convert a feature map to and from the attention kernels' layout."""
    if windows.size in attention.WINDOW_SIZES:
        return windows.apply_cyclic_shift, windows.reverse_cyclic_shift
    return windows.partition, windows.reverse


def _apply_block_to_shard(
    windows: Windows, post_norm: bool, weights: Any, x: jax.Array, drop_path_scales: jax.Array
) -> jax.Array:
    to_kernel_layout, from_kernel_layout = _get_layout_transforms(windows)
    attention_weights, mlp_weights = weights

    def add_attention(x: jax.Array, valid_mask: jax.Array | None) -> jax.Array:
        scale = drop_path_scales[:, 0]
        tokens = x.reshape(-1, x.shape[-1])
        tokens = branches.add_attention(
            windows, post_norm, attention_weights, scale, valid_mask, tokens
        )
        return tokens.reshape(x.shape)

    def add_mlp(x: jax.Array) -> jax.Array:
        scale = drop_path_scales[:, 1]
        tokens = x.reshape(-1, x.shape[-1])
        return branches.add_mlp(post_norm, mlp_weights, scale, tokens).reshape(x.shape)

    if windows.padded_shape == (windows.height, windows.width):
        # Restoring the layout last lets XLA fuse the reverse shift with patch merging.
        x = add_attention(to_kernel_layout(x), valid_mask=None)
        return from_kernel_layout(add_mlp(x))
    valid_mask = None
    if not post_norm:
        valid_mask = to_kernel_layout(jnp.ones((*x.shape[:3], 1), jnp.float32)).reshape(-1)
    x = from_kernel_layout(add_attention(to_kernel_layout(x), valid_mask))
    return add_mlp(x)
