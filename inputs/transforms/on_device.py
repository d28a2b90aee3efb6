"""On-device preprocessing of uint8 batches: normalization, jitter, erasing, mixup and CutMix."""

from collections.abc import Mapping

import einops
import jax
import jax.numpy as jnp

from swin_jax.inputs.preprocessing import Preprocessing


def normalize_images(images: jax.Array, preprocessing: Preprocessing) -> jax.Array:
    """Normalizes (..., 3) `images` in [0, 255] with the mean and std of `preprocessing`.

    The result is float32, or float64 if `jax_enable_x64` is set.
    """
    mean = jnp.array(preprocessing.mean)
    std = jnp.array(preprocessing.std)
    return (images.astype(float) / 255 - mean) / std


def normalize_padded_images(
    images: jax.Array, sizes: jax.Array, preprocessing: Preprocessing
) -> jax.Array:
    """Normalizes `images` and sets their padding to zero.

    Args:
        images: (batch, height, width, 3), padded at the bottom and right.
        sizes: (batch, 2), the width and height of each image without padding.
        preprocessing: Provides the mean and std.
    """
    valid_mask = _create_box_mask(jnp.concatenate([jnp.zeros_like(sizes), sizes], axis=1), images)
    return jnp.where(valid_mask, normalize_images(images, preprocessing), 0)


def apply_color_jitter(images: jax.Array, jitter_parameters: jax.Array) -> jax.Array:
    """Returns `images` with adjusted brightness, contrast, saturation and hue, in [0, 255].

    Args:
        images: (batch, height, width, 3) with values in [0, 255].
        jitter_parameters: (batch, 5), sampled by `sample_color_jitter`: brightness offset, first
            contrast factor, saturation factor, hue shift as a fraction of 360°, and second contrast
            factor.
    """
    brightness, contrast_before, saturation, hue_shift, contrast_after = einops.rearrange(
        jitter_parameters, "batch parameter -> parameter batch 1 1 1"
    )
    rgb = ((images + brightness).clip(0, 255) * contrast_before).clip(0, 255)
    # Convert to HSV, with the hue in units of 60°.
    value = rgb.max(axis=-1, keepdims=True)
    chroma = value - rgb.min(axis=-1, keepdims=True)
    red, green, blue = jnp.split(rgb / jnp.maximum(chroma, 1e-3), 3, axis=-1)
    channel_max = jnp.maximum(jnp.maximum(red, green), blue)
    hue = jnp.where(
        red == channel_max,
        green - blue,
        jnp.where(green == channel_max, blue - red + 2, red - green + 4),
    )
    # Convert back to RGB.
    sector = (hue + 6 * hue_shift + jnp.array([5, 3, 1])) % 6
    offset = jnp.minimum(sector, 4 - sector).clip(0, 1) * jnp.minimum(chroma * saturation, value)
    return ((value - offset) * contrast_after).clip(0, 255)


def augment_batch(
    batch: Mapping[str, jax.Array], preprocessing: Preprocessing, num_classes: int, keys: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Normalizes a classification batch and applies random erasing, mixup and CutMix.

    Args:
        batch: "image" (batch, height, width, 3) and "label" (batch,). Optionally the parameters
            that `TrainTransform` sampled: "erase_box" and "mix_box" (batch, 4), and "mix_blend"
            (batch,).
        preprocessing: Provides the mean and std.
        num_classes: The number of classes.
        keys: One PRNG key per image, for the noise of random erasing.

    Returns:
        The images, and (batch, num_classes) target probabilities.
    """
    images = normalize_images(batch["image"], preprocessing)
    targets = jax.nn.one_hot(batch["label"], num_classes, dtype=images.dtype)
    if "erase_box" in batch:
        noise = jax.vmap(lambda key: jax.random.normal(key, images.shape[1:], images.dtype))(keys)
        images = jnp.where(_create_box_mask(batch["erase_box"], images), noise, images)
        # Without the barrier, XLA generates the noise twice: once for each operand of the mix.
        images = jax.lax.optimization_barrier(images)
    if "mix_box" in batch:
        box_mask = _create_box_mask(batch["mix_box"], images)
        pixel_weight = jnp.where(box_mask, 1, batch["mix_blend"][:, None, None, None])
        left, top, right, bottom = batch["mix_box"].T
        box_fraction = (right - left) * (bottom - top) / (images.shape[1] * images.shape[2])
        images = _mix_adjacent_rows(images, pixel_weight)
        targets = _mix_adjacent_rows(targets, (batch["mix_blend"] + box_fraction)[:, None])
    return images, targets


def _create_box_mask(boxes: jax.Array, images: jax.Array) -> jax.Array:
    """Returns a (batch, height, width, 1) mask that is True inside each image's box."""
    left, top, right, bottom = einops.rearrange(boxes, "batch edge -> edge batch 1 1 1")
    y = jnp.arange(images.shape[1])[:, None, None]
    x = jnp.arange(images.shape[2])[:, None]
    return (top <= y) & (y < bottom) & (left <= x) & (x < right)


def _mix_adjacent_rows(values: jax.Array, partner_weight: jax.Array) -> jax.Array:
    """Blends rows 0 and 1 of `values`, rows 2 and 3, and so on.

    Both rows of a pair are on the same device if the per-device batch size is even.
    """
    partners = values.reshape(-1, 2, *values.shape[1:])[:, ::-1].reshape(values.shape)
    return (1 - partner_weight) * values + partner_weight * partners
