"""A pool of worker processes that call one function on request.

Workers share no locks or memory with their parent, so if either process dies, the other sees a
closed socket. Unlike `multiprocessing` workers, they import neither the user's script nor JAX.
"""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from swin_jax.errors import UserError

_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # otherwise each worker starts one thread per core
    "OMP_NUM_THREADS": "1",
    "JAX_PLATFORMS": "cpu",  # in case a custom augmentation uses JAX
    # By default glibc returns each image's memory to the OS, causing page faults for the next one.
    "MALLOC_TRIM_THRESHOLD_": str(2**27),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
}


class WorkerPool:
    """`pool(argument)` runs `function(argument)` in an idle worker and returns the result.

    Calls block and are thread-safe. Call from several threads to use the workers in parallel.
    """

    def __init__(self, function: Callable[[Any], Any], worker_count: int) -> None:
        pickled_function = cloudpickle.dumps(function)
        self._workers = [_Worker(pickled_function) for _ in range(worker_count)]
        self._idle_workers: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle_workers.put(worker)

    def __len__(self) -> int:
        return len(self._workers)

    def __call__(self, argument: Any) -> Any:
        worker = self._idle_workers.get()
        try:
            return worker.call_function(argument)
        finally:
            self._idle_workers.put(worker)

    def close(self) -> None:
        """Kills the worker processes and waits for them to exit."""
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.wait()


class _Worker:
    """The parent's handle to one worker process."""

    def __init__(self, pickled_function: bytes) -> None:
        # Sent on the first call. Tens of megabytes for ImageNet, so all handles share one object.
        self._unsent_function = pickled_function
        self._socket, child_socket = socket.socketpair()
        python_path = os.pathsep.join(map(str, sys.path))
        with child_socket:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=child_socket.fileno(),
                env=os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": python_path},
            )

    def call_function(self, argument: Any) -> Any:
        """Returns the worker's result for `argument`, or re-raises the worker's exception."""
        try:
            if self._unsent_function:
                self._socket.sendall(self._unsent_function)
                self._unsent_function = b""
            self._socket.sendall(pickle.dumps(argument))
            with self._socket.makefile("rb") as stream:
                result, error = pickle.load(stream)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.process.kill()
            exit_code = self.process.wait()
            cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
            raise UserError(
                f"an input worker died ({cause}). If the host is out of memory, reduce"
                " --config.data.workers; rerun the same command to resume"
            ) from None
        if error:
            raise error
        return result


def _make_error_picklable(error: Exception) -> Exception:
    """Returns `error` with its traceback as a note, or a RuntimeError if it cannot be pickled."""
    formatted_traceback = traceback.format_exc()
    error.add_note(formatted_traceback)
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # for example, an exception class defined inside a function
        return RuntimeError(formatted_traceback)


def _serve_requests() -> None:
    """Runs a worker's request loop until the parent closes the socket."""
    # After one of these signals, the parent still needs batches until it has saved a checkpoint.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    from PIL import AvifImagePlugin

    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    parent_socket = socket.socket(fileno=sys.stdin.fileno())
    disconnect_errors = (ConnectionError, EOFError, pickle.UnpicklingError)
    with contextlib.suppress(*disconnect_errors), parent_socket.makefile("rwb") as stream:
        function = pickle.load(stream)
        while True:
            argument = pickle.load(stream)
            try:
                response: tuple[Any, Exception | None] = function(argument), None
            except Exception as error:
                response = None, _make_error_picklable(error)
            pickle.dump(response, stream, protocol=5)  # protocol 5 writes arrays without a copy
            stream.flush()


if __name__ == "__main__":
    _serve_requests()
