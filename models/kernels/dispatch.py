"""Routes each operation to a back end. No layer imports a back end directly.

`kernels` is the back end that the model was constructed with: "plain", "cudnn" or "fused". A
`try_*` function returns None where the caller should run its plain implementation. The CPU
variants are selected by the ambient mesh instead, and compute what the plain operations do.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from swin_jax.models.kernels import cpu, cudnn
from swin_jax.models.kernels.sharding import shard_map_batch
from swin_jax.models.numerics import get_matmul_precision
from swin_jax.models.windows import Windows

ArrayFn = Callable[..., jax.Array]


def import_fused_kernels() -> ModuleType:
    """Imports the fused back end. A program that was compiled with it cannot run before that."""
    from swin_jax.models.kernels import block  # Pallas is slow to import

    return block


def get_backend_options(kernels: str) -> dict[str, bool]:
    """Returns the XLA options with which a model with this back end should be compiled."""
    # Nothing is left to fuse into XLA's Triton matmuls, which are slow to autotune.
    return {"xla_gpu_enable_triton_gemm": False} if kernels == "fused" else {}


def try_fused_layer_norm(kernels: str, norm: Any, x: jax.Array) -> jax.Array | None:
    """Applies the layer `norm` to `x`, (..., channels)."""
    if kernels != "fused" or not (fused := import_fused_kernels()).can_fuse_norm(x):
        return None
    return fused.apply_layer_norm(x, {"scale": norm.scale[...], "bias": norm.bias[...]})


def try_fused_attention(
    kernels: str, attention: Any, x: jax.Array, bias: jax.Array, windows: Windows
) -> jax.Array | None:
    """Applies a `WindowAttention`, without its output projection, to (batch, height, width, C)."""
    if kernels != "fused":
        return None
    fused = import_fused_kernels()
    if not fused.can_fuse_attention(x, attention.heads, windows):
        return None
    return fused.apply_window_attention(attention.project, x, bias, windows)


def try_fused_block(
    kernels: str, block: Any, x: jax.Array, drop_path_scales: jax.Array | None
) -> jax.Array | None:
    """Applies a `Block` with V1's or V2's attention to (batch, height, width, channels)."""
    if kernels != "fused":
        return None
    fused = import_fused_kernels()
    attention = block.attention
    windows = attention.get_windows(x)
    if not fused.can_fuse_block(x, block.mlp.fc1.out_features, attention.heads, windows):
        return None
    layers = nnx.to_pure_dict(nnx.state(block))
    bias = attention.compute_position_bias(windows)
    attention_weights = {"norm": layers["norm1"], "bias": bias, **attention.get_fused_weights()}
    mlp_weights = {"norm": layers["norm2"], **layers["mlp"]}
    return fused.apply_block(
        x, drop_path_scales, attention_weights, mlp_weights, windows, block.post_norm
    )


def select_attention_fn(kernels: str, plain_attention: ArrayFn) -> ArrayFn:
    """Returns the back end's equivalent of `models.attention.dot_product_attention`."""
    return cudnn.dot_product_attention if kernels == "cudnn" else plain_attention


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Multiplies `x`, (..., in), by `kernel`, (in, out)."""
    if cpu.is_cpu_mesh():
        return cpu.matmul(x, kernel)
    return jnp.dot(x, kernel, precision=get_matmul_precision(x.dtype))


def conv2d(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves `x`, NHWC, with a 1x1 or 3x3 `kernel`, HWIO. The size and dtype stay the same."""
    kernel = kernel.astype(x.dtype)
    if len(kernel) == 1:
        return matmul(x, kernel[0, 0])
    plain_conv = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_matmul_precision(x.dtype),
    )
    return cpu.conv2d(plain_conv, x, kernel) if cpu.is_cpu_mesh() else plain_conv(x, kernel)


def try_tiled_roi_align(
    features: jax.Array, y_weights: jax.Array, x_weights: jax.Array
) -> jax.Array | None:
    """Computes RoIAlign's two matmuls on only the tiles of `features` that each box overlaps."""
    if not cpu.is_cpu_mesh():
        return None
    return shard_map_batch(
        lambda _, *inputs: cpu.tiled_roi_align(*inputs), (), features, y_weights, x_weights
    )


def map_valid_boxes(function: ArrayFn, valid_mask: jax.Array, *inputs: jax.Array) -> jax.Array:
    """Returns `function(*inputs)`, all (batch, boxes, ...). Invalid boxes may be skipped."""
    if cpu.is_cpu_mesh():
        return cpu.map_valid_boxes(function, valid_mask, *inputs)
    return function(*inputs)
