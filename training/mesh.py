"""The one-dimensional device mesh, its shardings, and transfers between host and devices."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from swin_jax.errors import UserError
from swin_jax.training import hosts


def create_mesh(batch_size: int = 0, accumulation: int = 1) -> Mesh:
    """Returns a mesh whose "data" axis spans all devices of all hosts.

    Raises:
        UserError: If `batch_size` is not a multiple of the device count times `accumulation`.
    """
    device_count = jax.device_count()
    if batch_size % (device_count * accumulation):
        divisor_text = f"{device_count} devices"
        if accumulation > 1:
            divisor_text += f" x {accumulation} microbatches"
        raise UserError(
            f"batch_size {batch_size} is not divisible by {divisor_text}:"
            f" use a multiple of {device_count * accumulation}"
        )
    return Mesh(np.array(jax.devices()), ("data",), axis_types=(AxisType.Auto,))


def bind_mesh(mesh: Mesh, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` to be traced with `mesh` as the abstract mesh, which kernels shard over."""

    @functools.wraps(function)
    def wrapper(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*args)

    return wrapper


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("data"))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def get_state_shardings(tree: Any, mesh: Mesh, fsdp: bool) -> Any:
    """Returns a sharding for each array in `tree`.

    Arrays are replicated by default. With `fsdp`, an array of two or more dimensions is sharded
    along its longest axis that is divisible by the mesh size.
    """

    def get_sharding(array: Any) -> NamedSharding:
        divisible_axes = [
            axis for axis, length in enumerate(array.shape) if length % mesh.size == 0
        ]
        if not fsdp or array.ndim < 2 or not divisible_axes:
            return get_replicated_sharding(mesh)
        longest_axis = max(divisible_axes, key=lambda axis: array.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * longest_axis, "data"))

    return jax.tree.map(get_sharding, tree)


def get_local_rows(mesh: Mesh, batch_size: int) -> list[int]:
    """Returns the sorted indices of the batch rows on this host's devices."""
    shard_indices = get_batch_sharding(mesh).addressable_devices_indices_map((batch_size,)).values()
    return sorted(row for index in shard_indices if index for row in range(batch_size)[index[0]])


def put_on_devices(tree: Any, mesh: Mesh, fsdp: bool = False) -> Any:
    """Transfers `tree`, of which every host has a complete copy, to the devices of `mesh`.

    Unlike `jax.device_put`, this does not compare the hosts' copies.
    """

    def put_array(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    tree = jax.tree.map(np.asarray, jax.device_get(tree))
    return jax.tree.map(put_array, tree, get_state_shardings(tree, mesh, fsdp))


def gather_to_primary(tree: Any) -> Any:
    """Returns `tree` with NumPy leaves on process 0 and None leaves on the others.

    All hosts must call this.
    """

    def gather_array(array: jax.Array) -> np.ndarray | None:
        if not (array.is_fully_addressable or array.is_fully_replicated):
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.array(array) if hosts.is_primary_process() else None

    return jax.tree.map(gather_array, tree)


def is_out_of_memory(error: jax.errors.JaxRuntimeError) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


@contextlib.contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Converts XLA's out-of-memory error to a UserError that lists the relevant flags."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "out of memory: lower --config.batch_size, or keep it with --config.accumulation,"
            f" --config.remat or --config.fsdp ({str(error).splitlines()[0]})"
        ) from error
