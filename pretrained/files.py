"""Locates a model's files, locally or on the Hugging Face Hub, and reads its tensors."""

import re
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from swin_jax.errors import UserError, format_name_list
from swin_jax.logging_setup import get_logger
from swin_jax.pretrained import pth

logger = get_logger(__name__)

SIZE_NAMES = {"t": "tiny", "s": "small", "b": "base", "l": "large"}
_GEOMETRY_224 = "patch4_window7_224"
_GEOMETRY_384 = "patch4_window12_384"

# Maps each short name to timm's Hub repository for the official weights.
SHORT_NAMES = {
    f"swin_{size_code}{suffix}": f"timm/swin_{SIZE_NAMES[size_code]}_{geometry}.{tag}"
    for size_codes, suffix, geometry, tag in [
        ("tsb", "", _GEOMETRY_224, "ms_in1k"),
        ("l", "", _GEOMETRY_224, "ms_in22k_ft_in1k"),  # Swin-L was always pretrained on 22k
        ("b", "_384", _GEOMETRY_384, "ms_in1k"),
        ("l", "_384", _GEOMETRY_384, "ms_in22k_ft_in1k"),
        ("tsbl", "_22k", _GEOMETRY_224, "ms_in22k"),
        ("bl", "_22k_384", _GEOMETRY_384, "ms_in22k"),
        ("tsbl", "_22k_to_1k", _GEOMETRY_224, "ms_in22k_ft_in1k"),
        ("bl", "_22k_to_1k_384", _GEOMETRY_384, "ms_in22k_ft_in1k"),
    ]
    for size_code in size_codes
} | {
    f"swin_v2_{size_code}{suffix}": f"timm/swinv2_{SIZE_NAMES[size_code]}_window{geometry}.{tag}"
    for size_codes, suffix, geometry, tag in [
        ("tsb", "", "8_256", "ms_in1k"),
        ("tsb", "_w16", "16_256", "ms_in1k"),
        ("l", "", "12to16_192to256", "ms_in22k_ft_in1k"),
        ("bl", "_22k", "12_192", "ms_in22k"),
        ("bl", "_22k_to_1k", "12to16_192to256", "ms_in22k_ft_in1k"),
        ("bl", "_22k_to_1k_384", "12to24_192to384", "ms_in22k_ft_in1k"),
    ]
    for size_code in size_codes
}

# A config.json applies to a weights file that has one of these names or is alone in its directory.
_STANDARD_FILE_NAMES = ("model.safetensors", "pytorch_model.bin", "model.pth")
_WEIGHTS_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pth.tar")


class LocalModelFiles:
    """The files of a local model, given its weights file or the directory that contains it."""

    def __init__(self, path: Path) -> None:
        directory = path if path.is_dir() else path.parent
        weights_files = [
            file for file in directory.glob("[!.]*") if file.name.endswith(_WEIGHTS_SUFFIXES)
        ]
        if path.is_dir():
            standard_files = [
                path / name for name in _STANDARD_FILE_NAMES if path / name in weights_files
            ]
            candidates = standard_files[:1] or weights_files
            if not candidates:
                raise UserError(f"{path} contains no weights file and no training run")
            if len(candidates) > 1:
                file_names = format_name_list(file.name for file in candidates)
                raise UserError(
                    f"{path} contains several weights files ({file_names}): specify one"
                )
            (path,) = candidates
        self._path = path
        self._is_only_weights_file = weights_files == [path]

    def find_sidecar(self, name: str) -> Path | None:
        """Returns the metadata file `name`, if it exists and applies to the weights file."""
        path = self._path.with_name(name)
        if not path.is_file():
            return None
        if self._path.name in _STANDARD_FILE_NAMES:
            return path
        if b"{" not in path.read_bytes()[:8]:  # the official trainer's config.json is YAML
            return None
        if not self._is_only_weights_file:
            logger.info(f"Not using {path}: it may describe another weights file in its directory")
            return None
        return path

    def get_weights_path(self) -> Path:
        return self._path


class HubModelFiles:
    """The files of a model on the Hugging Face Hub, downloaded once to the Hub's default cache."""

    def __init__(self, repository: str) -> None:
        self._repository = repository

    def find_sidecar(self, name: str) -> Path | None:
        return self._download_file(name)

    def get_weights_path(self) -> Path:
        return self._download_file(*_STANDARD_FILE_NAMES[:2], required=True) or Path()

    def _download_file(self, *names: str, required: bool = False) -> Path | None:
        """Returns the first of `names` that downloads, or None if an optional file is absent."""
        from huggingface_hub import errors, hf_hub_download  # slow to import

        failures: list[Exception] = []
        for name in names:
            try:
                return Path(hf_hub_download(self._repository, name))
            except Exception as error:  # the HTTP client's errors have no narrower base class
                failures.append(error)
        # Only a not-found response skips an optional file: a network error must not change results.
        if not required and isinstance(failures[0], errors.RemoteEntryNotFoundError):
            return None
        reason = (str(failures[0]).strip() or repr(failures[0])).splitlines()[0]
        raise UserError(
            f"{self._repository!r} is not a local file or directory, and downloading its"
            f" {names[0]} from Hugging Face failed: {reason}"
        )


def find_model_files(source: str) -> LocalModelFiles | HubModelFiles:
    """Resolves `source` as a short name, a local path or a Hub repository id, in that order."""
    path = Path(source).expanduser()
    if source in SHORT_NAMES:
        return HubModelFiles(SHORT_NAMES[source])
    if path.exists():
        return LocalModelFiles(path)
    repository = source.removeprefix("hf-hub:")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository) and not source.endswith(_WEIGHTS_SUFFIXES):
        return HubModelFiles(repository)
    raise UserError(
        f"no weights at {source!r}: specify a file, a directory, a workdir, a Hugging Face id"
        " (OWNER/MODEL) or a short name such as swin_t (see docs/weights.md)"
    )


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of a safetensors file or a PyTorch checkpoint, by key."""
    with path.open("rb") as file:
        header = file.read(9)
    if header.startswith(b"version h"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    if path.suffix != ".safetensors":
        return pth.read_state_dict(path)
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is corrupt, truncated or not a safetensors file ({error})"
        ) from error


def read_labels(path: Path) -> tuple[str, ...]:
    """Returns the class names stored in the weights file, or () if it has none."""
    return () if path.suffix == ".safetensors" else pth.read_labels(path)
