"""Applies a function to each device's shard of a batch, where XLA cannot partition the function."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def shard_map_batch[Output](function: Callable[..., Output], weights: Any, *batches: Any) -> Output:
    """Returns `function(weights, *batches)`, with axis 0 of `batches` sharded over the active mesh.

    `weights` is replicated. Its gradient is the only value that devices communicate.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1 or mesh.manual_axes:
        return function(weights, *batches)
    batch_spec = PartitionSpec(mesh.axis_names)
    in_specs = (PartitionSpec(), *[batch_spec] * len(batches))
    sharded = jax.shard_map(function, in_specs=in_specs, out_specs=batch_spec, check_vma=False)
    return sharded(weights, *batches)


def map_examples[Output](function: Callable[..., Output], shared: Any, *batches: Any) -> Output:
    """Returns `function(shared, *example)` for each example, with no communication between devices.

    Under `vmap` alone, XLA all-gathers the operand of `top_k`, and all-reduces the predicate of
    a `while_loop` in each iteration. `function` must not close over traced arrays.
    """
    return shard_map_batch(jax.vmap(function, (None, *[0] * len(batches))), shared, *batches)
