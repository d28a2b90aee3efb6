"""Progress messages for operations that cannot report a completed fraction."""

import contextlib
import threading
import time
from collections.abc import Iterator

from swin_jax.logging_setup import get_logger

logger = get_logger(__name__)

_DELAY_SECONDS = 2.0
_INTERVAL_SECONDS = 20.0


@contextlib.contextmanager
def report_progress(activity: str) -> Iterator[None]:
    """Logs `activity` and its elapsed time periodically. A fast operation logs nothing."""
    start_time = time.monotonic()
    finished = threading.Event()

    def log_periodically() -> None:
        timeout = _DELAY_SECONDS
        while not finished.wait(timeout):
            logger.info(f"{activity}... {time.monotonic() - start_time:.0f} s")
            timeout = _INTERVAL_SECONDS

    thread = threading.Thread(target=log_periodically, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
