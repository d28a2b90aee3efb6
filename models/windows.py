"""Window geometry: shifted window partitioning, attention masks and relative position indices."""

import dataclasses
import math

import einops
import jax
import jax.numpy as jnp
import numpy as np

_FEATURE_MAP_LAYOUT = "batch (rows y) (columns x) channels"
_WINDOW_LAYOUT = "batch (rows columns) (y x) channels"
_PARTITION_PATTERN = f"{_FEATURE_MAP_LAYOUT} -> {_WINDOW_LAYOUT}"
_REVERSE_PATTERN = f"{_WINDOW_LAYOUT} -> {_FEATURE_MAP_LAYOUT}"


@dataclasses.dataclass(frozen=True)
class Windows:
    """Square windows of `size` over a `height` x `width` feature map, shifted by `shift` tokens."""

    height: int
    width: int
    size: int
    shift: int

    @classmethod
    def fit(
        cls, height: int, width: int, size: int, shifted: bool, dense: bool = False
    ) -> "Windows":
        """Returns the windows for a `height` x `width` feature map.

        If `shifted`, the shift is `size // 2`. Unless `dense`, a window that covers the shorter
        side of the feature map is reduced to that side and is not shifted.
        """
        if min(height, width) <= size and not dense:
            return cls(height, width, min(height, width), shift=0)
        return cls(height, width, size, shift=size // 2 if shifted else 0)

    @property
    def window_shape(self) -> tuple[int, int]:
        """The (height, width) of one window."""
        return self.size, self.size

    @property
    def padded_shape(self) -> tuple[int, int]:
        """The (height, width) of the feature map, padded to a multiple of `window_shape`."""
        window_height, window_width = self.window_shape
        return self.height + -self.height % window_height, self.width + -self.width % window_width

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The number of rows and columns of windows."""
        padded_height, padded_width = self.padded_shape
        window_height, window_width = self.window_shape
        return padded_height // window_height, padded_width // window_width

    def apply_cyclic_shift(self, x: jax.Array) -> jax.Array:
        """Pads `x`, (batch, height, width, channels), to `padded_shape` and rolls it by `-shift`.

        The windows then tile the result from its top left corner.
        """
        height, width = self.padded_shape
        x = jnp.pad(x, ((0, 0), (0, height - self.height), (0, width - self.width), (0, 0)))
        return _roll_feature_map(x, -self.shift)

    def reverse_cyclic_shift(self, x: jax.Array) -> jax.Array:
        """Inverts `apply_cyclic_shift`."""
        return _roll_feature_map(x, self.shift)[:, : self.height, : self.width]

    def partition(self, x: jax.Array) -> jax.Array:
        """Shifts `x`, (batch, height, width, C), and splits it into (batch, windows, tokens, C)."""
        rows, columns = self.grid_shape
        x = self.apply_cyclic_shift(x)
        return einops.rearrange(x, _PARTITION_PATTERN, rows=rows, columns=columns)

    def reverse(self, x: jax.Array) -> jax.Array:
        """Inverts `partition`."""
        x = einops.rearrange(x, _REVERSE_PATTERN, rows=self.grid_shape[0], y=self.window_shape[0])
        return self.reverse_cyclic_shift(x)

    def compute_region_ids(self) -> np.ndarray:
        """Returns each token's region after the cyclic shift, (windows, tokens).

        Bit 1 is set if the token's row wrapped around, and bit 0 if its column did.
        """
        row_wrapped, column_wrapped = (
            np.arange(length) >= length - self.shift for length in self.padded_shape
        )
        region_ids = (2 * row_wrapped[:, None] + column_wrapped[None, :])[None, :, :, None]
        region_ids = einops.rearrange(region_ids, _PARTITION_PATTERN, y=self.size, x=self.size)
        return region_ids[0, :, :, 0]

    def mask(self) -> np.ndarray:
        """Returns the attention mask, (windows, query, key).

        It is False for tokens that the cyclic shift brought together from opposite edges.
        """
        region_ids = self.compute_region_ids()
        return region_ids[:, :, None] == region_ids[:, None, :]


class GlobalWindow(Windows):
    """One window that covers the feature map, for global attention. `size` is its longer side."""

    @property
    def window_shape(self) -> tuple[int, int]:
        return self.height, self.width


def _roll_feature_map(x: jax.Array, shift: int) -> jax.Array:
    """Returns `jnp.roll(x, shift, (1, 2))`, written so that its gradient is also a roll.

    The gradient of `jnp.roll` pads both slices to the full size and adds them.
    """
    if not shift:
        return x
    for axis in (1, 2):
        x = jnp.concatenate(jnp.split(x, [-shift % x.shape[axis]], axis)[::-1], axis)
    return x


def get_relative_position_index(size: int, table_window: int) -> np.ndarray:
    """Returns the bias table row of each (query, key) pair in a `size` x `size` window.

    The table has `(2 * table_window - 1) ** 2` rows, for windows up to `table_window`.
    """
    y, x = np.divmod(np.arange(size * size), size)
    dy, dx = (coords[:, None] - coords[None, :] + table_window - 1 for coords in (y, x))
    return dy * (2 * table_window - 1) + dx


def expand_position_bias(table: jax.Array, height: int, width: int) -> jax.Array:
    """Expands `table`, (offsets, heads), to (heads, query, key) for a `height` x `width` window.

    The result equals `table.T[:, get_relative_position_index(...)]` but uses no gather. The
    gradient of a gather is a scatter, which is slow on a TPU and nondeterministic on a GPU.
    """
    offset_count = math.isqrt(len(table))

    def expand_axis(values: jax.Array, size: int) -> jax.Array:
        """Expands (..., offset) to the Toeplitz matrix (..., key, query)."""
        batch_shape = values.shape[:-1]
        center = offset_count // 2
        # Tile with period `offset_count + 1` and reshape to rows of `offset_count`, so that each
        # row is the previous row shifted right by one element.
        values = jnp.pad(values, [(0, 0)] * len(batch_shape) + [(0, 1)])
        tiled = jnp.tile(values, size)[..., : size * offset_count]
        return tiled.reshape(*batch_shape, size, offset_count)[..., center : center + size]

    bias = expand_axis(table.T.reshape(-1, offset_count, offset_count), width)
    bias = expand_axis(einops.rearrange(bias, "heads dy kx qx -> heads kx qx dy"), height)
    return einops.rearrange(bias, "heads kx qx ky qy -> heads (qy qx) (ky kx)")
