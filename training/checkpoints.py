"""Orbax checkpoints. The primary host writes all of one, and every host reads all of it.

No host waits for another's disk, and a checkpoint does not depend on the devices that wrote it.
"""

import collections
import contextlib
import uuid
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from swin_jax import storage
from swin_jax.errors import UserError
from swin_jax.inputs import host
from swin_jax.logging_setup import get_logger
from swin_jax.models import parameters
from swin_jax.models.parameters import Params
from swin_jax.training import hosts
from swin_jax.training.mesh import gather_to_primary
from swin_jax.training.metrics import BestMetric, MetricsRecord
from swin_jax.training.step import TrainState
from swin_jax.training.workdir import COMMIT_MARKER_FILE, Workdir, is_checkpoint_finalized

logger = get_logger(__name__)

# "params", "ema" if it is on, and "training". Each is a flat dictionary.
CheckpointItems = dict[str, Params]


class CorruptCheckpointError(UserError):
    """A checkpoint's files are readable, but do not hold what was written."""


def read_checkpoint(workdir: Workdir, step: int, weights_only: bool = False) -> CheckpointItems:
    """Returns the verified items. `weights_only` selects "ema" if it exists, else "params"."""
    directory = workdir.checkpoint_directory / str(step)
    with contextlib.suppress(Exception):  # Orbax raises the base class for every kind of failure
        return _restore_items(directory, weights_only)
    # Reading the files directly distinguishes a storage error from corrupt content.
    with contextlib.ExitStack() as stack:
        try:
            local_copy = stack.enter_context(storage.fetch_directory(directory))
        except (OSError, UserError) as error:
            raise UserError(f"cannot read the checkpoint {directory} ({error})") from error
        try:
            return _restore_items(local_copy, weights_only)
        except Exception as error:
            cause = error.__cause__ or error
            if isinstance(cause, MemoryError):
                raise UserError(f"cannot read the checkpoint {directory}: out of memory") from error
            reason = repr(cause).replace(str(local_copy), str(directory))[:200]
            raise CorruptCheckpointError(
                f"the checkpoint {directory} is corrupt ({reason})"
            ) from error


def read_first_valid(
    workdir: Workdir, steps: Sequence[int], weights_only: bool = False
) -> tuple[int, CheckpointItems]:
    """Returns the first of `steps` that is not corrupt, with its items."""
    for step in steps[:-1]:
        try:
            return step, read_checkpoint(workdir, step, weights_only)
        except CorruptCheckpointError as error:
            logger.info(f"Skipping step {step}: {error}")
    return steps[-1], read_checkpoint(workdir, steps[-1], weights_only)


def read_latest_checkpoint(workdir: Workdir, steps: Sequence[int]) -> tuple[int, CheckpointItems]:
    """Returns the latest step that the primary host can read. Every host must call this."""
    step = 0
    items: CheckpointItems = {}
    with hosts.propagate_errors():
        if hosts.is_primary_process():
            step, items = read_first_valid(workdir, sorted(steps, reverse=True))
    step = hosts.broadcast_from_primary(step)
    with hosts.propagate_errors():
        items = items or read_checkpoint(workdir, step)
    return step, items


def convert_to_state(items: CheckpointItems, abstract_state: TrainState) -> TrainState:
    """Arranges `items` as `abstract_state`. Any other set of arrays or shapes is an error."""
    actual, expected = (
        {f"{item}/{name}": array for item, arrays in tree.items() for name, array in arrays.items()}
        for tree in (items, _convert_to_items(abstract_state))
    )
    # Formats 1 and 2 have no sums of the loss terms, and a task's terms may change. A sum that is
    # missing is known only if no step has been applied since the last log line.
    prefix = "training/loss_terms."
    missing_sum = np.float32(np.nan if actual["training/totals.applied"] else 0)
    actual = {key: a for key, a in actual.items() if key in expected or not key.startswith(prefix)}
    actual = {key: missing_sum for key in expected if key.startswith(prefix)} | actual
    if mismatch := parameters.describe_mismatch(actual, expected):
        raise UserError(
            f"the checkpoint does not match these settings ({mismatch}):"
            " use another --workdir, and this one as --config.init_from"
        )
    leaves = (actual[f"{item}/{name}"] for item, name in _name_leaves(abstract_state))
    return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves)


class CheckpointSaver:
    """Saves in the background, and keeps the latest `keep_count` checkpoints and the best one.

    Leaving the context waits for the last save. `on_saved(step, directory)` is called by
    `check_for_errors` once a checkpoint is complete.

    Attributes:
        last_step: The step of the latest save.
        scores: The score of each evaluated checkpoint, by step, on every host.
    """

    def __init__(
        self,
        workdir: Workdir,
        keep_count: int,
        start_step: int,
        best_metric: BestMetric,
        on_saved: Callable[[int, Path], None] = lambda step, directory: None,
    ) -> None:
        self.workdir = workdir
        self.last_step = start_step
        self._keep_count = keep_count
        self._best_metric = best_metric
        self._on_saved = on_saved
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None
        self._unreported_step: int | None = None
        scores = {}
        with hosts.propagate_errors():
            if hosts.is_primary_process():
                self._clean_directory(start_step)
                scores = workdir.read_scores(workdir.list_checkpoint_steps())
        records = hosts.broadcast_from_primary([*scores.values()])
        self.scores = {record["step"]: record for record in records}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown()

    @property
    def best_step(self) -> int | None:
        return self._best_metric.select_best_step(self.scores)

    def check_for_errors(self, wait: bool = False) -> None:
        """Raises the error of a failed save, or reports a completed one."""
        if self._pending_write and (wait or self._pending_write.done()):
            self._pending_write.result()
            if step := self._unreported_step:
                self._unreported_step = None
                self._on_saved(step, self._get_directory(step))

    def save_checkpoint(self, step: int, state: TrainState) -> None:
        """Starts a save. Old checkpoints are deleted once it is complete and synced to disk."""
        self.check_for_errors(wait=True)  # so that only one copy of the state is pending
        self.last_step = step
        items = gather_to_primary(_convert_to_items(state))
        if hosts.is_primary_process():
            self._pending_write = self._executor.submit(
                self._save_items, step, items, self.best_step
            )
            self._unreported_step = step

    def record_score(self, score: MetricsRecord) -> None:
        """Stores `score` in the checkpoint of its step, once that is complete."""
        self.scores[score["step"]] = score
        previous_write = self._pending_write

        def write_score() -> None:
            if previous_write:
                previous_write.result()  # raises the error of a failed save
            self.workdir.write_score(score)

        if hosts.is_primary_process():
            self._pending_write = self._executor.submit(write_score)

    def finalize_checkpoints(self) -> None:
        self.check_for_errors(wait=True)
        if hosts.is_primary_process():
            self._delete_old_checkpoints(self.best_step)

    def _get_directory(self, step: int) -> Path:
        return self.workdir.checkpoint_directory / str(step)

    def _save_items(self, step: int, items: CheckpointItems, best_step: int | None) -> None:
        directory = self._get_directory(step)
        try:
            _write_items(directory, items)
        except Exception as error:  # as in `read_checkpoint`
            with contextlib.suppress(Exception):  # to free the space; otherwise a resume does it
                self._delete_incomplete_checkpoints()
            raise UserError(
                f"cannot save {directory}; earlier checkpoints are intact ({str(error)[:300]})"
            ) from error
        if not self.workdir.checkpoint_marker.exists():
            storage.write_atomically(self.workdir.checkpoint_marker, b"")
        self._delete_old_checkpoints(best_step)
        items.clear()
        host.release_memory()

    def _delete_old_checkpoints(self, best_step: int | None) -> None:
        for step in set(self.workdir.list_checkpoint_steps()[: -self._keep_count]) - {best_step}:
            directory = self._get_directory(step)
            # Mark it as incomplete first, so that a kill leaves nothing that looks corrupt.
            if storage.is_gcs_path(directory):
                (directory / COMMIT_MARKER_FILE).unlink()
            else:
                directory = directory.rename(directory.with_suffix(".deleted-tmp"))
            storage.remove_directory(directory)

    def _clean_directory(self, start_step: int) -> None:
        """Deletes what a kill left, and renames the corrupt checkpoints after `start_step`."""
        storage.make_directory(self.workdir.checkpoint_directory)
        steps = self.workdir.list_checkpoint_steps()
        self._delete_incomplete_checkpoints()
        for directory in (self._get_directory(step) for step in steps if step > start_step):
            new_path = directory.with_suffix(f".damaged-{uuid.uuid4().hex[:6]}")
            storage.rename_directory(directory, new_path)
            logger.info(f"The corrupt checkpoint is kept as {new_path}")

    def _delete_incomplete_checkpoints(self) -> None:
        for directory in self.workdir.list_checkpoint_directories():
            step, _, suffix = directory.name.partition(".")
            if not step.isdecimal():
                continue
            if "-tmp" in suffix if suffix else not is_checkpoint_finalized(directory):
                storage.remove_directory(directory)


def _restore_items(directory: Path, weights_only: bool) -> CheckpointItems:
    with _create_checkpointer() as checkpointer:
        request = ocp.args.Composite(checksums=ocp.args.JsonRestore())
        checksums = checkpointer.restore(str(directory), request)["checksums"]
        names = ["ema" if "ema" in checksums else "params"] if weights_only else checksums
        request = ocp.args.Composite(**{name: ocp.args.PyTreeRestore() for name in names})
        items = dict(checkpointer.restore(str(directory), request).items())
    for name, item in items.items():
        if _compute_checksum(item) != checksums[name]:
            raise ValueError(f"the checksum of {name} has changed since it was saved")
    return items


def _write_items(directory: Path, items: CheckpointItems) -> None:
    checksums = ocp.args.JsonSave({name: _compute_checksum(item) for name, item in items.items()})
    trees = {name: ocp.args.PyTreeSave(item) for name, item in items.items()}
    with _create_checkpointer() as checkpointer:
        checkpointer.save(str(directory), ocp.args.Composite(checksums=checksums, **trees))
    if not storage.is_gcs_path(directory):
        storage.fsync_paths(*directory.rglob("*"), directory, directory.parent)


def _create_checkpointer() -> ocp.Checkpointer:
    """Returns one for this process alone. Orbax's default waits for all hosts at barriers."""
    index = jax.process_index()
    local = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for arguments in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        registry.add(None, arguments, ocp.PyTreeCheckpointHandler(multiprocessing_options=local))
    for arguments in (ocp.args.JsonSave, ocp.args.JsonRestore):
        registry.add(None, arguments, ocp.JsonCheckpointHandler(multiprocessing_options=local))
    options = ocp.CompositeOptions(multiprocessing_options=local)
    handler = ocp.CompositeCheckpointHandler(handler_registry=registry, composite_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=local)


def _convert_to_items(state: TrainState) -> CheckpointItems:
    items: CheckpointItems = {}
    for (item, name), array in zip(_name_leaves(state), jax.tree.leaves(state), strict=True):
        items.setdefault(item, {})[name] = array
    return items


def _name_leaves(state: TrainState) -> list[tuple[str, str]]:
    """Returns each leaf's item and unique name. A repeated name gets the suffix ".2", ".3", ..."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    names = []
    for path, _ in jax.tree.leaves_with_path(state):
        item, name = key = _parse_leaf_path(path)
        counts[key] += 1
        names.append((item, name if counts[key] == 1 else f"{name}.{counts[key]}"))
    return names


def _parse_leaf_path(path: Sequence[Any]) -> tuple[str, str]:
    """Returns a leaf's item and name. Indices in optax's chain are omitted, as they may change."""
    named_keys = tuple(key for key in path if not isinstance(key, jax.tree_util.SequenceKey))
    name = jax.tree_util.keystr(named_keys, simple=True, separator=".")
    item, _, name_in_item = name.partition(".")
    return (item, name_in_item) if item in ("params", "ema") else ("training", name)


def _compute_checksum(item: Mapping[str, np.ndarray]) -> int:
    """TensorStore detects a missing or truncated file, but not a changed byte in an array."""
    checksum = 0
    for name in sorted(item):
        checksum = zlib.crc32(np.ascontiguousarray(item[name]).data, checksum)
    return checksum
