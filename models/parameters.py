"""A model's parameters as one flat dictionary, with keys like "backbone.embed.proj.kernel"."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx, traverse_util

from swin_jax.errors import format_name_list
from swin_jax.models.heads.base import HeadSpec, SwinModel
from swin_jax.models.numerics import resolve_compute_dtype
from swin_jax.models.swin import Backbone
from swin_jax.models.variants import Architecture

Params = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class ParameterInfo:
    """What a model declares about one learned parameter.

    Attributes:
        shape: The parameter's shape.
        layers_from_head: 0 outside the backbone, 1 in its last block, and 1 more per block below.
        stage: The backbone stage, where the patch embedding counts as 0. None outside the backbone.
        is_head: Whether it is below the model's `head`.
        no_weight_decay: Whether it is in a layer norm or listed in a module's `no_weight_decay`.
    """

    shape: tuple[int, ...]
    layers_from_head: int
    stage: int | None
    is_head: bool
    no_weight_decay: bool


def split_model[Model: nnx.Module](model: Model) -> tuple[nnx.GraphDef[Model], Params]:
    """Returns the structure of `model`, and its parameters and batch statistics."""
    graph, state = nnx.split(model)
    flat_state = traverse_util.flatten_dict(nnx.to_pure_dict(state))
    return graph, {_join_path(path): value for path, value in flat_state.items()}


def merge_model[Model: nnx.Module](graph: nnx.GraphDef[Model], params: Mapping[str, Any]) -> Model:
    """Inverts `split_model`."""
    flat_state = {
        tuple(int(part) if part.isdigit() else part for part in name.split(".")): value
        for name, value in params.items()
    }
    return nnx.merge(graph, traverse_util.unflatten_dict(flat_state))


def get_batch_stats(model: nnx.Module) -> Params:
    """Returns the `nnx.BatchStat` variables, which are stored with the parameters."""
    variables = nnx.to_flat_state(nnx.state(model, nnx.BatchStat))
    return {_join_path(path): variable.get_value() for path, variable in variables}


def describe_parameters(model: SwinModel) -> dict[str, ParameterInfo]:
    """Returns the properties of each `nnx.Param` of `model`, which may be abstract."""
    modules = dict(nnx.iter_modules(model))
    layer_indices = model.backbone.get_layer_indices()
    layer_count = max(layer_indices.values()) + 1

    def is_exempt(path: tuple[Any, ...]) -> bool:
        ancestors = ((modules.get(path[:length]), path[length:]) for length in range(len(path)))
        return any(
            isinstance(module, nnx.LayerNorm)
            or not set(getattr(module, "no_weight_decay", ())).isdisjoint(relative_path)
            for module, relative_path in ancestors
        )

    infos = {}
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        layers_from_head, stage = 0, None
        if path[0] == "backbone":
            prefixes = (_join_path(path[1:stop]) for stop in range(2, len(path)))
            layer_name = next(prefix for prefix in prefixes if prefix in layer_indices)
            layers_from_head = layer_count - layer_indices[layer_name]
            stage = int(str(path[2])) if path[1] == "stages" else 0
        shape = jax.tree.leaves(variable)[0].shape
        infos[_join_path(path)] = ParameterInfo(
            shape, layers_from_head, stage, path[0] == "head", is_exempt(path)
        )
    return infos


def _join_path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def build_model(
    architecture: Architecture,
    head: HeadSpec,
    num_classes: int,
    *,
    dtype: np.dtype,
    kernels: str = "plain",
    rngs: nnx.Rngs,
) -> Any:
    """Returns a newly initialised backbone with `head` on top."""
    if head.dense:
        architecture = dataclasses.replace(architecture, dense=True)
    backbone = Backbone(architecture, dtype=dtype, kernels=kernels, rngs=rngs)
    return head.build_model(backbone, num_classes, dtype=dtype, rngs=rngs)


def create_abstract_model(
    architecture: Architecture,
    head: HeadSpec,
    num_classes: int,
    dtype: str = "auto",
    kernels: str = "plain",
) -> tuple[nnx.GraphDef[Any], Params]:
    """Returns `split_model` of a model whose parameters have shapes but no values."""
    return _trace_model(architecture, head, num_classes, resolve_compute_dtype(dtype), kernels)


@functools.lru_cache(maxsize=8)  # tracing takes a second, and loading weights needs it three times
def _trace_model(
    architecture: Architecture, head: HeadSpec, num_classes: int, dtype: np.dtype, kernels: str
) -> tuple[nnx.GraphDef[Any], Params]:
    build = functools.partial(build_model, architecture, head, num_classes)
    return split_model(
        nnx.eval_shape(lambda: build(dtype=dtype, kernels=kernels, rngs=nnx.Rngs(0)))
    )


def describe_mismatch(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> str:
    """Names the arrays that have the wrong shape, are missing or are unused. "" means a match."""
    common_keys = (key for key in expected if key in actual)
    mismatched_keys = [key for key in common_keys if actual[key].shape != expected[key].shape]
    problems = [
        f"{key!r} is {actual[key].shape}, not {expected[key].shape}" for key in mismatched_keys[:3]
    ]
    if missing_keys := expected.keys() - actual.keys():
        problems.append(f"missing {format_name_list(missing_keys)}")
    if unexpected_keys := actual.keys() - expected.keys():
        problems.append(f"unexpected {format_name_list(unexpected_keys)}")
    return "; ".join(problems)
