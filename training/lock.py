"""An exclusive lock on a workdir, which a killed process never leaves held."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

import filelock
import jax

from swin_jax import storage
from swin_jax.errors import UserError
from swin_jax.logging_setup import get_logger
from swin_jax.training import hosts

logger = get_logger(__name__)

_RENEW_SECONDS = 5.0
_EXPIRY_SECONDS = 30.0
_VISIBILITY_TIMEOUT_SECONDS = 10  # for a new file to become visible on another host

LockCheckFn = Callable[[], None]


@contextlib.contextmanager
def acquire_lock(directory: Path) -> Iterator[LockCheckFn]:
    """Locks `directory`, and yields a function that raises UserError if the lock has been lost.

    Every host must call this. A file system without file locks gets a lease instead.
    """
    with contextlib.ExitStack() as stack:
        check_lock: LockCheckFn = lambda: None  # noqa: E731
        with hosts.propagate_errors():
            if hosts.is_primary_process():
                stack.enter_context(_create_directory(directory))
                if not stack.enter_context(_acquire_file_lock(directory / "lock")):
                    check_lock = stack.enter_context(_Lease(directory / "lease")).check_ownership
        if jax.process_count() > 1:
            _check_directory_is_shared(directory)
        yield check_lock


def _create_in_use_error(directory: Path) -> UserError:
    return UserError(f"another run is using {directory}: stop it, or use another --workdir")


@contextlib.contextmanager
def _create_directory(directory: Path) -> Iterator[None]:
    """Creates `directory`. On exit, removes it if it is new and empty, as after a rejected run."""
    is_new = not storage.is_gcs_path(directory) and not directory.exists()
    storage.make_directory(directory)
    try:
        yield
    finally:
        if is_new:
            with contextlib.suppress(OSError):
                directory.rmdir()


@contextlib.contextmanager
def _acquire_file_lock(file: Path) -> Iterator[bool]:
    """Locks `file` and yields True, or yields False if its file system does not support locks.

    The operating system releases the lock when the process exits.
    """
    if storage.is_gcs_path(file):
        yield False
        return
    with file.open("a") as stream:
        try:
            if not filelock.lock_descriptor(stream.fileno(), blocking=False):
                raise _create_in_use_error(file.parent)
            is_locked = True
        except OSError:  # Lustre without its flock option, or NFS without its lock service
            is_locked = False
        try:
            yield is_locked
        finally:
            if list(file.parent.iterdir()) == [file]:
                file.unlink()


class _Lease:
    """A file that its owner rewrites periodically. It expires after `_EXPIRY_SECONDS` unchanged."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._owner_id = uuid.uuid4().hex
        self._release_event = threading.Event()
        self._is_lost = False
        self._renewal_thread = threading.Thread(target=self._run_renewal_loop, daemon=True)

    def __enter__(self) -> Self:
        if content := self._read_lease():
            logger.info(
                f"Waiting up to {_EXPIRY_SECONDS:.0f} s for the lease {self._file} to expire"
            )
        deadline = time.monotonic() + _EXPIRY_SECONDS
        while content and time.monotonic() < deadline:
            time.sleep(_RENEW_SECONDS / 5)
            previous_content = content
            content = self._read_lease()
            if content not in ("", previous_content):
                raise _create_in_use_error(self._file.parent)
        self._write_lease()
        time.sleep(_RENEW_SECONDS / 5)  # if two runs start simultaneously, the last write wins
        if not self._read_lease().startswith(self._owner_id):
            raise _create_in_use_error(self._file.parent)
        self._renewal_thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._release_event.set()
        self._renewal_thread.join()
        if self._read_lease().startswith(self._owner_id):
            self._file.unlink()

    def check_ownership(self) -> None:
        if self._is_lost:
            raise _create_in_use_error(self._file.parent)

    def _run_renewal_loop(self) -> None:
        while not self._is_lost and not self._release_event.wait(_RENEW_SECONDS):
            with contextlib.suppress(Exception):  # a persistent outage fails the next checkpoint
                content = self._read_lease()
                self._is_lost = bool(content) and not content.startswith(self._owner_id)
                if not self._is_lost:
                    self._write_lease()

    def _write_lease(self) -> None:
        storage.write_atomically(self._file, f"{self._owner_id} {time.time()}\n".encode())

    def _read_lease(self) -> str:
        return storage.read_optional_file(self._file).decode()


def _check_directory_is_shared(directory: Path) -> None:
    """Raises UserError unless all hosts see a file that the primary host writes to `directory`."""
    probe_file = directory / f"probe-{hosts.broadcast_from_primary(uuid.uuid4().hex)}"
    with hosts.propagate_errors():
        if hosts.is_primary_process():
            storage.write_atomically(probe_file, b"")
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
    while not (is_visible := _is_file_visible(probe_file)) and time.monotonic() < deadline:
        time.sleep(0.5)
    visibility_by_host = hosts.all_gather_json(is_visible)
    if hosts.is_primary_process():
        probe_file.unlink()
    if not all(visibility_by_host):
        raise UserError(
            f"hosts 0 and {visibility_by_host.index(False)} do not share the workdir {directory}:"
            " put it on a shared file system or in a gs:// bucket"
        )


def _is_file_visible(file: Path) -> bool:
    """Whether `file` exists, after invalidating the cached lookups of its path."""
    if not storage.is_gcs_path(file):
        # NFS caches a failed lookup for a minute, unless the parent directory is listed again.
        for directory in reversed(file.absolute().parents):
            with contextlib.suppress(OSError):
                storage.list_directory(directory)
    return file.exists()
