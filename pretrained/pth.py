"""Reads and writes PyTorch checkpoint files without PyTorch.

A checkpoint is a pickle, which can reference any function for the reader to call. This reader
never imports a global: allowlisted globals resolve to local stubs, and any other raises an error.
"""

import dataclasses
import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from swin_jax.errors import UserError, format_name_list
from swin_jax.logging_setup import get_logger

logger = get_logger(__name__)

_STORAGE_DTYPES: dict[str, np.dtype] = {
    "FloatStorage": np.dtype("<f4"),
    "DoubleStorage": np.dtype("<f8"),
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": np.dtype(jnp.bfloat16),
    "LongStorage": np.dtype("<i8"),
    "IntStorage": np.dtype("<i4"),
    "ByteStorage": np.dtype("u1"),
    "BoolStorage": np.dtype("?"),
}

# Globals, by module, in the configs, metrics and RNG state that scripts save with the weights.
_IGNORED_GLOBALS = {
    "yacs.config": "CfgNode",
    "argparse": "Namespace",
    "builtins": "set frozenset bytes bytearray dict list int float range slice",
    "collections": "Counter defaultdict deque",
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",
    "torch": "Size device float16 bfloat16 float32",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "_codecs": "encode",
}

_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")
# Keys of the EMA weights, which take precedence over the raw weights, as in timm.
_EMA_KEYS = ("state_dict_ema", "model_ema")
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before PyTorch 1.6


@dataclasses.dataclass(frozen=True)
class _LazyTensor:
    """A reference to a tensor's bytes in the file, so that optimizer state is never read."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def to_array(self, data: bytes, dtype: np.dtype) -> np.ndarray:
        if math.prod(self.shape) * dtype.itemsize > len(data):
            raise ValueError(f"a tensor of shape {self.shape} exceeds its {len(data)}-byte storage")
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)


class _OrderedDictStub(dict[Any, Any]):
    def __setstate__(self, state: object) -> None:
        """Drops attributes, such as a state dict's version numbers."""


class _IgnoredObject(_OrderedDictStub):
    """Replaces an object from `_IGNORED_GLOBALS` and discards its constructor arguments."""

    def __init__(self, *arguments: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: Any, path: Path) -> None:
        super().__init__(file, encoding="latin1")
        self.path = path
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        module = "builtins" if module == "__builtin__" else module
        match module, name:
            case "collections", "OrderedDict":
                return _OrderedDictStub
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: _LazyTensor(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *options: tensor
            case "torch", _ if name in _STORAGE_DTYPES:
                return name
            case _ if name in _IGNORED_GLOBALS.get(module, "").split():
                return _IgnoredObject
        raise UserError(
            f"{self.path} references the global {f'{module}.{name}'!r}, and loading weights never"
            " runs code. If you trust the file, load it in PyTorch and save only the model's"
            " state_dict()"
        )

    def persistent_load(self, pid: Any) -> str:
        _, storage_type, key, *_ = pid
        self.dtypes[key] = _STORAGE_DTYPES[storage_type]
        return key


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Returns the state dict in `path`: the top-level object or a training checkpoint's entry."""
    with path.open("rb") as file:
        try:
            checkpoint, dtypes, read_storage = _parse_checkpoint(file, path)
            lazy_tensors = _find_state_dict(checkpoint, path)
            storage_keys = {tensor.storage_key for tensor in lazy_tensors.values()}
            storages = {key: read_storage(key) for key in storage_keys}
            return {
                name: tensor.to_array(storages[tensor.storage_key], dtypes[tensor.storage_key])
                for name, tensor in lazy_tensors.items()
            }
        except UserError:
            raise
        except Exception as error:  # unpickling a corrupt stream can raise any exception
            raise UserError(
                f"{path} is corrupt, truncated or not a PyTorch checkpoint"
                f" ({type(error).__name__}: {str(error)[:80]})"
            ) from error


def read_labels(path: Path) -> tuple[str, ...]:
    """Returns the class names in OpenMMLab's metadata. `read_state_dict` must accept `path`."""
    with path.open("rb") as file:
        checkpoint = _parse_checkpoint(file, path)[0]
    meta = checkpoint.get("meta") if isinstance(checkpoint.get("meta"), dict) else {}
    labels = meta.get("CLASSES") or (meta.get("dataset_meta") or {}).get("classes")
    return tuple(map(str, labels)) if isinstance(labels, list | tuple) else ()


# The unpickled object, each storage's dtype, and a function that reads a storage by key.
_ParsedCheckpoint = tuple[Any, dict[str, np.dtype], Callable[[str], bytes]]


def _parse_checkpoint(file: BinaryIO, path: Path) -> _ParsedCheckpoint:
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    return _parse_zip_checkpoint(file, path) if is_zip else _parse_legacy_checkpoint(file, path)


def _parse_zip_checkpoint(file: BinaryIO, path: Path) -> _ParsedCheckpoint:
    archive = zipfile.ZipFile(file)
    if sum(entry.file_size for entry in archive.infolist()) > 2 * path.stat().st_size:
        raise ValueError("the archive is compressed, unlike torch.save's output")
    root = archive.namelist()[0].partition("/")[0]
    unpickler = _RestrictedUnpickler(archive.open(f"{root}/data.pkl"), path)
    return unpickler.load(), unpickler.dtypes, lambda key: archive.read(f"{root}/data/{key}")


def _parse_legacy_checkpoint(file: BinaryIO, path: Path) -> _ParsedCheckpoint:
    """Parses five pickles (magic, version, platform, content, storage keys), then the storages."""
    if _RestrictedUnpickler(file, path).load() != _LEGACY_MAGIC:
        raise ValueError("wrong magic number")
    for _ in range(2):
        _RestrictedUnpickler(file, path).load()
    unpickler = _RestrictedUnpickler(file, path)
    checkpoint = unpickler.load()
    byte_ranges = {}
    for key in _RestrictedUnpickler(file, path).load():
        size = int.from_bytes(file.read(8), "little") * unpickler.dtypes[key].itemsize
        byte_ranges[key] = file.tell(), size
        if file.seek(size, 1) > path.stat().st_size or not size:
            raise EOFError(f"storage {key!r} is empty or incomplete")

    def read_storage(key: str) -> bytes:
        offset, size = byte_ranges[key]
        file.seek(offset)
        return file.read(size)

    return checkpoint, unpickler.dtypes, read_storage


def _find_state_dict(checkpoint: Any, path: Path) -> dict[str, _LazyTensor]:
    entries = checkpoint if isinstance(checkpoint, dict) else {}
    for name in (*_EMA_KEYS, *_STATE_DICT_KEYS, None):
        candidate = entries.get(name) if name else entries
        if not isinstance(candidate, dict) or not candidate:
            continue
        if all(isinstance(k, str) and isinstance(v, _LazyTensor) for k, v in candidate.items()):
            if name in _EMA_KEYS:
                logger.info(f"Using the EMA weights under {name!r} in {path}")
            # torch.optim.swa_utils.AveragedModel adds the `n_averaged` buffer.
            return {key: tensor for key, tensor in candidate.items() if key != "n_averaged"}
    supported_keys = format_name_list(_STATE_DICT_KEYS)
    message = f"{path} contains no state dict at the top level or under {supported_keys}"
    if entries:
        message += f": its keys are {format_name_list(map(str, entries), limit=6)}"
    raise UserError(message)


def write_state_dict(
    tensors: Mapping[str, np.ndarray],
    path: Path,
    state_dict_key: str = "model",
    **extra_entries: Any,
) -> None:
    """Writes a checkpoint that `torch.load(path, weights_only=True)` accepts.

    Args:
        tensors: The state dict.
        path: The output file.
        state_dict_key: The checkpoint's key for `tensors`.
        **extra_entries: Other entries of the checkpoint.
    """

    # Pickler imports every global that it references, so the opcodes are emitted directly.
    def encode_literal(value: Any) -> bytes:
        return pickle.dumps(value, protocol=2)[2:-1]

    def encode_global(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    def encode_tuple(*items: bytes) -> bytes:
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    storage_types = {dtype: name for name, dtype in _STORAGE_DTYPES.items()}
    stream = [
        pickle.PROTO,
        b"\x02",
        encode_literal(extra_entries),
        encode_literal(state_dict_key),
        pickle.EMPTY_DICT,
    ]
    with zipfile.ZipFile(path, "w") as archive:
        for storage_index, (name, tensor) in enumerate(tensors.items()):
            archive.writestr(zipfile.ZipInfo(f"model/data/{storage_index}"), tensor.tobytes())
            storage_type = encode_global("torch", storage_types[tensor.dtype])
            storage_fields = map(encode_literal, (str(storage_index), "cpu", tensor.size))
            storage = (
                encode_tuple(encode_literal("storage"), storage_type, *storage_fields)
                + pickle.BINPERSID
            )
            strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim))
            hooks = encode_global("collections", "OrderedDict") + encode_tuple() + pickle.REDUCE
            arguments = encode_tuple(
                storage, *map(encode_literal, (0, tensor.shape, strides, False)), hooks
            )
            rebuild = encode_global("torch._utils", "_rebuild_tensor_v2")
            stream += [encode_literal(name), rebuild, arguments, pickle.REDUCE, pickle.SETITEM]
        stream += [pickle.SETITEM, pickle.STOP]
        archive.writestr(zipfile.ZipInfo("model/data.pkl"), b"".join(stream))
        archive.writestr(zipfile.ZipInfo("model/version"), "3\n")
