"""Reports a run's metrics to the console, metrics.jsonl, TensorBoard and callbacks."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from PIL import Image
from tqdm import tqdm

from swin_jax import storage
from swin_jax.inputs import host
from swin_jax.logging_setup import get_logger
from swin_jax.training import hosts
from swin_jax.training.callbacks import Callback
from swin_jax.training.events import EventWriter
from swin_jax.training.metrics import (
    MetricsRecord,
    create_record,
    format_metrics,
    select_evaluation_records,
)
from swin_jax.training.workdir import Workdir

logger = get_logger(__name__)

_MIN_REPORTED_INPUT_WAIT = 0.1
_BOTTLENECK_SECONDS = 10


def append_metrics(workdir: Workdir, step: int, values: Mapping[str, Any]) -> None:
    """Adds one line to metrics.jsonl, outside training."""
    storage.make_directory(workdir.path)
    file = storage.AppendOnlyFile(workdir.metrics_file)
    file.write(_encode_record(create_record(step, values)))
    file.sync_to_storage()


def _encode_record(record: MetricsRecord) -> bytes:
    return json.dumps(record).encode() + b"\n"


class _MetricFiles:
    """metrics.jsonl and the event files, without what was logged after `start_step`."""

    def __init__(self, workdir: Workdir, start_step: int) -> None:
        self.records = [record for record in workdir.read_metrics() if record["step"] <= start_step]
        content = b"".join(map(_encode_record, self.records))
        self._workdir = workdir
        self._start_step = start_step
        self._metrics_file = storage.AppendOnlyFile(workdir.metrics_file, content)
        self._events = EventWriter(workdir.path, start_step)
        self._sample_events: EventWriter | None = None
        self._events.write_text(start_step, "config", workdir.read_config_text())

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._metrics_file.write(_encode_record(create_record(step, values)))
        self._events.write_scalars(step, values)

    def write_samples(self, step: int, samples: Sequence[Image.Image]) -> None:
        """Images have a file of their own, because a bucket gets an entire file on each append."""
        if not self._sample_events:
            self._sample_events = EventWriter(self._workdir.path / "samples", self._start_step)
        self._sample_events.write_images(step, "predictions", samples)

    def sync_files(self) -> None:
        self._metrics_file.sync_to_storage()
        for writer in filter(None, (self._events, self._sample_events)):
            writer.file.sync_to_storage()


class TrainingLogger:
    """Shows a progress bar on a terminal, and log lines elsewhere. The primary host writes files.

    Attributes:
        evaluations: The run's evaluations so far, earlier starts included, on every host.
    """

    def __init__(
        self,
        workdir: Workdir,
        steps: range,
        batch_size: int,
        worker_count: int,
        peak_throughput: float | None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._batch_size = batch_size
        self._total_steps = steps.stop
        self._worker_count = worker_count
        self._peak_throughput = peak_throughput
        self._callbacks = callbacks
        self._input_bound_seconds = 0.0
        self._files = _MetricFiles(workdir, steps.start) if hosts.is_primary_process() else None
        evaluations = select_evaluation_records(self._files.records) if self._files else None
        self.evaluations: list[MetricsRecord] = hosts.broadcast_from_primary(evaluations)
        self._progress_bar = tqdm(
            initial=steps.start,
            total=steps.stop,
            file=sys.stdout,
            disable=None,  # on a terminal only
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| step {n}/{total}  {desc}",
        )
        self.reset_timer(steps.start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._progress_bar.close()
        self.sync_files()

    def sync_files(self) -> None:
        if self._files:
            self._files.sync_files()

    def reset_timer(self, step: int) -> None:
        self._timer_step = step
        self._timer_start = time.perf_counter()

    @contextlib.contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Excludes the time inside the context from the throughput."""
        pause_start = time.perf_counter()
        yield
        self._timer_start += time.perf_counter() - pause_start

    def advance_progress(self) -> None:
        self._progress_bar.update()

    def log_train_metrics(
        self, step: int, values: Mapping[str, float], idle_seconds: float
    ) -> None:
        """`idle_seconds` is how long the devices have waited for input since the last line."""
        seconds = time.perf_counter() - self._timer_start
        seconds_per_step = seconds / (step - self._timer_step)
        input_wait = min(idle_seconds / seconds, 1)
        throughput = self._batch_size / seconds_per_step
        values = {**values, "train/images_per_second": throughput, "train/input_wait": input_wait}
        status = f"loss {values['train/loss']:.4f}  {throughput:.1f} images/s"
        if self._peak_throughput:
            values["train/share_of_peak"] = throughput / self._peak_throughput
            status += f"  {throughput / self._peak_throughput:.0%} of peak"
        if self._files:
            self._files.write_scalars(step, values)
        status += f"  {tqdm.format_interval(seconds_per_step * (self._total_steps - step))} left"
        if input_wait >= _MIN_REPORTED_INPUT_WAIT:
            status += f"  ({input_wait:.0%} waiting for input)"
        if skipped_count := values["train/skipped_steps"]:
            status += f"  ({skipped_count} non-finite steps skipped)"
        if self._progress_bar.disable:
            logger.info(f"step {step}/{self._total_steps}  {status}")
        else:
            self._progress_bar.set_description_str(status)
        self._report_input_bottleneck(input_wait, seconds)
        for callback in self._callbacks:
            callback.on_log(step, dict(values))
        self.reset_timer(step)

    def log_eval_metrics(
        self, step: int, values: Mapping[str, float], samples: Sequence[Image.Image] = ()
    ) -> None:
        if self._files:
            self._files.write_scalars(step, values)
            if samples:
                self._files.write_samples(step, samples)
        self.evaluations.append(create_record(step, values))
        logger.info(f"step {step}/{self._total_steps}  {format_metrics(values)}")
        for callback in self._callbacks:
            callback.on_evaluation(step, dict(values))

    def _report_input_bottleneck(self, input_wait: float, seconds: float) -> None:
        """Reports once, and not for a short stall such as the start of the workers."""
        if self._input_bound_seconds >= _BOTTLENECK_SECONDS:
            return
        is_input_bound = input_wait >= _MIN_REPORTED_INPUT_WAIT
        self._input_bound_seconds = self._input_bound_seconds + seconds if is_input_bound else 0
        if self._input_bound_seconds >= _BOTTLENECK_SECONDS:
            logger.info(
                f"Input is the bottleneck: the devices wait for it {input_wait:.0%} of the time,"
                f" with data.workers={self._worker_count} on {host.get_cpu_count()} cores. More of"
                " both, smaller files or faster storage would help: see docs/data.md"
            )
