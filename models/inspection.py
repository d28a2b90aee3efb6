"""Model inspection: parameter and multiply-add counts, and attention maps."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

from swin_jax.models.attention import WindowAttention
from swin_jax.models.heads.classifier import Classifier

_TRACE_BATCH_SIZE = 2**30


class SummaryRow(NamedTuple):
    """The output shape and the cost of one part of a model, for one image."""

    name: str
    shape: tuple[int, ...]
    parameters: int
    multiply_adds: int


class Summary(list[SummaryRow]):
    """A list of rows that prints as a table."""

    @property
    def total(self) -> SummaryRow:
        """The sums over all rows, with the last row's shape."""
        _, shapes, parameters, multiply_adds = zip(*self, strict=True)
        return SummaryRow("total", shapes[-1], sum(parameters), sum(multiply_adds))

    def __repr__(self) -> str:
        rows = [("part", "output", "parameters", "multiply-adds")] + [
            (name, " x ".join(map(str, shape)), f"{parameters:,}", f"{multiply_adds:,}")
            for name, shape, parameters, multiply_adds in [*self, self.total]
        ]
        return "\n".join("{:<11}{:>18}{:>14}{:>20}".format(*row) for row in rows)


def summary(model: Classifier, size: tuple[int, int] | None = None) -> Summary:
    """Returns the cost of the embedding, of each stage and of the head for one image.

    Args:
        model: The classifier, which may be abstract.
        size: The image's (height, width). The default is a square of the model's `image_size`.
    """
    model = _copy_with_plain_kernels(model)
    backbone = model.backbone
    image_size = backbone.architecture.image_size
    height, width = size or (image_size, image_size)
    x = jax.ShapeDtypeStruct((height, width, 3), jnp.float32)
    layers: dict[str, Any] = {"embedding": backbone.embed}
    layers |= {f"stage {index + 1}": stage for index, stage in enumerate(backbone.stages)}
    rows = Summary()
    for name, layer in layers.items():
        x, multiply_adds = count_multiply_adds(type(layer).__call__, layer, x)
        rows.append(SummaryRow(name, x.shape, _count_parameters(layer), multiply_adds))
    x, multiply_adds = count_multiply_adds(type(model).forward_head, model, x)
    head_parameter_count = _count_parameters(model) - rows.total.parameters
    rows.append(SummaryRow("head", x.shape, head_parameter_count, multiply_adds))
    return rows


def _copy_with_plain_kernels[Module: nnx.Module](module: Module) -> Module:
    """Custom kernels do not expose their matmuls and attention weights to inspection."""
    copy = nnx.clone(module)
    copy.set_attributes(kernels="plain")
    return copy


def _count_parameters(module: nnx.Module) -> int:
    return sum(array.size for array in jax.tree.leaves(nnx.state(module, nnx.Param)))


def count_multiply_adds(
    function: Callable[..., jax.Array], module: Any, example: jax.ShapeDtypeStruct
) -> tuple[jax.ShapeDtypeStruct, int]:
    """Returns the per-example output type and multiply-adds of `function(module, batch)`.

    `example` has no batch axis. Only matmuls and convolutions are counted. The traced batch is very
    large, so that the per-example cost of batch-independent operations rounds to zero.
    """
    batch = jax.ShapeDtypeStruct((_TRACE_BATCH_SIZE, *example.shape), example.dtype)
    traced, output = jax.make_jaxpr(function, return_shape=True)(module, batch)
    multiply_adds = round(_count_jaxpr_multiply_adds(traced.jaxpr) / _TRACE_BATCH_SIZE)
    return jax.ShapeDtypeStruct(output.shape[1:], output.dtype), multiply_adds


def _count_jaxpr_multiply_adds(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name == "dot_general":
            contracted_axes = params["dimension_numbers"][0][1]
        elif equation.primitive.name == "conv_general_dilated":
            contracted_axes = params["dimension_numbers"].rhs_spec[1:]
        else:
            nested_count = sum(map(_count_jaxpr_multiply_adds, core.jaxprs_in_params(params)))
            total += nested_count * (params["length"] if equation.primitive.name == "scan" else 1)
            continue
        contracted_size = math.prod(equation.invars[1].aval.shape[axis] for axis in contracted_axes)
        total += contracted_size * math.prod(equation.outvars[0].aval.shape)
    return total


def attention_maps(model: Any, images: jax.Array, y: int, x: int) -> list[np.ndarray]:
    """Returns each block's attention weights for the query token that contains one pixel.

    Args:
        model: A model whose mixer is a `WindowAttention`.
        images: Normalised images, (batch, height, width, 3).
        y: The pixel's row.
        x: The pixel's column.

    Returns:
        One array per block, (batch, heads, rows, columns), at the resolution of the block's stage.
        Each head's weights sum to 1, minus the weight on padding tokens.
    """
    if not (0 <= y < images.shape[1] and 0 <= x < images.shape[2]):
        raise ValueError(f"pixel ({y}, {x}) is outside images of shape {images.shape}")
    if not isinstance(model.backbone.stages[0].blocks[0].attention, WindowAttention):
        raise ValueError(f"the mixer {model.backbone.architecture.mixer!r} has no attention")
    backbone = _copy_with_plain_kernels(model.backbone)
    return [np.asarray(weights) for weights in _compute_attention_maps(backbone, images, y, x)]


@jax.jit
def _compute_attention_maps(backbone: Any, images: jax.Array, y: int, x: int) -> list[jax.Array]:
    tokens = backbone.embed(images)
    weights_by_block = []
    for stage, stride in zip(backbone.stages, backbone.feature_strides, strict=True):
        if stage.merge is not None:
            tokens = stage.merge(tokens)
        height, width = tokens.shape[1:3]
        query_position = jnp.minimum(y // stride, height - 1), jnp.minimum(x // stride, width - 1)
        query_one_hot = jnp.zeros((1, height, width, 1)).at[0, *query_position].set(1)
        for block in stage.blocks:
            windows = block.attention.get_windows(tokens)
            weights = block.attention.compute_attention_weights(
                tokens if block.post_norm else block.norm1(tokens)
            )
            query_mask = windows.partition(query_one_hot)[0, ..., 0]
            weights = jnp.einsum("bwhqk,wq->bwkh", weights, query_mask, precision="highest")
            weights = windows.reverse(weights)
            weights_by_block.append(einops.rearrange(weights, "b y x h -> b h y x"))
            tokens = block(tokens)
    return weights_by_block
