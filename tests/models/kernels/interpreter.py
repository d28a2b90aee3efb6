"""Pallas's interpreter, which runs GPU kernels on the CPU, patched to support reshaped refs."""

import contextlib
import dataclasses
from unittest import mock

import numpy as np
from jax._src.pallas.mosaic.interpret import utils
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, race_detection_state, shared_memory
from jax._src.state.types import ReshapeTransform
from jax.experimental.pallas import mosaic_gpu as plgpu

from swin_jax.models.kernels import hopper

SharedMemory = shared_memory.GPUSharedMemory


@contextlib.contextmanager
def interpret_kernels():
    """Interprets kernels, and fails on a data race, an out-of-bounds read or a barrier misuse.

    Uninitialized memory contains NaN.

    Yields:
        A list to which the FLOP count of each tensor core matmul is appended.
    """

    @dataclasses.dataclass(frozen=True)
    class ReshapedAccess(utils.Access):
        """An access to a (rows, 8, channels) tile through a (tokens, channels) view."""

        is_transposed: bool = False

        @property
        def shape(self):
            rows, columns, channels = super().shape
            return (channels, rows * columns) if self.is_transposed else (rows * columns, channels)

    original_access = SharedMemory.access
    original_get = SharedMemory.get_buffer_content
    original_swap = SharedMemory.swap_buffer_content
    original_matmul = np.matmul
    # Records every assignment, because each kernel resets `races_found`.
    races_found = mock.PropertyMock()
    matmul_flops = []

    def create_access(memory, key, transforms):
        reshape_indices = [
            i for i, transform in enumerate(transforms) if isinstance(transform, ReshapeTransform)
        ]
        if not reshape_indices:
            return original_access(memory, key, transforms)
        (index,) = reshape_indices
        *slot, _, columns, _ = original_access(memory, key, transforms[:index]).range
        view_access = utils.to_access(transforms[index + 1 :], transforms[index].shape)
        tokens, channels = view_access.range
        rows = slice(tokens.start // 8, tokens.stop // 8, 1)
        is_transposed = view_access.permutation is not None
        return ReshapedAccess((*slot, rows, columns, channels), is_transposed=is_transposed)

    def reshape_result(access, value, *other_results):
        if isinstance(access, ReshapedAccess):
            value = value.reshape(-1, value.shape[-1])
            if access.is_transposed:
                value = value.T
        return value, *other_results

    def get_buffer_content(memory, key, access, *args, **kwargs):
        return reshape_result(access, *original_get(memory, key, access, *args, **kwargs))

    def swap_buffer_content(memory, key, access, value, *args, **kwargs):
        value = value.reshape(utils.Access.shape.fget(access))
        return reshape_result(access, *original_swap(memory, key, access, value, *args, **kwargs))

    def record_matmul(lhs, rhs, **options):
        matmul_flops.append(2 * lhs.size * rhs.shape[1])
        return original_matmul(lhs, rhs, **options)

    with (
        mock.patch.object(np, "matmul", record_matmul),
        # With one SM, each thread block runs several steps even on a small feature map.
        mock.patch.object(hopper, "SM_COUNT", 1),
        mock.patch.multiple(
            SharedMemory,
            access=create_access,
            get_buffer_content=get_buffer_content,
            swap_buffer_content=swap_buffer_content,
        ),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
        mock.patch.object(gpu_callbacks, "_validate_transforms"),
        mock.patch.object(
            race_detection_state.GPURaceDetectionState, "races_found", races_found, create=True
        ),
    ):
        yield matmul_flops
    assert mock.call(True) not in races_found.mock_calls, "a kernel has a data race: see the log"
