"""Infers a model's architecture and head from the shapes in a state dict."""

import math
from collections.abc import Collection

import numpy as np

from swin_jax.errors import UserError, format_name_list
from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.heads.classifier import ClassifierSpec
from swin_jax.models.heads.rcnn import DetectorSpec
from swin_jax.models.heads.upernet import UperNetSpec
from swin_jax.models.variants import Architecture
from swin_jax.pretrained.formats.base import Tensors
from swin_jax.pretrained.formats.keys import (
    ABSOLUTE_POSITION,
    PATCH_KERNEL,
    KeyTable,
    get_attention_name,
)
from swin_jax.pretrained.metadata import CheckpointMetadata

OFFSET_TABLE = "relative_coords_table"
_MAX_STAGES = 8
# The suffix of a key that only this mixer has, and that parameter's name here.
_MIXER_PARAMETERS = {
    "attention": ("relative_position_bias_table", "bias_table"),
    "cosine": ("logit_scale", "logit_scale"),
    "mlp": ("spatial_mlp.weight", "mix.kernel"),
}


def infer_mixer(keys: Collection[str]) -> str | None:
    for mixer, (suffix, _) in _MIXER_PARAMETERS.items():
        if any(key.endswith(suffix) for key in keys):
            return mixer
    return None


def is_window_unknown(keys: Collection[str]) -> bool:
    """Whether the keys are those of a Swin V2 that was saved without its offset tables."""
    return infer_mixer(keys) == "cosine" and not any(key.endswith(OFFSET_TABLE) for key in keys)


def infer_depths(keys: Collection[str], table: KeyTable) -> tuple[int, ...]:
    """Counts each stage's blocks. After a gap in their indices, the last ones are unexpected."""
    depths = []
    for stage in range(_MAX_STAGES):
        prefix = table.get_blocks_prefix(stage)
        blocks = {key.removeprefix(prefix).split(".")[0] for key in keys if key.startswith(prefix)}
        if not blocks:
            break
        depths.append(len(blocks))
    return tuple(depths)


def infer_head(tensors: Tensors, table: KeyTable) -> tuple[HeadSpec, int]:
    """Returns the head and its number of classes, which is 0 for a classifier without its layer."""

    def count_rows(name: str, head: HeadSpec) -> int:
        if head.dense and type(head) not in table.head_modules:
            return 0
        tensor = tensors.get(table.get_key(f"head.{name}", head))
        return len(tensor) if tensor is not None and tensor.ndim else 0

    if width := count_rows("bottleneck.conv.kernel", UperNetSpec()):
        segmenter = UperNetSpec(width, count_rows("auxiliary.conv.kernel", UperNetSpec()))
        return segmenter, count_rows("classifier.kernel", segmenter)
    if width := count_rows("rpn.conv.kernel", DetectorSpec()):
        is_cascade = bool(count_rows("boxes.1.classifier.kernel", DetectorSpec(cascade=True)))
        has_masks = bool(count_rows("masks.0.enlarge.kernel", DetectorSpec(cascade=is_cascade)))
        detector = DetectorSpec(width, is_cascade, has_masks)
        return detector, max(count_rows("boxes.0.classifier.kernel", detector) - 1, 1)
    classifier = ClassifierSpec()
    return classifier, count_rows("kernel", classifier) or count_rows("bias", classifier)


def infer_architecture(
    tensors: Tensors, table: KeyTable, metadata: CheckpointMetadata, dense: bool, origin: str
) -> Architecture:
    """Takes from the tensors whatever `metadata` does not state. A V2 may need its window."""

    def get_shape(name: str, ndim: int) -> tuple[int, ...]:
        key = table.get_key(name)
        if key not in tensors or tensors[key].ndim != ndim or not tensors[key].size:
            problem = f"has the shape {tensors[key].shape}" if key in tensors else "is missing"
            raise UserError(f"{origin} is not a complete Swin: {key!r} {problem}")
        return tensors[key].shape

    depths = metadata.depths or infer_depths(tensors, table)
    stages = range(len(depths))
    width, _, patch_size, _ = get_shape(PATCH_KERNEL, 4)
    hidden_width, _ = get_shape("backbone.stages.0.blocks.0.mlp.fc1.kernel", 2)
    mixer = infer_mixer(tensors) or "attention"
    mixer_names = [get_attention_name(stage, _MIXER_PARAMETERS[mixer][1]) for stage in stages]
    shapes = [get_shape(name, 2 if mixer == "attention" else 3) for name in mixer_names]
    pretrained_windows = metadata.pretrained_windows
    if mixer == "attention":
        windows = [(math.isqrt(offsets) + 1) // 2 for offsets, _ in shapes]
        heads = [head_count for _, head_count in shapes]
    elif mixer == "mlp":
        windows = [math.isqrt(tokens) for _, tokens, _ in shapes]
        heads = [max(outputs // tokens, 1) for outputs, tokens, _ in shapes]
    else:
        heads = [shape[0] for shape in shapes]
        table_names = [get_attention_name(stage, OFFSET_TABLE) for stage in stages]
        if table.get_key(table_names[0]) in tensors:
            windows = [(get_shape(name, 4)[1] + 1) // 2 for name in table_names]
            offset_tables = (tensors[table.get_key(name)] for name in table_names)
            pretrained_windows = tuple(map(_infer_pretrained_window, offset_tables))
        elif metadata.window and metadata.image_size:
            windows = [metadata.window]
        else:
            raise UserError(
                f"{origin} is a Swin V2 whose tensors do not show its window: put its config.json"
                " beside it, or set model.window and image_size to those that it was trained with"
            )

    # Rounded up where the plain ratio times the width would be just below the hidden width.
    mlp_ratio = hidden_width / width
    if int(mlp_ratio * width) != hidden_width:
        mlp_ratio = math.nextafter(mlp_ratio, math.inf)
    try:
        architecture = Architecture(
            width,
            depths,
            tuple(heads),
            windows[0],
            patch_size,
            mlp_ratio,
            image_size=metadata.image_size
            or _infer_resolution(tensors, table, windows) * patch_size,
            mixer=mixer,
            post_norm=mixer == "cosine",
            pretrained_windows=pretrained_windows if any(pretrained_windows) else (),
            dense=dense,
            position="both" if table.get_key(ABSOLUTE_POSITION) in tensors else "relative",
        )
        return architecture.inherit_pretrained_windows(architecture)
    except ValueError as error:
        keys = format_name_list(map(table.get_key, (PATCH_KERNEL, *mixer_names)), 9)
        raise UserError(f"{origin}: {error}, by the shapes of {keys}") from error


def _infer_resolution(tensors: Tensors, table: KeyTable, windows: list[int]) -> int:
    """Returns the side of the first stage's feature map.

    A saved attention mask has one entry per window. Otherwise, a shrunk window covers its entire
    feature map, and so does the last stage's window in every published model.
    """
    mask = tensors.get(f"{table.get_blocks_prefix(0)}1.attn_mask")
    if mask is not None and mask.ndim == 3 and len(mask):
        return math.isqrt(len(mask)) * windows[0]
    return min(
        window * 2**stage
        for stage, window in enumerate(windows)
        if window < windows[0] or stage == len(windows) - 1
    )


def _infer_pretrained_window(offsets: np.ndarray) -> int:
    """Inverts `mixers.compute_log_offsets` for its longest offset."""
    longest_offset = offsets.shape[1] // 2
    scaled_offset = np.exp2(3 * float(offsets.max())) - 1
    return round(8 * longest_offset / scaled_offset) + 1 if scaled_offset > 0 else 0
