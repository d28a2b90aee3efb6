"""The architecture hyperparameters of a Swin model, and their values for the published variants."""

import dataclasses
import math
from typing import Self

POSITIONS = ("relative", "absolute", "both", "none")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The hyperparameters of a Swin backbone.

    Attributes:
        width: Channels of the first stage. Each later stage doubles them.
        depths: Blocks per stage.
        heads: Attention heads per stage.
        window: Window size, in tokens.
        patch: Patch size, in pixels.
        mlp_ratio: Hidden channels of the MLP divided by its input channels.
        drop_path: Stochastic depth rate of the last block.
        image_size: Limits each stage's window to its feature map size, and sets the size of the
            absolute position embedding.
        mixer: A key of `mixers.MIXERS`.
        post_norm: Whether the norm follows each residual branch, as in V2.
        pretrained_windows: Per-stage window sizes that normalize the offsets of V2's position bias.
        dense: Whether to pad the image to a multiple of `patch` and never reduce the window size.
        shift: Whether alternate blocks shift their windows (an ablation in the paper).
        position: The position encoding, one of `POSITIONS` (an ablation in the paper).
        global_attention: Whether one window covers the feature map (an ablation in the paper).
    """

    width: int
    depths: tuple[int, ...]
    heads: tuple[int, ...]
    window: int = 7
    patch: int = 4
    mlp_ratio: float = 4.0
    drop_path: float = 0.0
    image_size: int = 224
    mixer: str = "attention"
    post_norm: bool = False
    pretrained_windows: tuple[int, ...] = ()
    dense: bool = False
    shift: bool = True
    position: str = "relative"
    global_attention: bool = False

    def __post_init__(self) -> None:
        if not self.depths or len(self.depths) != len(self.heads):
            raise ValueError(
                f"depths {self.depths} and heads {self.heads} must each have one entry per stage"
            )
        if len(self.pretrained_windows) not in (0, len(self.depths)):
            raise ValueError(
                f"pretrained_windows {self.pretrained_windows} must be empty or have one entry"
                f" per stage ({len(self.depths)})"
            )
        if self.image_size < self.patch:
            raise ValueError(
                f"image_size {self.image_size} is less than one patch of {self.patch} pixels"
            )
        if self.width * self.mlp_ratio < 1:
            raise ValueError(
                f"mlp_ratio {self.mlp_ratio} leaves the MLP no channels at width {self.width}:"
                " width * mlp_ratio must be at least 1"
            )
        if self.position not in POSITIONS:
            raise ValueError(
                f"position must be one of {', '.join(POSITIONS)}, not {self.position!r}"
            )
        for stage, head_count in enumerate(self.heads):
            if self.stage_width(stage) % head_count:
                raise ValueError(
                    f"{head_count} heads do not divide width {self.stage_width(stage)}"
                    f" in stage {stage}"
                )

    @property
    def stages(self) -> range:
        """The stage indices."""
        return range(len(self.depths))

    def stage_width(self, stage: int) -> int:
        """Returns the channel count of `stage`."""
        return self.width * 2**stage

    def get_stage_resolution(self, stage: int) -> int:
        """Returns the side length of the feature map of `stage` at `image_size`."""
        return math.ceil(self.image_size // self.patch / 2**stage)

    def stage_window(self, stage: int) -> int:
        """Returns the window size of `stage` at `image_size`."""
        resolution = self.get_stage_resolution(stage)
        if self.global_attention:
            return resolution
        return self.window if self.dense else min(self.window, resolution)

    def get_pretrained_window(self, stage: int) -> int:
        """Returns `pretrained_windows[stage]`, or `stage_window(stage)` if that is unset or 0."""
        pretrained_window = self.pretrained_windows[stage] if self.pretrained_windows else 0
        return pretrained_window or self.stage_window(stage)

    def inherit_pretrained_windows(self, pretrained: "Architecture") -> Self:
        """Returns this architecture with `pretrained_windows` taken from `pretrained`.

        This is V2's window transfer: relative offsets keep the scale that they had in pretraining.
        Returns `self` for other mixers, or if the stage counts differ.
        """
        if self.mixer != "cosine" or self.stages != pretrained.stages:
            return self
        windows = tuple(map(pretrained.get_pretrained_window, self.stages))
        is_unchanged = windows == tuple(map(self.stage_window, self.stages))
        return dataclasses.replace(self, pretrained_windows=() if is_unchanged else windows)


_V1_ARCHITECTURES = {
    "t": Architecture(width=96, depths=(2, 2, 6, 2), heads=(3, 6, 12, 24)),
    "s": Architecture(width=96, depths=(2, 2, 18, 2), heads=(3, 6, 12, 24)),
    "b": Architecture(width=128, depths=(2, 2, 18, 2), heads=(4, 8, 16, 32)),
    "l": Architecture(width=192, depths=(2, 2, 18, 2), heads=(6, 12, 24, 48)),
}


def _create_v2_architecture(size: str) -> Architecture:
    window = 16 if size == "l" else 8
    return dataclasses.replace(
        _V1_ARCHITECTURES[size], window=window, image_size=256, mixer="cosine", post_norm=True
    )


def _create_mlp_t_architecture(head_dim: int) -> Architecture:
    heads = tuple(96 * 2**stage // head_dim for stage in range(4))
    return dataclasses.replace(
        _V1_ARCHITECTURES["t"], heads=heads, window=8, image_size=256, mixer="mlp"
    )


VARIANTS = {
    **{f"swin_{size}": architecture for size, architecture in _V1_ARCHITECTURES.items()},
    **{f"swin_v2_{size}": _create_v2_architecture(size) for size in _V1_ARCHITECTURES},
    **{f"swin_mlp_t_c{head_dim}": _create_mlp_t_architecture(head_dim) for head_dim in (6, 12, 24)},
    "swin_mlp_b": dataclasses.replace(_V1_ARCHITECTURES["b"], mixer="mlp"),
}
