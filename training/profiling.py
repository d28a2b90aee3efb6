"""Traces a few training steps for XProf."""

import contextlib
from pathlib import Path
from typing import Any

import jax

from swin_jax import storage
from swin_jax.logging_setup import get_logger
from swin_jax.training import hosts

logger = get_logger(__name__)

_TRACED_STEP_COUNT = 5


class StepProfiler(contextlib.ExitStack):
    """Traces five steps from `first_step` on the primary host. If that is None, it does nothing."""

    def __init__(self, workdir: Path, first_step: int | None) -> None:
        super().__init__()
        self._workdir = workdir
        self._first_step = first_step if hosts.is_primary_process() else None

    def on_step_begin(self, step: int) -> None:
        if step == self._first_step:
            self.callback(
                logger.info, f"Wrote a profile to {self._workdir / 'plugins' / 'profile'}"
            )
            local_directory = self.enter_context(storage.stage_directory(self._workdir))
            self.enter_context(jax.profiler.trace(local_directory))

    def on_step_end(self, step: int, state: Any) -> None:
        if self._first_step == step + 1 - _TRACED_STEP_COUNT:
            jax.block_until_ready(state)
            self.close()
