"""The Swin backbone (arXiv 2103.14030). Feature maps are (batch, height, width, channels)."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from swin_jax.models.attention import WindowAttention
from swin_jax.models.kernels import dispatch
from swin_jax.models.layers import LayerNorm, Mlp, linear, pad_to_multiple, weight_init
from swin_jax.models.mixers import MIXERS, CosineAttention
from swin_jax.models.ops.resampling import resize_position_table
from swin_jax.models.variants import Architecture


class PatchEmbedding(nnx.Module):
    """Projects each patch to a token. Partial patches are padded if `dense`, else dropped."""

    def __init__(
        self, arch: Architecture, *, dtype: np.dtype, kernels: str = "plain", rngs: nnx.Rngs
    ) -> None:
        fan_in = 3 * arch.patch**2

        def initialize_uniform(key: jax.Array, shape: Sequence[int], dtype: np.dtype) -> jax.Array:
            # The official model leaves this layer at PyTorch's default for a convolution.
            return jax.random.uniform(key, shape, dtype, -(fan_in**-0.5), fan_in**-0.5)

        self.patch_size = arch.patch
        self.has_absolute_position = arch.position in ("absolute", "both")
        self.pads_input = arch.dense
        self.proj = linear(
            fan_in,
            arch.width,
            kernel_init=initialize_uniform,
            bias_init=initialize_uniform,
            dtype=dtype,
            rngs=rngs,
        )
        self.norm = LayerNorm(arch.width, kernels=kernels)
        if self.has_absolute_position:
            shape = arch.get_stage_resolution(0) ** 2, arch.width
            self.position = nnx.Param(weight_init(rngs.params(), shape, jnp.dtype("float32")))

    def __call__(self, images: jax.Array) -> jax.Array:
        """Maps normalised `images`, (batch, height, width, 3), to (batch, rows, columns, width)."""
        patch_size = self.patch_size
        if images.ndim != 4 or images.shape[3] != 3 or min(images.shape[1:3]) < patch_size:
            raise ValueError(
                f"images must be (batch, height, width, 3) and at least {patch_size} pixels a side,"
                f" not {images.shape}"
            )
        if not jnp.issubdtype(images.dtype, jnp.floating):
            raise ValueError(f"images must be normalised floats, not {images.dtype}")
        if self.pads_input:
            images = pad_to_multiple(images, patch_size)
        height, width = (side - side % patch_size for side in images.shape[1:3])
        patches = einops.rearrange(
            images[:, :height, :width],
            "b (h y) (w x) c -> b h w (y x c)",
            y=patch_size,
            x=patch_size,
        )
        x = self.norm(self.proj(patches))
        if self.has_absolute_position:
            position = resize_position_table(self.position[...], x.shape[1:3]).reshape(x.shape[1:])
            x = (x + position).astype(x.dtype)
        return x


class PatchMerging(nnx.Module):
    """Merges each 2x2 group of tokens, which halves the resolution and doubles the channels."""

    def __init__(
        self,
        width: int,
        post_norm: bool,
        *,
        dtype: np.dtype,
        kernels: str = "plain",
        rngs: nnx.Rngs,
    ) -> None:
        self.post_norm = post_norm
        self.norm = LayerNorm((2 if post_norm else 4) * width, kernels=kernels)
        self.reduction = linear(4 * width, 2 * width, use_bias=False, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = einops.rearrange(pad_to_multiple(x, 2), "b (h y) (w x) c -> b h w (x y c)", y=2, x=2)
        if self.post_norm:
            return self.norm(self.reduction(x))
        return self.reduction(self.norm(x))


class Block(nnx.Module):
    """A token mixer and an MLP, each in a residual branch with a layer norm."""

    def __init__(
        self,
        arch: Architecture,
        stage: int,
        shifted: bool,
        *,
        dtype: np.dtype,
        kernels: str = "plain",
        rngs: nnx.Rngs,
    ) -> None:
        width = arch.stage_width(stage)
        norm_scale = 0 if arch.post_norm else 1  # V2's blocks start as the identity
        self.post_norm = arch.post_norm
        self.kernels = kernels
        self.norm1 = LayerNorm(width, norm_scale, kernels=kernels)
        self.attention = MIXERS[arch.mixer](arch, stage, shifted, dtype=dtype, rngs=rngs)
        self.norm2 = LayerNorm(width, norm_scale, kernels=kernels)
        self.mlp = Mlp(width, int(width * arch.mlp_ratio), dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, drop_path_scales: jax.Array | None = None) -> jax.Array:
        """Transforms a feature map. `drop_path_scales`, (2, batch), scale the two branches."""
        if type(self.attention) in (WindowAttention, CosineAttention):  # a subclass may differ
            output = dispatch.try_fused_block(self.kernels, self, x, drop_path_scales)
            if output is not None:
                return output

        def apply_drop_path(branch: jax.Array, index: int) -> jax.Array:
            if drop_path_scales is None:
                return branch
            # In float32: bfloat16 would round 1 / keep rate by up to 0.4%.
            return (branch * drop_path_scales[index, :, None, None, None]).astype(branch.dtype)

        if self.post_norm:
            x = x + apply_drop_path(self.norm1(self.attention(x, self.kernels)), 0)
            return x + apply_drop_path(self.norm2(self.mlp(x)), 1)
        x = x + apply_drop_path(self.attention(self.norm1(x), self.kernels), 0)
        return x + apply_drop_path(self.mlp(self.norm2(x)), 1)


@functools.partial(jax.jit, static_argnums=3)  # so that blocks of one shape are traced once
def _apply_block(
    block: Block, x: jax.Array, drop_path_scales: jax.Array | None, remat: bool
) -> jax.Array:
    apply = jax.checkpoint(Block.__call__) if remat else Block.__call__
    return apply(block, x, drop_path_scales)


class Stage(nnx.Module):
    """Patch merging (after the first stage), then blocks that alternate W-MSA and SW-MSA."""

    def __init__(
        self,
        arch: Architecture,
        stage: int,
        *,
        dtype: np.dtype,
        kernels: str = "plain",
        rngs: nnx.Rngs,
    ) -> None:
        create_merge = functools.partial(PatchMerging, dtype=dtype, kernels=kernels, rngs=rngs)
        create_block = functools.partial(Block, dtype=dtype, kernels=kernels, rngs=rngs)
        self.merge = create_merge(arch.stage_width(stage - 1), arch.post_norm) if stage else None
        self.blocks = nnx.List(
            create_block(arch, stage, shifted=arch.shift and index % 2 == 1)
            for index in range(arch.depths[stage])
        )

    def __call__(
        self, x: jax.Array, drop_path_scales: jax.Array | None = None, remat: bool = False
    ) -> jax.Array:
        """Transforms a feature map. `drop_path_scales` is (blocks, 2, batch)."""
        if self.merge is not None:
            x = self.merge(x)
        for index, block in enumerate(self.blocks):
            block_scales = None if drop_path_scales is None else drop_path_scales[index]
            x = _apply_block(block, x, block_scales, remat)
        return x


def sample_drop_path_scales(
    key: jax.Array, max_rate: float, block_count: int, batch_size: int
) -> jax.Array:
    """Returns (block_count, 2, batch_size): 0 for a dropped branch, else 1 / its keep rate.

    The drop rate rises linearly from 0 to `max_rate`. If `key` has one key per image, an image's
    scales do not depend on the rest of the batch.
    """
    keep_rates = 1 - np.linspace(0, max_rate, block_count, dtype=np.float32)[:, None]
    is_single_key = key.ndim == (0 if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else 1)

    def sample_example(key: jax.Array) -> jax.Array:
        return jax.random.bernoulli(key, keep_rates, (block_count, 2)) / keep_rates

    keys = jax.random.split(key, batch_size) if is_single_key else key
    return jax.vmap(sample_example, out_axes=2)(keys)


class Backbone(nnx.Module):
    """The patch embedding and the stages.

    Attributes:
        embed: Maps images to tokens.
        stages: Each maps the previous stage's feature map to its own.
        feature_channels: The channels of each stage's feature map.
        feature_strides: The input pixels per token of each stage's feature map.
    """

    # Parameters and submodules with these names, at any depth, get no weight decay.
    no_weight_decay: ClassVar = ("bias_table", "position", "position_mlp", "logit_scale")

    def __init__(
        self, arch: Architecture, *, dtype: np.dtype, kernels: str = "plain", rngs: nnx.Rngs
    ) -> None:
        self.architecture = arch
        self.kernels = kernels
        self.feature_channels = tuple(map(arch.stage_width, arch.stages))
        self.feature_strides = tuple(arch.patch * 2**stage for stage in arch.stages)
        self.embed = PatchEmbedding(arch, dtype=dtype, kernels=kernels, rngs=rngs)
        self.stages = nnx.List(
            Stage(arch, stage, dtype=dtype, kernels=kernels, rngs=rngs) for stage in arch.stages
        )

    def __call__(
        self, images: jax.Array, key: jax.Array | None = None, remat: bool = False
    ) -> list[jax.Array]:
        """Returns `apply_stages` of the embedded `images`, (batch, height, width, 3)."""
        return self.apply_stages(self.embed(images), key, remat)

    def apply_stages(
        self, tokens: jax.Array, key: jax.Array | None = None, remat: bool = False
    ) -> list[jax.Array]:
        """Returns each stage's feature map, without a final norm.

        Args:
            tokens: The output of `embed`, (batch, rows, columns, width).
            key: A random key, or one per image, which enables stochastic depth.
            remat: Saves only each block's input for the backward pass, and recomputes the rest.
        """
        arch = self.architecture
        scales_by_stage: Sequence[jax.Array | None] = [None] * len(self.stages)
        if key is not None and arch.drop_path:
            scales = sample_drop_path_scales(key, arch.drop_path, sum(arch.depths), len(tokens))
            scales_by_stage = jnp.split(scales, np.cumsum(arch.depths[:-1], dtype=int))

        features = []
        for stage, stage_scales in zip(self.stages, scales_by_stage, strict=True):
            tokens = stage(tokens, stage_scales, remat)
            features.append(tokens)
        return features

    def get_layer_indices(self) -> dict[str, int]:
        """Returns each submodule's layer, by name: 0 for `embed`, and 1 more for each block.

        As in the official layer decay, a patch merging belongs to the block before it.
        """
        indices = {"embed": 0}
        layer_index = 0
        for stage, depth in enumerate(self.architecture.depths):
            indices[f"stages.{stage}.merge"] = layer_index
            for block in range(depth):
                layer_index += 1
                indices[f"stages.{stage}.blocks.{block}"] = layer_index
        return indices
