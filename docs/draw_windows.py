"""Draws windows.png from the model's window partition and mask: `python docs/draw_windows.py`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from swin_jax.models.windows import Windows

FEATURE_MAP_SIZE = 8
WINDOW_SIZE = 4


def compute_group_ids(windows: Windows) -> np.ndarray:
    """Returns IDs of shape (1, height, width, 1). Tokens with equal IDs attend to one another."""
    region_ids = windows.compute_region_ids()
    sparse_ids = 4 * np.arange(len(region_ids))[:, None] + region_ids
    group_ids = np.unique(sparse_ids, return_inverse=True)[1].reshape(sparse_ids.shape)
    return np.asarray(windows.reverse(group_ids[None, :, :, None]))


def main() -> None:
    regular_windows = Windows.fit(FEATURE_MAP_SIZE, FEATURE_MAP_SIZE, WINDOW_SIZE, shifted=False)
    shifted_windows = Windows.fit(FEATURE_MAP_SIZE, FEATURE_MAP_SIZE, WINDOW_SIZE, shifted=True)
    group_ids_by_title = {
        "1. Windows": compute_group_ids(regular_windows),
        "2. Shifted windows": compute_group_ids(shifted_windows),
        "3. Rolled into whole windows": shifted_windows.apply_cyclic_shift(
            compute_group_ids(shifted_windows)
        ),
    }
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    *group_axes, mask_axes = figure.subplots(1, 4)
    for axes, (title, group_ids) in zip(group_axes, group_ids_by_title.items(), strict=True):
        axes.imshow(
            group_ids[0, ..., 0],
            cmap="Set3",
            vmin=0,
            vmax=12,
            extent=(0, FEATURE_MAP_SIZE, FEATURE_MAP_SIZE, 0),
        )
        for draw_lines in (axes.hlines, axes.vlines):
            draw_lines(range(FEATURE_MAP_SIZE), 0, FEATURE_MAP_SIZE, "white", linewidth=0.7)
            if axes is not group_axes[1]:
                draw_lines(range(0, FEATURE_MAP_SIZE, WINDOW_SIZE), 0, FEATURE_MAP_SIZE, "black")
        axes.set(title=title, xticks=[], yticks=[])
    mask_axes.imshow(shifted_windows.mask()[-1], cmap="Blues", vmax=1.3)
    mask_axes.set(
        title="4. The last window's mask", xlabel="Key", ylabel="Query", xticks=[], yticks=[]
    )
    figure.savefig(Path(__file__).with_name("windows.png"), dpi=100)


if __name__ == "__main__":
    main()
