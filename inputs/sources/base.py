"""The interface of a data source."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.inputs.dataset import Dataset


@dataclasses.dataclass(frozen=True)
class SourceRequest:
    """The arguments for opening a source.

    Attributes:
        data: The config's `data` section.
        target_type: The target to read with each image. The built-in ones are "label", a class
            index; "mask", a class index for each pixel; and "boxes", a record of objects.
        settings: Those keys of the task's config section that are set.
        batch_size: Sizes the synthetic data.
        image_size: Sizes the synthetic images.
    """

    data: ConfigDict
    target_type: str = "label"
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int = 1
    image_size: int | None = None

    @property
    def path(self) -> Path:
        """`data.source` as an absolute local path or a gs:// path."""
        return storage.resolve_path(storage.parse_path(self.data.source or ""))

    def inherit_file_filter(self, run_data: ConfigDict) -> Self:
        """Takes an unset `skip_other_formats` from a run's `data`, to list the same files."""
        if self.data.skip_other_formats is not None:
            return self
        data = ConfigDict(
            {**self.data.to_dict(), "skip_other_formats": run_data.skip_other_formats}
        )
        return dataclasses.replace(self, data=data)


class Splits(NamedTuple):
    """The splits of a source. With no `names`, the source is one split, which opens as "train"."""

    names: Collection[str]
    open_split: Callable[[str], Dataset]


class Source(NamedTuple):
    """An entry of `SOURCES`: a storage format.

    Attributes:
        target_types: The values of `SourceRequest.target_type` that it supports.
        can_open: Whether `request.data.source` is in this format.
        open_splits: Lists the splits. It raises UserError for data that it cannot use.
    """

    target_types: tuple[str, ...]
    can_open: Callable[[SourceRequest], bool]
    open_splits: Callable[[SourceRequest], Splits]
