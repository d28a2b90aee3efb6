"""Runs main.py on a CPU that is mocked as a Hopper GPU, with the fused kernels interpreted."""

import sys

from interpreter import interpret_kernels
from jax.experimental.pallas import mosaic_gpu as plgpu

from swin_jax import main
from swin_jax.models.kernels import selection, trial

original_compute_errors = trial.compute_relative_errors


def compute_errors_on_one_image(kernels, architecture, stage, shape, shifted):
    """Enables the thread-local interpret mode, because kernel validation runs in its own thread."""
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        return original_compute_errors(kernels, architecture, stage, (1, *shape[1:]), shifted)


trial.compute_relative_errors = compute_errors_on_one_image
if any(argument.endswith("killed") for argument in sys.argv):
    trial._validate_kernels = lambda *_: ""  # the uninterrupted run validates the same kernels
selection.get_compute_capability = lambda device: 9
with interpret_kernels() as matmul_flops:
    exit_code = main.main()
print(f"Interpreted {len(matmul_flops)} tensor core matmuls")
sys.exit(exit_code)
