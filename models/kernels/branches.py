"""The residual branches of a block, built from the fused kernels, with custom VJPs.

Feature maps are flattened to (tokens, channels). In a pre-norm branch, the drop-path scale
multiplies the input of the last layer, and in a post-norm branch the output of the norm. In both
positions the multiplication adds no cost.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from swin_jax.models.kernels import attention, large_attention, mlp, norm
from swin_jax.models.kernels.matmul import add_projection
from swin_jax.models.kernels.scores import Operands, apply_linear
from swin_jax.models.windows import Windows

Weights = dict[str, Any]


def _define_vjp(backward: Callable[..., Any], static_arg_count: int = 0) -> Callable[..., Any]:
    """Returns a decorator that makes a `jax.custom_vjp` function with the rule `backward`.

    The decorated function takes the keyword `training` and returns `(output, residuals)`. The
    residuals are used only if `training`. Its first `static_arg_count` arguments are not traced.
    """

    def decorator(forward: Callable[..., Any]) -> Any:
        function = jax.custom_vjp(
            lambda *inputs: forward(*inputs, training=False)[0],
            nondiff_argnums=range(static_arg_count),
        )
        function.defvjp(lambda *inputs: forward(*inputs, training=True), backward)
        return function

    return decorator


def _cast_kernel(layer: Weights) -> jax.Array:
    return layer["kernel"].astype(jnp.bfloat16)


def _compute_kernel_gradient(inputs: jax.Array, d_outputs: jax.Array) -> jax.Array:
    return jnp.einsum("ti,to->io", inputs, d_outputs, preferred_element_type=jnp.float32)


def _repeat_per_token(image_values: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.repeat(image_values, len(tokens) // len(image_values))


def _normalize_tokens_backward(residuals: Any, d_out: jax.Array) -> Any:
    x, scale = residuals
    d_x, d_scale, d_bias = norm.run_backward(x, scale, d_out)
    return d_x, {"scale": d_scale, "bias": d_bias}


@_define_vjp(_normalize_tokens_backward)
def normalize_tokens(x: jax.Array, weights: Weights, *, training: bool) -> Any:
    """Computes the layer norm of `x`."""
    return norm.run_forward(x, **weights), (x, weights["scale"])


def _select_attention_kernels(windows: Windows) -> ModuleType:
    return attention if windows.size in attention.WINDOW_SIZES else large_attention


def _apply_attention_backward(windows: Windows, residuals: Any, d_out: jax.Array) -> Any:
    d_context = d_out.reshape(-1, d_out.shape[-1])
    gradients = _select_attention_kernels(windows).run_backward(*residuals, windows, d_context)
    return gradients.bias, gradients.qkv.reshape(*d_out.shape[:-1], -1)


@_define_vjp(_apply_attention_backward, static_arg_count=1)
def apply_attention(windows: Windows, bias: jax.Array, qkv: jax.Array, *, training: bool) -> Any:
    """Computes attention on `qkv`, (batch, ..., 3 * width), in the kernels' layout."""
    operands = Operands(bias, jnp.ones(len(qkv), jnp.float32))
    context, saved = _select_attention_kernels(windows).run_forward(
        qkv.reshape(-1, qkv.shape[-1]), None, operands, windows, training
    )
    return context.reshape(*qkv.shape[:-1], -1), (saved, operands)


def _add_attention_backward(
    windows: Windows, post_norm: bool, residuals: Any, d_out: jax.Array
) -> Any:
    weights, operands, token_scale, valid_mask, inputs, norm_inputs, saved, context = residuals
    norm_scale = weights["norm"]["scale"]
    d_branch = d_out
    if post_norm:
        d_branch, *sums = norm.run_backward(
            norm_inputs, norm_scale, d_out, token_scale, is_post_norm=True
        )
    d_context = d_branch @ _cast_kernel(weights["proj"]).T
    gradients = _select_attention_kernels(windows).run_backward(saved, operands, windows, d_context)
    d_inputs = gradients.qkv @ _cast_kernel(weights["qkv"]).T
    if post_norm:
        d_x = d_out + d_inputs
    else:
        d_x, *sums = norm.run_backward(
            norm_inputs, norm_scale, d_inputs, valid_mask, d_out, token_scale
        )
    d_norm_scale, d_norm_bias, d_proj_bias = sums
    # Each softmax row sums to 1, so the value bias reaches the output projection unchanged, and a
    # key bias has no effect on the output. Cosine attention has none.
    d_v_bias = (weights["proj"]["kernel"] * d_proj_bias).sum(axis=1)
    d_qkv_bias = jnp.concatenate([gradients.query_bias, jnp.zeros_like(d_v_bias), d_v_bias])
    d_weights = {
        "norm": {"scale": d_norm_scale, "bias": d_norm_bias},
        "qkv": {"kernel": _compute_kernel_gradient(inputs, gradients.qkv), "bias": d_qkv_bias},
        "proj": {"kernel": _compute_kernel_gradient(context, d_branch), "bias": d_proj_bias},
        "bias": gradients.bias,
        "query_scale": gradients.query_scale,
    }
    return d_weights, None, None, d_x


@_define_vjp(_add_attention_backward, static_arg_count=2)
def add_attention(
    windows: Windows,
    post_norm: bool,
    weights: Weights,
    drop_path_scale: jax.Array,
    valid_mask: jax.Array | None,
    x: jax.Array,
    *,
    training: bool,
) -> Any:
    """Computes `x + drop_path_scale * proj(attention(x))`, with the norm first or last.

    `valid_mask`, (tokens,), is 0 for padding tokens. They are zeroed after a pre-norm, because the
    plain block pads after its norm.
    """
    token_scale = _repeat_per_token(drop_path_scale, x)
    context_scale = jnp.ones_like(drop_path_scale) if post_norm else drop_path_scale
    operands = Operands(weights["bias"], context_scale, weights["query_scale"])
    inputs = x if post_norm else norm.run_forward(x, **weights["norm"], row_scale=valid_mask)
    context, saved = _select_attention_kernels(windows).run_forward(
        inputs, weights["qkv"], operands, windows, training
    )
    proj = weights["proj"]
    if post_norm:
        norm_inputs = apply_linear(context, proj)
        out = norm.run_forward(norm_inputs, **weights["norm"], row_scale=token_scale, residual=x)
    else:
        norm_inputs = x
        out = add_projection(x, context, _cast_kernel(proj), proj["bias"], token_scale)
    return out, (weights, operands, token_scale, valid_mask, inputs, norm_inputs, saved, context)


def _add_mlp_backward(post_norm: bool, residuals: Any, d_out: jax.Array) -> Any:
    weights, token_scale, x, intermediate, *hidden_residuals = residuals
    norm_scale = weights["norm"]["scale"]
    inputs = x if post_norm else intermediate
    d_branch = d_out
    if post_norm:
        d_branch, *sums = norm.run_backward(
            intermediate, norm_scale, d_out, token_scale, is_post_norm=True
        )
    if hidden_residuals:
        hidden, gelu_derivative = hidden_residuals
        d_preactivation, d_fc1_bias = mlp.compute_hidden_gradients(
            d_branch, _cast_kernel(weights["fc2"]), gelu_derivative
        )
        d_fc1_kernel = _compute_kernel_gradient(inputs, d_preactivation)
        d_fc2_kernel = _compute_kernel_gradient(hidden, d_branch)
        d_inputs = d_preactivation @ _cast_kernel(weights["fc1"]).T
    else:
        hidden_scale = jnp.ones_like(token_scale) if post_norm else token_scale
        d_inputs, d_fc1_kernel, d_fc1_bias, d_fc2_kernel = mlp.run_backward(
            inputs, hidden_scale, weights, d_branch
        )
    if post_norm:
        d_x = d_out + d_inputs
    else:
        d_x, *sums = norm.run_backward(x, norm_scale, d_inputs, None, d_out, token_scale)
    d_norm_scale, d_norm_bias, d_fc2_bias = sums
    d_weights = {
        "norm": {"scale": d_norm_scale, "bias": d_norm_bias},
        "fc1": {"kernel": d_fc1_kernel, "bias": d_fc1_bias},
        "fc2": {"kernel": d_fc2_kernel, "bias": d_fc2_bias},
    }
    return d_weights, None, d_x


@_define_vjp(_add_mlp_backward, static_arg_count=1)
def add_mlp(
    post_norm: bool, weights: Weights, drop_path_scale: jax.Array, x: jax.Array, *, training: bool
) -> Any:
    """Computes `x + drop_path_scale * mlp(x)`, with the norm first or last."""
    token_scale = _repeat_per_token(drop_path_scale, x)
    if x.shape[1] <= (mlp.MAX_BACKWARD_WIDTH if training else mlp.MAX_FORWARD_WIDTH):
        out, intermediate = mlp.run_forward(x, token_scale, weights, post_norm, training)
        return out, (weights, token_scale, x, intermediate)
    fc1 = weights["fc1"]
    fc2 = weights["fc2"]
    if post_norm:
        hidden_residuals = mlp.compute_hidden(x, jnp.ones_like(token_scale), fc1, training)
        intermediate = apply_linear(hidden_residuals[0], fc2)
        out = norm.run_forward(intermediate, **weights["norm"], row_scale=token_scale, residual=x)
    else:
        intermediate = norm.run_forward(x, **weights["norm"])
        hidden_residuals = mlp.compute_hidden(intermediate, token_scale, fc1, training)
        out = add_projection(x, hidden_residuals[0], _cast_kernel(fc2), fc2["bias"], token_scale)
    return out, (weights, token_scale, x, intermediate, *hidden_residuals)
