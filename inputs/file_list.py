"""Lists the files of a dataset, with sizes to detect changes and with content hashes."""

import contextlib
import dataclasses
import errno
import hashlib
import io
import itertools
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np

from swin_jax import storage
from swin_jax.disk_cache import get_cache_directory
from swin_jax.errors import UserError, format_name_list

_IO_THREADS = 16
_FILES_PER_TASK = 64


@dataclasses.dataclass(frozen=True)
class FileList:
    """The files of a dataset.

    Attributes:
        root: The common prefix. The path of file `index` is `root + names[index]`.
        names: The path of each file without `root`.
        sizes: The size of each file in bytes, or 0 if it is missing.
        versions: An integer per file that changes whenever the file is written or renamed.
    """

    root: str
    names: Sequence[str]
    sizes: np.ndarray
    versions: np.ndarray

    @classmethod
    def scan_files(cls, root: str, names: Sequence[str]) -> Self:
        """Reads the size and version of each file, from the local disk or a GCS bucket."""
        is_in_bucket = names and storage.is_gcs_path(root + names[0])
        stat_files = _stat_bucket_files if is_in_bucket else _stat_local_files
        sizes, versions = stat_files(root, names).reshape(-1, 2).T
        return cls(root, names, sizes, versions)

    def compute_fingerprint(self) -> str:
        """Returns a hash of all names and a sample of the sizes. It is persisted in workdirs."""
        names = unicodedata.normalize("NFC", "\0".join(self.names))
        sizes = self.sizes[:: len(self.names) // 64 + 1].tolist()
        return hashlib.sha256(os.fsencode(f"{names}{sizes}")).hexdigest()[:16]

    def hash_sizes(self) -> str:
        """Returns a hash of the sizes of all files."""
        return hashlib.sha256(self.sizes.astype("<i8").tobytes()).hexdigest()[:16]

    def hash_contents(self) -> np.ndarray:
        """Returns a uint64 hash of each file's bytes. Only new or changed files are read."""
        entries = zip(self.names, self.sizes.tolist(), self.versions.tolist(), strict=True)
        stat_hashes = np.array(
            [hash_text(f"{name} {size} {version}") for name, size, version in entries], np.uint64
        )
        directory = self.root or self.names[0].rpartition("/")[0]
        cache_file = get_cache_directory() / "contents" / f"{hash_text(directory):016x}.npz"
        keys = np.zeros(len(stat_hashes), np.uint64)
        is_cached = np.zeros(len(stat_hashes), bool)
        with contextlib.suppress(OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile):
            cache = np.load(io.BytesIO(storage.read_bytes(cache_file)))
            cached_stat_hashes, cached_keys = cache["sorted"]
            indices = cached_stat_hashes.searchsorted(stat_hashes).clip(
                max=len(cached_stat_hashes) - 1
            )
            keys = cached_keys[indices]
            is_cached = cached_stat_hashes[indices] == stat_hashes
        if is_cached.all():
            return keys
        uncached_indices = np.flatnonzero(~is_cached)
        batches = np.array_split(uncached_indices, len(uncached_indices) // _FILES_PER_TASK + 1)
        with ThreadPoolExecutor(_IO_THREADS) as pool:
            results = pool.map(lambda batch: [self._hash_file(index) for index in batch], batches)
            keys[~is_cached] = np.fromiter(itertools.chain.from_iterable(results), np.uint64)
        archive = io.BytesIO()
        np.savez(archive, sorted=np.stack([stat_hashes, keys])[:, stat_hashes.argsort()])
        with contextlib.suppress(OSError):  # without the cache, the next start rehashes the files
            storage.make_directory(cache_file.parent)
            storage.write_atomically(cache_file, archive.getvalue())
        return keys

    def _hash_file(self, index: int) -> int:
        file = self.root + self.names[index]
        try:
            return _hash_bytes(storage.read_bytes(file))
        except OSError as error:
            if is_permanent_error(error):  # reported later, when the image is read
                return hash_text(file)
            raise UserError(f"cannot read {file}: {error}") from error

    def serialize_manifest(self) -> bytes:
        """Returns the file count, the sizes and the NUL-separated names, compressed with zlib."""
        header = np.append(len(self.names), self.sizes).astype("<i8").tobytes()
        return zlib.compress(header + os.fsencode("\0".join(self.names)), level=1)

    def describe_changes(self, manifest: bytes) -> list[str]:
        """Returns one message per type of change since `serialize_manifest` created `manifest`."""
        content = zlib.decompress(manifest)
        count = int.from_bytes(content[:8], "little")
        manifest_sizes = np.frombuffer(content, "<i8", count, offset=8).tolist()
        manifest_names = os.fsdecode(content[8 + 8 * count :]).split("\0")
        old_sizes = dict(zip(manifest_names, manifest_sizes, strict=True))
        new_sizes = dict(zip(self.names, self.sizes.tolist(), strict=True))
        changes = {
            "added": new_sizes.keys() - old_sizes.keys(),
            "removed": old_sizes.keys() - new_sizes.keys(),
            "changed in size": {
                name for name, size in new_sizes.items() if old_sizes.get(name, size) != size
            },
        }
        return [
            f"files {change}: {format_name_list(name.removeprefix('/') for name in names)}"
            for change, names in changes.items()
            if names
        ]


def is_permanent_error(error: OSError) -> bool:
    """Returns whether `error` is caused by the file itself, not by a disk or network failure."""
    permanent_errors = (FileNotFoundError, PermissionError, IsADirectoryError)
    return isinstance(error, permanent_errors) or error.errno == errno.ELOOP


def hash_text(text: str) -> int:
    """Returns a 64-bit hash of `text` that is stable between processes."""
    return _hash_bytes(os.fsencode(text))


def _hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _stat_local_files(root: str, names: Sequence[str]) -> np.ndarray:
    def stat_file(name: str) -> tuple[int, int]:
        try:
            file_stat = os.stat(root + name)  # noqa: PTH116 (pathlib is slower)
        except OSError:  # for example a broken symlink, which is reported when it is read
            return 0, 0
        return file_stat.st_size, (file_stat.st_ctime_ns ^ file_stat.st_ino) % 2**63

    return np.fromiter(itertools.chain.from_iterable(map(stat_file, names)), np.int64)


def _stat_bucket_files(root: str, names: Sequence[str]) -> np.ndarray:
    """Returns (size, generation) pairs, using one listing per directory, not a request per file."""
    paths = [(root + name).rpartition("/") for name in names]
    directories = list({directory for directory, _, _ in paths})
    with ThreadPoolExecutor(_IO_THREADS) as pool:
        listings = dict(zip(directories, pool.map(_list_bucket_files, directories), strict=True))
    entries = (listings[directory].get(name, (0, "0")) for directory, _, name in paths)
    return np.array([(size, int(generation)) for size, generation in entries], np.int64)


def _list_bucket_files(directory: str) -> dict[str, tuple[int, str]]:
    try:
        return storage.list_file_versions(storage.parse_path(directory))
    except FileNotFoundError:
        return {}
