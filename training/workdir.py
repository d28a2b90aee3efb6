"""Reads and writes the metadata in a run's directory. docs/reference.md describes the files."""

import contextlib
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.configs import base
from swin_jax.errors import UserError
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.holdout import History
from swin_jax.training.metrics import BestMetric, MetricsRecord, select_evaluation_records

FORMAT_VERSION = 3
SCORE_FILE = "score.json"
COMMIT_MARKER_FILE = "commit_success.txt"
# Formats 1 and 2 do not record their best metric. It is the first of these in their scores.
_FORMAT_2_BEST_METRICS = ("eval/top1", "eval/miou", "eval/box_ap")


class Workdir:
    """The directory of a run, on a disk or at gs://. It need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = storage.parse_path(path)
        if storage.path_exists(self.path) and not self.path.is_dir():
            raise UserError(f"the workdir {path} is a file, not a directory")
        # Orbax requires an absolute path.
        self.checkpoint_directory = storage.resolve_path(self.path) / "checkpoints"
        self.metrics_file = self.path / "metrics.jsonl"
        self.history_file = self.path / "split_history.npz"
        self.manifest_file = self.path / "files.manifest"
        self.checkpoint_marker = self.path / "has_checkpoints"

    def is_located_at(self, directory: Path) -> bool:
        """Whether `directory` is this workdir and holds a run, whose reports may be replaced."""
        return storage.resolve_path(directory) == storage.resolve_path(self.path) and self.has_run()

    def get_format(self) -> int:
        return self._read_run_metadata()["format"]

    def has_run(self) -> bool:
        """Whether run.json and config.json both exist. A run may be killed between the writes."""
        return (self.path / "run.json").exists() and (self.path / "config.json").exists()

    def read_config(self) -> ConfigDict:
        """Returns the base config, updated with the values in config.json."""
        self._read_run_metadata()  # rejects a newer format, whose keys may have other meanings
        config = base.get_config()
        # Format 1 lacks these keys, and always behaved as with these values.
        config.data.update(alpha="drop", value_range=(0, 65_535), skip_other_formats=True)
        try:
            with config.unlocked():  # the tasks' sections and a user's keys are not in the base
                config.update(self._read_json("config.json"))
        except TypeError as error:
            raise UserError(f"{self.path / 'config.json'}: {error}") from error
        return config

    def read_config_text(self) -> str:
        return storage.read_bytes(self.path / "config.json").decode()

    def read_class_names(self) -> tuple[str, ...]:
        """Returns the class names, in the order of the head's outputs."""
        return self._read_run_metadata()["class_names"]

    def read_data_metadata(self) -> dict[str, Any]:
        """Returns the result of `describe_data` for the run's training dataset."""
        return self._read_run_metadata()["data"]

    def read_start_records(self) -> tuple[dict[str, Any], ...]:
        """Returns each start's step, devices, library versions and changes, oldest first."""
        return self._read_run_metadata()["starts"]

    def list_checkpoint_directories(self) -> list[Path]:
        return [
            self.checkpoint_directory / name
            for name in storage.list_entry_names(self.checkpoint_directory)
        ]

    def list_checkpoint_steps(self) -> list[int]:
        """Returns the steps of the finalized checkpoints, in ascending order."""
        return sorted(
            int(directory.name)
            for directory in self.list_checkpoint_directories()
            if is_checkpoint_finalized(directory)
        )

    def read_metrics(self) -> list[MetricsRecord]:
        """Returns the records of metrics.jsonl, skipping lines that a crash has truncated."""
        records = []
        for line in storage.read_optional_file(self.metrics_file).splitlines():
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
        return records

    def read_scores(self, steps: Iterable[int]) -> dict[int, MetricsRecord]:
        """Returns each scored checkpoint's metrics, with its "step" and the "data" they are for."""
        if self.get_format() == 1:  # the scores are only in metrics.jsonl, without a data hash
            records = {
                record["step"]: record for record in select_evaluation_records(self.read_metrics())
            }
            return {step: records.get(step, {"step": step}) | {"data": ""} for step in steps}
        files = {step: f"checkpoints/{step}/{SCORE_FILE}" for step in steps}
        return {
            step: self._read_json(file)
            for step, file in files.items()
            if SCORE_FILE in storage.list_entry_names(self.checkpoint_directory / str(step))
        }

    def write_score(self, score: MetricsRecord) -> None:
        file = self.checkpoint_directory / str(score["step"]) / SCORE_FILE
        storage.write_atomically(file, f"{json.dumps(score)}\n".encode())

    def find_best_step(
        self, steps: Collection[int], best_metric: BestMetric | None = None
    ) -> int | None:
        """Returns the best of `steps` by `best_metric`, or else by the run's own."""
        scores = self.read_scores(steps)
        if self.get_format() > 2:
            best_metric = best_metric or BestMetric(**self._read_run_metadata()["best_metric"])
        elif best_metric is None:
            scored_names = {name for score in scores.values() for name in score}
            name = next((name for name in _FORMAT_2_BEST_METRICS if name in scored_names), "")
            best_metric = BestMetric(name, "max")
        return best_metric.select_best_step(scores)

    def check_checkpoints_not_lost(self) -> None:
        """Raises UserError if this workdir, which has no checkpoint now, has had one before.

        Restarting from step 0 would erase its metrics.
        """
        if not self.has_run():
            return
        has_saved = self.checkpoint_marker.exists()
        if self.get_format() == 1:  # it has no marker file, and saves at its first evaluation
            is_missing = (
                not storage.is_gcs_path(self.path) and not self.checkpoint_directory.exists()
            )
            records = self.read_metrics()
            has_saved = len(select_evaluation_records(records)) > 1 or (
                is_missing and bool(records)
            )
        if has_saved:
            raise UserError(
                f"{self.path} holds a run whose checkpoints are missing from"
                f" {self.checkpoint_directory}: restore them, or use another --workdir"
            )

    def check_no_foreign_files(self) -> None:
        """Raises UserError if a new run would overwrite another program's files."""
        if (self.path / "run.json").exists():
            return
        foreign_paths = [
            path for path in (self.path / "config.json", self.checkpoint_directory) if path.exists()
        ]
        lines = storage.read_optional_file(self.metrics_file).splitlines()
        is_from_eval_mode = (
            line.startswith(b'{"step": ') and b'"weights": ' in line for line in lines
        )
        if not all(is_from_eval_mode):
            foreign_paths.append(self.metrics_file)
        if foreign_paths:
            raise UserError(
                f"{foreign_paths[0]} does not belong to a swin-jax run: use another --workdir"
            )

    def write_run_metadata(
        self,
        config: ConfigDict,
        dataset: Dataset,
        start_record: dict[str, Any],
        best_metric: BestMetric,
    ) -> None:
        """Writes run.json, config.json, the split history and the file manifest.

        Args:
            config: The resolved config.
            dataset: The training dataset.
            start_record: This start's "step" and environment. Step 0 discards earlier records.
            best_metric: The metric that ranks the checkpoints.
        """
        is_resume = start_record["step"] > 0
        if is_resume and self.get_format() == 1:
            # Later formats require these files, so they are written before run.json is upgraded.
            for score in self.read_scores(self.list_checkpoint_steps()).values():
                self.write_score(score)
            storage.write_atomically(self.checkpoint_marker, b"")
        storage.write_atomically(self.history_file, (dataset.history or History()).to_bytes())
        is_manifest_current = is_resume and self.read_data_metadata() == describe_data(dataset)
        if dataset.files and not is_manifest_current:
            storage.write_atomically(self.manifest_file, dataset.files.serialize_manifest())
        metadata = {
            "format": FORMAT_VERSION,
            "data": describe_data(dataset),
            "starts": [*(self.read_start_records() if is_resume else ()), start_record],
            "best_metric": best_metric._asdict(),
            "class_names": dataset.class_names,
        }
        config_values = config.to_dict()
        for key in ("source", "tfds_dir"):  # absolute paths work from any working directory
            if config.data[key] and Path(config.data[key]).exists():
                config_values["data"][key] = str(Path(config.data[key]).absolute())
        for name, content in (("run.json", metadata), ("config.json", config_values)):
            storage.write_atomically(
                self.path / name, f"{json.dumps(content, indent=2)}\n".encode()
            )

    def _read_run_metadata(self) -> dict[str, Any]:
        metadata = self._read_json("run.json")
        if metadata["format"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer swin-jax: upgrade to open it")
        return metadata

    def _read_json(self, name: str) -> dict[str, Any]:
        """Returns the content of the workdir's file `name`, with its lists as tuples."""

        def convert_lists(values: dict[str, Any]) -> dict[str, Any]:
            return {
                key: tuple(value) if isinstance(value, list) else value
                for key, value in values.items()
            }

        try:
            return json.loads(storage.read_bytes(self.path / name), object_hook=convert_lists)
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"cannot read {self.path / name}: {error}") from error


def is_checkpoint_finalized(checkpoint: Path) -> bool:
    """Whether Orbax has renamed the directory to its step or, in a bucket, written the marker."""
    if not checkpoint.name.isdecimal():
        return False
    if storage.is_gcs_path(checkpoint):
        return COMMIT_MARKER_FILE in storage.list_entry_names(checkpoint)
    return True


def describe_data(dataset: Dataset) -> dict[str, Any]:
    """Returns the name, identity, size, holdout count and file size hash of `dataset`."""
    description = {key: getattr(dataset, key) for key in ("name", "identity", "size", "held_out")}
    return description | {"file_sizes": dataset.files and dataset.files.hash_sizes()}
