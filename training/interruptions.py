"""Checkpoint triggers other than the step count: SIGTERM, SIGINT and elapsed time."""

import collections
import signal
import threading
import time
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from swin_jax.training.mesh import get_batch_sharding, get_replicated_sharding

# Steps between dispatching a reduction and reading its result, so that the devices never idle.
_REDUCTION_DELAY_STEPS = 2


class InterruptMonitor:
    """A context manager that defers SIGTERM and SIGINT to `poll_requests`.

    A second SIGINT raises `KeyboardInterrupt` immediately.

    Args:
        mesh: The mesh over which the hosts' requests are reduced.
        save_minutes: Time since the last save after which another is requested. 0 disables it.
    """

    def __init__(self, mesh: Mesh, save_minutes: float) -> None:
        self._mesh = mesh
        self._save_interval_seconds = 60 * save_minutes
        self._signal_number = 0
        self._save_count = 0
        self._last_save_time = time.monotonic()
        self._previous_handlers: dict[int, Any] = {}
        self._pending_reductions: collections.deque[jax.Array] = collections.deque()
        self._reduce_max = jax.jit(
            lambda requests: requests.max(axis=0), out_shardings=get_replicated_sharding(mesh)
        )

    def __enter__(self) -> Self:
        # Only the main thread can install signal handlers.
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                previous_handler = signal.signal(signal_number, self._handle_signal)
                self._previous_handlers[signal_number] = previous_handler
        return self

    def __exit__(self, *exc_info: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler or signal.SIG_DFL)

    def poll_requests(self) -> tuple[int, bool]:
        """Returns the received signal's number, or 0, and whether a timed save is due.

        The result is the same on all hosts.
        """
        is_save_due = 0 < self._save_interval_seconds < time.monotonic() - self._last_save_time
        # A request contains the target save count, so a delayed one cannot trigger a second save.
        request = [self._signal_number, self._save_count + is_save_due]
        if jax.process_count() > 1:
            rows = np.tile(np.array(request, np.int32), (len(self._mesh.local_devices), 1))
            requests = jax.make_array_from_process_local_data(get_batch_sharding(self._mesh), rows)
            self._pending_reductions.append(self._reduce_max(requests))
            if len(self._pending_reductions) > _REDUCTION_DELAY_STEPS:
                request = self._pending_reductions.popleft().tolist()
            else:
                request = [0, 0]
        signal_number, requested_save_count = request
        return signal_number, requested_save_count > self._save_count

    def record_save(self) -> None:
        self._save_count += 1
        self._last_save_time = time.monotonic()

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if signal_number == self._signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal_number = signal_number
