"""Selects the number of microbatches per step from the memory that the compiled step needs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.stages import Compiled

from swin_jax.errors import UserError
from swin_jax.training import hosts
from swin_jax.training.mesh import is_out_of_memory

# The remaining memory is reserved for prefetched batches and allocator fragmentation.
_USABLE_FRACTION = 0.92


class Selection(NamedTuple):
    accumulation: int
    compiled_step: Compiled


def get_memory_limit() -> int | None:
    """Returns the bytes that JAX may allocate on the smallest device, or None on CPUs.

    Every host must call this.
    """
    memory_stats = (device.memory_stats() or {} for device in jax.local_devices())
    local_limit = min(entry.get("bytes_limit", 0) for entry in memory_stats)
    return min(hosts.all_gather_json(local_limit)) or None


def list_candidates(batch_size: int, device_count: int, mixes_pairs: bool) -> list[int]:
    """Returns, in ascending order, each microbatch count that divides the per-device batch size.

    With `mixes_pairs` (Mixup or CutMix), the microbatch size must also be even.
    """
    device_batch_size = batch_size // device_count
    return [
        microbatch_count
        for microbatch_count in range(1, device_batch_size + 1)
        if device_batch_size % microbatch_count == 0
        and not (mixes_pairs and batch_size // microbatch_count % 2)
    ]


def get_required_bytes(compiled_step: Compiled) -> tuple[int, int]:
    """Returns one device's persistent bytes (state, batch and code) and its temporary bytes."""
    memory = compiled_step.memory_analysis()
    assert memory is not None
    new_output_bytes = memory.output_size_in_bytes - memory.alias_size_in_bytes
    code_bytes = memory.generated_code_size_in_bytes
    return memory.argument_size_in_bytes + new_output_bytes + code_bytes, memory.temp_size_in_bytes


def select_accumulation(
    compile_step: Callable[[int], Compiled], candidates: Sequence[int], memory_limit: int | None
) -> Selection:
    """Returns the first of `candidates` whose step fits in `memory_limit` bytes on every host.

    Temporary memory shrinks at most in proportion to the microbatch, so one compilation that
    does not fit rules out the next candidates without compiling them.

    Args:
        compile_step: Compiles the training step for a microbatch count.
        candidates: Microbatch counts in ascending order.
        memory_limit: Bytes per device, or None to select the first candidate.
    """
    if memory_limit is None:
        return Selection(candidates[0], compile_step(candidates[0]))
    usable_bytes = _USABLE_FRACTION * memory_limit
    lower_bound = 0.0
    for microbatch_count in candidates:
        if microbatch_count < lower_bound:
            continue
        try:
            compiled_step = compile_step(microbatch_count)
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):  # XLA's TPU compiler and GPU autotuner raise this
                raise
            compiled_step = None
        requirements = hosts.all_gather_json(compiled_step and get_required_bytes(compiled_step))
        if compiled_step is None or None in requirements:
            continue
        persistent_bytes, temporary_bytes = max(requirements, key=sum)
        if persistent_bytes + temporary_bytes <= usable_bytes:
            return Selection(microbatch_count, compiled_step)
        lower_bound = microbatch_count * temporary_bytes / max(usable_bytes - persistent_bytes, 1)
    raise UserError(
        f"out of memory: the training step does not fit in {memory_limit / 1e9:.1f} GB per device"
        f" even with accumulation={candidates[-1]}. Use --config.remat, --config.fsdp on several"
        " devices, or a smaller model or --config.image_size"
    )
