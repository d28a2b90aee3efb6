"""Basic layers with the numerics and initialisation of the official PyTorch model."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.typing import Initializer

from swin_jax.models.kernels import dispatch
from swin_jax.models.numerics import NORM_EPSILON, upcast_to_float32


def create_scaled_initializer(sampler: Initializer, factor: float) -> Initializer:
    """Returns an initialiser of `factor` times the values that `sampler` gives.

    It slices a flat array of 4**n samples, because JAX compiles a sampler for every new shape.
    """

    def initialize_array(key: jax.Array, shape: Sequence[int], dtype: np.dtype) -> jax.Array:
        exponent = max(((math.prod(shape) - 1).bit_length() + 1) // 2, 7)
        return _scale_prefix(sampler(key, (4**exponent,), dtype), factor, tuple(shape))

    return initialize_array


def create_normal_initializer(stddev: float) -> Initializer:
    return create_scaled_initializer(jax.random.normal, stddev)


@functools.partial(jax.jit, static_argnums=2)
def _scale_prefix(values: jax.Array, factor: float, shape: tuple[int, ...]) -> jax.Array:
    return factor * values[: math.prod(shape)].reshape(shape)


# PyTorch's trunc_normal_(std=0.02) truncates at +-2, or 100 standard deviations: a plain normal.
weight_init = create_normal_initializer(0.02)


def pad_to_multiple(x: jax.Array, multiple: int) -> jax.Array:
    """Zero-pads the bottom and right of `x`, (batch, height, width, channels)."""
    return jnp.pad(x, [(0, 0), *((0, -side % multiple) for side in x.shape[1:3]), (0, 0)])


class Linear(nnx.Linear):
    """`nnx.Linear` with the back end's matmul, and a bias gradient that is summed in float32."""

    def __call__(self, inputs: jax.Array) -> jax.Array:  # type: ignore[override]
        y = dispatch.matmul(inputs.astype(self.dtype), self.kernel[...].astype(self.dtype))
        if self.bias is None:
            return y
        # Broadcast before the cast, so that the backward pass casts before it sums.
        return y + jnp.broadcast_to(self.bias[...], y.shape).astype(y.dtype)


def linear(inputs: int, outputs: int, *, dtype: np.dtype, **options: Any) -> Linear:
    """Returns a layer from `inputs` to `outputs` channels that computes in `dtype`.

    Its parameters are float32. `options` are those of `nnx.Linear`, and must include `rngs`.
    """
    options.setdefault("kernel_init", weight_init)
    return Linear(inputs, outputs, dtype=dtype, **options)


class LayerNorm(nnx.LayerNorm):
    """Normalises the last axis in at least float32, and returns the input's dtype."""

    def __init__(self, width: int, initial_scale: float = 1, *, kernels: str = "plain") -> None:
        super().__init__(
            width,
            epsilon=NORM_EPSILON,
            scale_init=nnx.initializers.constant(initial_scale),
            rngs=nnx.Rngs(0),  # its initialisers are constant, so it takes no key of the model's
        )
        self.kernels = kernels

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        if (output := dispatch.try_fused_layer_norm(self.kernels, self, x)) is not None:
            return output
        # Flax's own order of operations rounds differently, which would change a seed's losses.
        assert self.scale is not None
        assert self.bias is not None
        centred = upcast_to_float32(x) - upcast_to_float32(x).mean(axis=-1, keepdims=True)
        variance = jnp.square(centred).mean(axis=-1, keepdims=True)
        normalised = centred * jax.lax.rsqrt(variance + self.epsilon)
        return (normalised * self.scale[...] + self.bias[...]).astype(x.dtype)


@jax.custom_jvp
def gelu(x: jax.Array) -> jax.Array:
    """Exact GELU through erf, as in PyTorch. `jax.nn.gelu` uses erfc, which is slower."""
    return (upcast_to_float32(x) * _compute_normal_cdf(upcast_to_float32(x))).astype(x.dtype)


@gelu.defjvp
def _compute_gelu_jvp(
    inputs: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Saves one array for the backward pass, where automatic differentiation saves three."""
    x = upcast_to_float32(*inputs)
    # Evaluated at -x: XLA would write an erf that is shared with `gelu` to memory.
    derivative = 1 - _compute_normal_cdf(-x) + x * jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5
    return gelu(*inputs), derivative.astype(inputs[0].dtype) * tangents[0]


def _compute_normal_cdf(x: jax.Array) -> jax.Array:
    return 0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)


class Mlp(nnx.Module):
    """Two linear layers with GELU between them."""

    def __init__(self, width: int, hidden_width: int, *, dtype: np.dtype, rngs: nnx.Rngs) -> None:
        self.fc1 = linear(width, hidden_width, dtype=dtype, rngs=rngs)
        self.fc2 = linear(hidden_width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(gelu(self.fc1(x)))
