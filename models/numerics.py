"""Dtype and precision rules that the layers and the kernels share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

NORM_EPSILON = 1e-5
MIN_SQUARED_NORM = 1e-24  # of a query or key in cosine attention, as in PyTorch's `normalize`


def get_compute_capability(device: Any) -> float:
    """Returns an NVIDIA GPU's compute capability, such as 8.0 for an A100. Other devices give 0."""
    if device.platform != "gpu" or device.compute_capability.startswith("gfx"):  # "gfx" is AMD
        return 0
    return float(device.compute_capability)


def resolve_compute_dtype(name: str) -> np.dtype:
    """Returns the dtype `name`. "auto" is bfloat16 on devices with native support, else float32."""
    if name != "auto":
        return jnp.dtype(name)
    device = jax.local_devices()[0]
    capability = get_compute_capability(device)
    has_bfloat16 = capability >= 8 if capability else device.platform in ("tpu", "gpu")
    return jnp.dtype(jnp.bfloat16 if has_bfloat16 else jnp.float32)


def upcast_to_float32(x: jax.Array) -> jax.Array:
    """Casts `x` to float32, unless its dtype is already wider."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def get_matmul_precision(dtype: np.dtype) -> jax.lax.Precision | None:
    """Returns the precision that stops accelerators from rounding float32 operands."""
    return None if dtype == jnp.bfloat16 else jax.lax.Precision.HIGHEST
