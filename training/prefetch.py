"""Prefetches batches to the devices and measures how long the devices wait for input."""

import collections
import time
from collections.abc import Iterator
from concurrent import futures
from typing import Any, Self

import grain
import jax
from jax.sharding import Mesh

from swin_jax.errors import escape_unprintable
from swin_jax.inputs.loader.workers import WorkerPool
from swin_jax.logging_setup import get_logger
from swin_jax.training.mesh import get_batch_sharding

logger = get_logger(__name__)

Batch = dict[str, jax.Array]

_PREFETCH_DEPTH = 2
_POLL_INTERVAL_SECONDS = 0.001


class DevicePrefetcher(Iterator[Batch]):
    """Iterates over device batches, which a background thread starts to fetch on construction.

    Each batch's "error_message" column is replaced by a boolean "unreadable" column, and each
    distinct message is logged once as a warning.

    Args:
        batches: This host's rows of each batch.
        mesh: The mesh that batches are sharded over.
        workers: The pool that produces `batches`, if any. It is closed on exit.
    """

    def __init__(
        self, batches: grain.IterDataset, mesh: Mesh, workers: WorkerPool | None = None
    ) -> None:
        self.workers = workers
        self._batches = iter(batches)
        self._sharding = get_batch_sharding(mesh)
        self._logged_messages = {""}
        self._last_step_output: Any = None
        self._idle_seconds = 0.0
        self._executor = futures.ThreadPoolExecutor(1)
        self._pending_batches = collections.deque(
            self._executor.submit(self._fetch_batch) for _ in range(_PREFETCH_DEPTH)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.workers:  # close first, so that the calls below do not block on the workers
            self.workers.close()
        self._executor.shutdown(cancel_futures=True)
        self._batches.close()

    def __next__(self) -> Batch:
        future = self._pending_batches.popleft()
        # Dispatch is asynchronous, so waiting counts as idle time only after the last step ends.
        while self._last_step_output is not None and not future.done():
            is_idle = self._last_step_output.is_ready()
            start_time = time.perf_counter()
            futures.wait([future], None if is_idle else _POLL_INTERVAL_SECONDS)
            if is_idle:
                self._idle_seconds += time.perf_counter() - start_time
        self._pending_batches.append(self._executor.submit(self._fetch_batch))
        if (batch := future.result()) is None:
            raise StopIteration
        return batch

    def peek_batch(self) -> Batch | None:
        """Waits for the next batch and returns it without consuming it, or None at the end."""
        return self._pending_batches[0].result()

    def track_step_output(self, output: jax.Array) -> None:
        """Records an output of the last dispatched step. The devices are idle once it is ready."""
        self._last_step_output = output

    def pop_idle_seconds(self) -> float:
        """Returns the devices' idle time since the previous call."""
        seconds = self._idle_seconds
        self._idle_seconds = 0.0
        return seconds

    def _fetch_batch(self) -> Batch | None:
        if (host_batch := next(self._batches, None)) is None:
            return None
        error_messages = host_batch.pop("error_message")
        for message in sorted(set(error_messages.tolist()) - self._logged_messages):
            self._logged_messages.add(message)
            logger.warning(escape_unprintable(message))
        host_batch["unreadable"] = error_messages != ""
        return jax.make_array_from_process_local_data(self._sharding, host_batch)
