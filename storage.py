"""Files on a disk or in a Cloud Storage bucket, behind pathlib's interface.

Local files use the standard library. Everything in a bucket goes through fsspec.
"""

import contextlib
import errno
import functools
import importlib.util
import os
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, BinaryIO, cast

from swin_jax.errors import UserError, format_name_list

_UPLOAD_INTERVAL_SECONDS = 2  # a bucket accepts one write a second to the same object
_bucket_read_count = 0

# Orbax and tfds use epath. Where TensorFlow is installed, that would use TensorFlow's file layer,
# whose errors are not OSErrors.
os.environ.setdefault("EPATH_USE_TF", "0")


def is_gcs_path(location: str | os.PathLike[str]) -> bool:
    return str(location).startswith("gs://")


def parse_path(location: str | os.PathLike[str]) -> Path:
    """Returns a local `Path`, or for gs:// an object with the same methods."""
    if is_gcs_path(location):
        from upath import UPath  # slow to import

        _get_bucket_file_system()
        # Unlike a `Path`, a `UPath` keeps repeated and trailing slashes, and "." components.
        bucket_path = PurePosixPath(str(location).removeprefix("gs://"))
        if bucket_path.is_absolute() or not bucket_path.parts:
            raise UserError(f"{location} has no bucket name: expected gs://BUCKET/PATH")
        return cast(Path, UPath(f"gs://{bucket_path}"))
    if "://" in str(location):
        raise UserError(f"{location} is neither a local path nor gs://")
    return Path(location).expanduser()


def format_path(path: Path) -> str:
    """Returns `str(path)` without the trailing slash of a bucket's root, as a prefix of "/NAME"."""
    return str(path).rstrip("/") if is_gcs_path(path) else str(path)


@functools.cache
def _get_bucket_file_system() -> Any:
    """Returns gcsfs, whose methods need fewer requests than those of a path."""
    import fsspec  # slow to import

    # For every client in the process: a cached listing would miss what other hosts write.
    fsspec.config.conf.setdefault("gcs", {})["cache_timeout"] = 0
    return fsspec.filesystem("gcs")


@contextlib.contextmanager
def _convert_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # gcsfs, its HTTP client and google-auth share no other base class
        raise UserError(f"{message}: {type(error).__name__}: {error}") from error


def path_exists(location: Path) -> bool:
    """For the first access to a user's path, which is where missing credentials fail."""
    with _convert_errors(f"cannot reach {location}"):
        return location.exists()


def resolve_path(location: Path) -> Path:
    """Returns the absolute path without symbolic links."""
    return location if is_gcs_path(location) else location.resolve()


def get_package_file(package: str, relative_path: str) -> Path:
    """Returns a file of an installed `package`, without importing it."""
    spec = importlib.util.find_spec(package)
    assert spec is not None
    return Path(str(spec.origin)).parent / relative_path


def list_directory(
    directory: str | Path, file_suffixes: tuple[str, ...] = ()
) -> list[tuple[str, bool]]:
    """Returns each entry's name and whether it is a directory, without a system call per entry.

    A symbolic link costs one, unless its name has one of the lower-case `file_suffixes`.
    """
    if is_gcs_path(directory):
        prefix_length = len(str(directory).removeprefix("gs://").rstrip("/")) + 1
        infos = _get_bucket_file_system().ls(str(directory), detail=True)
        _get_bucket_file_system().invalidate_cache(str(directory))  # frees the expired listing
        entry_types = {info["name"][prefix_length:].rstrip("/"): info["type"] for info in infos}
        return [(name, type_ == "directory") for name, type_ in entry_types.items() if name]
    with os.scandir(directory) as entries:
        return [
            (
                entry.name,
                entry.is_dir(follow_symlinks=not entry.name.lower().endswith(file_suffixes)),
            )
            for entry in entries
        ]


def list_entry_names(directory: Path) -> list[str]:
    """Returns [] if `directory` is missing. `is_dir` would be False during an outage too."""
    try:
        return [name for name, _ in list_directory(directory)]
    except FileNotFoundError:
        return []


def get_file_size(file: str) -> int:
    return _get_bucket_file_system().size(file) if is_gcs_path(file) else Path(file).stat().st_size


def get_file_version(file: str) -> str:
    """Returns a string that changes whenever `file` is rewritten."""
    if is_gcs_path(file):
        return str(_get_bucket_file_system().info(file)["generation"])
    status = Path(file).stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def list_file_versions(directory: Path) -> dict[str, tuple[int, str]]:
    """Returns each file's size and version, by name. In a bucket, this takes one listing."""
    if not is_gcs_path(directory):
        files = filter(Path.is_file, directory.iterdir())
        return {
            file.name: (get_file_size(str(file)), get_file_version(str(file))) for file in files
        }
    return {
        info["name"].rpartition("/")[2]: (info["size"], str(info["generation"]))
        for info in _get_bucket_file_system().ls(str(directory), detail=True)
        if info["type"] == "file"
    }


def open_for_reading(file: str | Path) -> BinaryIO:
    if is_gcs_path(file):
        return _get_bucket_file_system().open(str(file))
    return open(file, "rb")  # noqa: PTH123 (a Path would parse and intern every image's name)


def get_bucket_read_count() -> int:
    """Returns a counter that grows whenever this process calls `read_bytes` on a bucket."""
    return _bucket_read_count


def read_bytes(file: str | Path, start: int = 0, stop: int | None = None) -> bytes:
    if is_gcs_path(file):
        global _bucket_read_count
        _bucket_read_count += 1
        return _get_bucket_file_system().cat_file(str(file), start or None, stop)
    with open_for_reading(file) as stream:
        if start:  # a pipe cannot seek
            stream.seek(start)
        return stream.read(-1 if stop is None else stop - start)


def read_optional_file(file: Path) -> bytes:
    """Returns b"" if `file` is missing."""
    try:
        return read_bytes(file)
    except FileNotFoundError:
        return b""


def fsync_paths(*paths: Path) -> None:
    """Makes these local files and directories survive a power failure."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # as on some mounts
                raise
        finally:
            os.close(descriptor)


def make_directory(directory: Path) -> None:
    if not is_gcs_path(directory):  # a bucket has no empty directories
        directory.mkdir(parents=True, exist_ok=True)


def remove_directory(directory: Path) -> None:
    if is_gcs_path(directory):
        _get_bucket_file_system().rm(str(directory), recursive=True)
    else:
        shutil.rmtree(directory)


def rename_directory(directory: Path, new_path: Path) -> None:
    if is_gcs_path(directory):
        _get_bucket_file_system().mv(str(directory), str(new_path), recursive=True)
    else:
        directory.rename(new_path)


@contextlib.contextmanager
def fetch_directory(directory: Path) -> Iterator[Path]:
    """Reads every file below `directory`, and yields it if it is local, else a temporary copy."""
    if not is_gcs_path(directory):
        for root, _, file_names in directory.walk(on_error=_raise_error):
            for name in file_names:
                (root / name).read_bytes()
        yield directory
        return
    with tempfile.TemporaryDirectory() as parent:
        local_copy = Path(parent, directory.name)
        with _convert_errors("the download failed"):
            _get_bucket_file_system().get(str(directory), str(local_copy), recursive=True)
        yield local_copy


def _raise_error(error: OSError) -> None:
    raise error


def write_atomically(file: Path, content: bytes) -> None:
    """A kill or a power failure at any moment leaves either the old file or the new one."""
    if is_gcs_path(file):
        with _convert_errors(f"cannot write {file}"):
            _get_bucket_file_system().pipe_file(str(file), content)
        return
    with replace_atomically(file) as temporary_file:
        temporary_file.write_bytes(content)


def copy_stream_atomically(stream: IO[str], file: Path) -> None:
    """Writes all of the seekable `stream` to the local `file`."""
    stream.seek(0)
    with replace_atomically(file) as temporary_file, temporary_file.open("w") as output:
        shutil.copyfileobj(stream, output)


@contextlib.contextmanager
def replace_atomically(file: Path) -> Iterator[Path]:
    """Yields a hidden local path, with the suffix of `file`, that replaces `file` on success."""
    name_hash = zlib.crc32(os.fsencode(file.name))
    temporary_file = file.with_name(f".partial-{name_hash:08x}{file.suffix}")
    try:
        yield temporary_file
        fsync_paths(temporary_file)
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


def check_no_overwrite(directory: Path, names: Iterable[str]) -> None:
    """Raises an error if `directory` has one of `names`, other than as an empty directory."""
    existing_names = {
        name
        for name in set(list_entry_names(directory)).intersection(names)
        if not (directory / name).is_dir() or list_entry_names(directory / name)
    }
    if existing_names:
        raise UserError(
            f"{directory} already holds {format_name_list(existing_names)}: use another --output,"
            " or add --overwrite to replace files of the same names"
        )


@contextlib.contextmanager
def stage_directory(directory: Path) -> Iterator[Path]:
    """Yields `directory` if it is local, else a local one whose files are uploaded on success."""
    if not is_gcs_path(directory):
        make_directory(directory)
        yield directory
        return
    with tempfile.TemporaryDirectory() as local_directory:
        yield Path(local_directory)
        for file in filter(Path.is_file, Path(local_directory).rglob("*")):
            write_atomically(directory / str(file.relative_to(local_directory)), file.read_bytes())


class AppendOnlyFile:
    """A file to append to. A bucket cannot append, so all of it is uploaded in the background."""

    def __init__(self, file: Path, content: bytes | None = None) -> None:
        """Starts from `content`, or else from what `file` holds."""
        self._file = file
        self._is_remote = is_gcs_path(file)
        if content is not None:
            write_atomically(file, content)
        elif self._is_remote:
            content = read_optional_file(file)
        self._content = bytearray(content or b"")
        self._uploaded_size = len(self._content)
        self._upload_time = time.monotonic()
        self._upload_thread = threading.Thread()

    def write(self, data: bytes) -> None:
        if not self._is_remote:
            with self._file.open("ab") as stream:
                stream.write(data)
            return
        self._content += data
        is_upload_due = time.monotonic() > self._upload_time + _UPLOAD_INTERVAL_SECONDS
        if is_upload_due and not self._upload_thread.is_alive():
            self._upload_time = time.monotonic()
            self._upload_thread = threading.Thread(target=self._try_upload, daemon=True)
            self._upload_thread.start()

    def sync_to_storage(self) -> None:
        """Returns once everything written would survive the loss of this machine."""
        if not self._is_remote:
            fsync_paths(self._file)
            return
        if self._upload_thread.is_alive():
            self._upload_thread.join()
        self._upload_content()

    def _try_upload(self) -> None:
        with contextlib.suppress(UserError):  # the next upload includes these bytes
            self._upload_content()

    def _upload_content(self) -> None:
        if len(content := bytes(self._content)) > self._uploaded_size:
            write_atomically(self._file, content)
            self._uploaded_size = len(content)
