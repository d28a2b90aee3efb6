"""Peak FLOP/s of TPUs and GPUs."""

import jax
import jax.numpy as jnp
import numpy as np

# Dense bfloat16 TFLOP/s of one JAX device, by `device_kind`. A chip of v2, v3, 7, 7x or 8i is two
# devices. The figures are Google's, or for v2, v4 lite, 7 and 8 those of jax/_src/tpu_info.py.
_TPU_TERAFLOPS = {
    "TPU v2": 23, "TPU v3": 61.5, "TPU v4": 275, "TPU v4 lite": 137,
    "TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459, "TPU v5p": 459,
    "TPU v6 lite": 918, "TPU v6e": 918, "TPU7": 1155, "TPU7x": 1153.5,
    "TPU8i": 550.5, "TPU8t": 996.1,
}  # fmt: skip
# NVIDIA's figures, by a substring of `device_kind`. The first match applies.
_GPU_TERAFLOPS = {
    "A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989,
    "B200": 2250,
}  # fmt: skip


def get_device_teraflops(device_kind: str) -> float | None:
    """Returns one device's peak bfloat16 TFLOP/s, or None for an unknown `device_kind`."""
    gpu_matches = (teraflops for name, teraflops in _GPU_TERAFLOPS.items() if name in device_kind)
    return _TPU_TERAFLOPS.get(device_kind) or next(gpu_matches, None)


def get_peak_flops(dtype: np.dtype) -> float | None:
    """Returns the FLOP/s of all devices together, or None for an unknown device or `dtype`."""
    teraflops = get_device_teraflops(jax.devices()[0].device_kind)
    return teraflops * 1e12 * jax.device_count() if teraflops and dtype == jnp.bfloat16 else None
