"""The registry of checkpoint formats. Each library has one module, for both directions."""

import dataclasses
import tempfile
from pathlib import Path

from swin_jax import storage
from swin_jax.errors import UserError, format_name_list
from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.variants import Architecture
from swin_jax.pretrained import metadata
from swin_jax.pretrained.files import read_tensors
from swin_jax.pretrained.formats.base import Checkpoint, Format, ModelFiles
from swin_jax.pretrained.formats.mmdetection import MmdetectionFormat
from swin_jax.pretrained.formats.official import OfficialFormat
from swin_jax.pretrained.formats.pytorch import PyTorchFormat
from swin_jax.pretrained.formats.timm import TimmFormat
from swin_jax.pretrained.formats.torchvision import TorchvisionFormat
from swin_jax.pretrained.formats.transformers import TransformersFormat
from swin_jax.pretrained.metadata import CheckpointMetadata
from swin_jax.pretrained.weights import Weights

# On import, a later entry wins a tie: an official model without a head matches timm's keys too.
FORMATS: dict[str, Format] = {
    "timm": TimmFormat(),
    "official": OfficialFormat(),
    "torchvision": TorchvisionFormat(),
    "transformers": TransformersFormat(),
    "mmdetection": MmdetectionFormat(),
}


def get_format(name: str) -> Format:
    if name not in FORMATS:
        raise UserError(f"unknown format {name!r}: choose one of {', '.join(FORMATS)}")
    return FORMATS[name]


def import_weights(
    files: ModelFiles, origin: str, window: int | None = None, image_size: int | None = None
) -> Weights:
    """Reads `files` with the format that best matches their keys."""
    checkpoint_metadata = _read_metadata(files, origin)  # before a download of the weights
    path = files.get_weights_path()
    tensors = read_tensors(path)
    scores = {name: format.match_keys(tensors) for name, format in reversed(FORMATS.items())}
    best_name = max(scores, key=scores.__getitem__)
    if not scores[best_name]:
        raise UserError(
            f"{origin} is not a Swin in the format of {', '.join(FORMATS)}:"
            f" its keys are {format_name_list(tensors)}"
        )
    checkpoint = Checkpoint(origin, path, tensors, checkpoint_metadata, window, image_size)
    return FORMATS[best_name].import_weights(checkpoint)


def export_weights(
    weights: Weights, format_name: str, output: Path, overwrite: bool = False
) -> str:
    """Writes the export to `output`, and returns the code that loads it."""
    architecture, head, _ = weights.get_spec()
    if weights.task != head.task and isinstance(FORMATS.get(format_name), PyTorchFormat):
        raise UserError(
            f"{weights.origin} is for the task {weights.task}, but {format_name} would load it as"
            f" a {head.task} model"
        )
    if message := find_export_error(format_name, architecture, head):
        raise UserError(message)
    loading_code = FORMATS[format_name].generate_loading_code(weights, str(output))
    files = FORMATS[format_name].create_files(weights, loading_code)
    if not overwrite:
        storage.check_no_overwrite(output, files)
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=output) as staging_directory:
        for name, content in files.items():
            if isinstance(content, str):
                Path(staging_directory, name).write_text(content, encoding="utf-8")
            else:
                content(Path(staging_directory, name))
        storage.fsync_paths(*Path(staging_directory).iterdir())
        for name in files:
            Path(staging_directory, name).rename(output / name)
    return loading_code


def list_supporting_formats(architecture: Architecture, head: HeadSpec) -> list[str]:
    """Returns the formats whose library has this model at some image size."""
    return [
        name for name, f in FORMATS.items() if not f.find_unsupported_feature(architecture, head)
    ]


def list_exact_formats(architecture: Architecture, head: HeadSpec) -> list[str]:
    """Returns the formats whose library computes this model at its image size."""
    names = list_supporting_formats(architecture, head)
    return [name for name in names if not FORMATS[name].find_size_mismatch(architecture, head)]


def explain_no_exact_format(architecture: Architecture, head: HeadSpec) -> str:
    """Returns why no format can export this model, or "" if one can."""
    if list_exact_formats(architecture, head):
        return ""
    if names := list_supporting_formats(architecture, head):
        return find_export_error(names[0], architecture, head)
    reasons = (format.find_unsupported_feature(architecture, head) for format in FORMATS.values())
    return "; ".join(dict.fromkeys(reasons))


def find_export_error(format_name: str, architecture: Architecture, head: HeadSpec) -> str:
    """Returns why an export is rejected and what to do instead, or ""."""
    format = get_format(format_name)
    exact_names = list_exact_formats(architecture, head)
    if reason := format.find_unsupported_feature(architecture, head):
        alternatives = exact_names or list_supporting_formats(architecture, head)
        return f"{reason}: use --format={' or '.join(alternatives)}" if alternatives else reason
    if not (reason := format.find_size_mismatch(architecture, head)):
        return ""
    size = architecture.image_size
    suggestion = f"use --format={' or '.join(exact_names)}"
    if not exact_names:
        period = architecture.window * architecture.patch * 2 ** (len(architecture.depths) - 1)
        exact_sizes = (
            other
            for other in range(architecture.patch, size + period + 1)
            if not format.find_size_mismatch(
                dataclasses.replace(architecture, image_size=other), head
            )
        )
        suggestion = "no format is exact at this size"
        if nearest := min(exact_sizes, key=lambda other: abs(other - size), default=None):
            suggestion += f"; {format_name} is at image_size {nearest}"
    return (
        f"a {format_name} export at {size} px would compute something else ({reason}): {suggestion}"
    )


def _read_metadata(files: ModelFiles, origin: str) -> CheckpointMetadata:
    """A config.json may be in one library's style while the tensors are in another's."""
    if (path := files.find_sidecar("config.json")) is None:
        return CheckpointMetadata()
    config = metadata.read_json_object(path)
    try:
        parsed = (f.parse_config(config, files, origin) for f in reversed(FORMATS.values()))
        result = metadata.add_extra_fields(next(filter(None, parsed), CheckpointMetadata()), config)
        result.check_values()
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"cannot use the config files of {origin}: {type(error).__name__}: {error}"
        ) from error
    return result
