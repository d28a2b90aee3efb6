"""The interface of a checkpoint format."""

import abc
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from swin_jax.models.heads.base import HeadSpec
from swin_jax.models.variants import Architecture
from swin_jax.pretrained.files import HubModelFiles, LocalModelFiles
from swin_jax.pretrained.metadata import CheckpointMetadata
from swin_jax.pretrained.weights import Weights

Tensors = dict[str, np.ndarray]
ModelFiles = LocalModelFiles | HubModelFiles
# A file's text, or a function that writes it to the given path.
FileContent = str | Callable[[Path], Any]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A weights file that has been read.

    Attributes:
        origin: Names it in messages.
        assumed_window: The caller's window, for a Swin V2 whose files do not state theirs.
        assumed_image_size: Likewise.
    """

    origin: str
    path: Path
    tensors: Tensors
    metadata: CheckpointMetadata
    assumed_window: int | None = None
    assumed_image_size: int | None = None


class Format(abc.ABC):
    """An entry of `FORMATS`. One that only exports needs just the two abstract methods."""

    def parse_config(
        self, config: dict[str, Any], files: ModelFiles, origin: str
    ) -> CheckpointMetadata | None:
        """Returns what a config.json states, or None if it is not in this library's style."""
        return None

    def match_keys(self, tensors: Tensors) -> int:
        """Returns 0 if the keys are not this format's. The highest score imports the file.

        The built-in formats score up to 3.
        """
        return 0

    def import_weights(self, checkpoint: Checkpoint) -> Weights:
        """Converts a checkpoint for which `match_keys` scored highest."""
        raise NotImplementedError

    def find_unsupported_feature(self, architecture: Architecture, head: HeadSpec) -> str:
        """Returns why the library has no such model at any image size, or ""."""
        return ""

    def find_size_mismatch(self, architecture: Architecture, head: HeadSpec) -> str:
        """Returns why the library would compute something else at this image size, or ""."""
        return ""

    @abc.abstractmethod
    def generate_loading_code(self, weights: Weights, directory: str) -> str:
        """Returns a Python program that loads the export in `directory`."""

    @abc.abstractmethod
    def create_files(self, weights: Weights, loading_code: str) -> dict[str, FileContent]:
        """Returns the export's files by name. They appear in this order, so weights go last."""
