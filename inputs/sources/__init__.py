"""The registry of data sources. Each module or subpackage reads one storage format."""

import functools
from collections.abc import Callable, Collection, Mapping

from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.errors import UserError, format_name_list
from swin_jax.inputs import imagenet, splits
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.sources import coco, digits, image_folder, layouts, masks, synthetic
from swin_jax.inputs.sources.base import Source, SourceRequest, Splits


def open_source(request: SourceRequest) -> Splits:
    """Opens `request.data.source` with the last entry of `SOURCES` that accepts it."""
    if request.data.source is None:
        raise UserError(
            f"give your data as --config.data.source=DIRECTORY; {image_folder.LAYOUT_HINT}"
        )
    for source in reversed(SOURCES.values()):
        if request.target_type in source.target_types and source.can_open(request):
            return source.open_splits(request)
    raise UserError(
        f"no entry of SOURCES reads targets of type {request.target_type!r} from"
        f" data.source={request.data.source!r}"
    )


def training_splits(config: ConfigDict) -> tuple[Dataset, Dataset | None]:
    """Returns the labelled images that a new run trains on, and those that it evaluates on."""
    request = SourceRequest(config.data, batch_size=config.batch_size, image_size=config.image_size)
    return splits.open_training_splits(*open_source(request), config.data, config.seed)


def _create_named_source(
    name: str, target_types: Collection[str], open_split: Callable[[SourceRequest, str], Dataset]
) -> Source:
    """Returns a source with no files, which `data.source=name` selects."""

    def open_splits(request: SourceRequest) -> Splits:
        if request.path.is_dir():
            raise UserError(
                f"data.source {name!r} is both a built-in source and a directory here:"
                f" write ./{name} for the directory, or run from another one"
            )
        names = ("train", "validation")
        openers = {name: functools.partial(open_split, request, name) for name in names}
        return _create_splits(request, names, openers)

    return Source(tuple(target_types), lambda request: request.data.source == name, open_splits)


def _is_image_folder(request: SourceRequest) -> bool:
    return not storage.path_exists(request.path / "dataset_info.json") and request.path.is_dir()


def _open_image_folder(request: SourceRequest) -> Splits:
    data = request.data
    root = imagenet.resolve_kaggle_root(request.path)
    directories = layouts.find_splits(root, data.train_split, data.eval_split)
    openers = {
        name: functools.partial(image_folder.open_split, directory, data.skip_other_formats)
        for name, directory in (directories or {"train": root, ".": root}).items()
    }
    return _create_splits(request, directories, openers)


def _open_tfds(request: SourceRequest) -> Splits:
    source = request.data.source
    if source.startswith(("/", ".", "~", "gs://")) and not request.path.is_dir():
        raise UserError(f"data.source {source!r} is not a directory")
    from swin_jax.inputs.sources import tfds  # slow to import

    builder = tfds.find_builder(source, request.data.tfds_dir)
    return Splits(list(builder.info.splits), functools.partial(tfds.open_split, builder))


def _create_splits(
    request: SourceRequest, names: Collection[str], openers: Mapping[str, Callable[[], Dataset]]
) -> Splits:
    def open_split(name: str) -> Dataset:
        if name not in openers:
            raise UserError(
                f"{request.data.source} has no split {name!r}, only {format_name_list(openers)}:"
                " set data.train_split and data.eval_split to directories of class directories"
            )
        return openers[name]()

    return Splits(names, open_split)


# Later entries take precedence. The first for each target type accepts any request, so that its
# error says which layout was expected.
SOURCES: dict[str, Source] = {
    "tfds": Source(("label",), lambda request: True, _open_tfds),
    "masks": Source(("mask",), lambda request: True, masks.open_splits),
    "coco": Source(("boxes",), lambda request: True, coco.open_splits),
    "image_folder": Source(("label",), _is_image_folder, _open_image_folder),
    "digits": _create_named_source("digits", ["label"], digits.open_split),
    "synthetic": _create_named_source("synthetic", synthetic.OPENERS, synthetic.open_split),
}
