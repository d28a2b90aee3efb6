"""The training loop."""

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.sharding import Mesh
from jax.stages import Compiled
from ml_collections import ConfigDict

from swin_jax import input_pipeline, tasks, training_setup
from swin_jax.configs.checks import MAX_STEPS, flatten_config
from swin_jax.errors import Stopped, UserError, escape_unprintable, format_name_list
from swin_jax.inputs import host
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.loader.sampler import ChunkLoader
from swin_jax.inputs.preprocessing import FIELD_CONFIG_KEYS
from swin_jax.logging_setup import get_logger
from swin_jax.models.parameters import Params
from swin_jax.pretrained import formats
from swin_jax.pretrained.model_spec import ModelSpec
from swin_jax.pretrained.weights import Weights
from swin_jax.progress import report_progress
from swin_jax.tasks import resolve
from swin_jax.tasks.task import Task
from swin_jax.training import (
    accumulation,
    checkpoints,
    compilation,
    executables,
    hosts,
    lock,
    resuming,
)
from swin_jax.training.callbacks import Callback, create_callbacks
from swin_jax.training.interruptions import InterruptMonitor
from swin_jax.training.logs import TrainingLogger
from swin_jax.training.mesh import (
    create_mesh,
    explain_out_of_memory,
    get_state_shardings,
    put_on_devices,
)
from swin_jax.training.metrics import EvaluationResult, MetricsRecord
from swin_jax.training.optimizers import check_optimizer_name
from swin_jax.training.prefetch import Batch, DevicePrefetcher
from swin_jax.training.profiling import StepProfiler
from swin_jax.training.scoring import CheckpointScorer, hash_evaluation
from swin_jax.training.step import TrainState, create_zero_totals
from swin_jax.training.workdir import Workdir
from swin_jax.training_setup import StepBuilder, TrainingData

logger = get_logger(__name__)


@explain_out_of_memory()
def train_and_evaluate(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    allow_changes: bool = False,
    callbacks: Sequence[Callback] = (),
) -> MetricsRecord:
    """Trains to the last step, from the workdir's latest checkpoint if it has one.

    Args:
        config: From `configs.load`. It is not modified.
        workdir: The directory for checkpoints and logs, on a disk or at gs://.
        allow_changes: Lets a resumed run have other settings or data than it started with.
        callbacks: Run on the primary host, after those that `config.callbacks` names.

    Returns:
        The last evaluation's line of metrics.jsonl, or {} if there is no data to evaluate on.

    Raises:
        UserError: For bad input.
        Stopped: On SIGTERM or Ctrl-C, once a checkpoint is saved.
    """
    host.configure_malloc()
    with hosts.propagate_errors():
        tasks.check_values(config)
        tasks.check_ignored_keys(config)
        check_optimizer_name(config.optimizer)
        resolve.get_best_metric(config)
        if hosts.is_primary_process():
            callbacks = [*create_callbacks(config.callbacks or ()), *callbacks]
        run = Workdir(workdir)
        run.check_no_foreign_files()
        mesh = create_mesh(config.batch_size, config.accumulation or 1)
        with report_progress(f"Listing the data in {escape_unprintable(str(config.data.source))}"):
            data = training_setup.open_training_data(config, run)
        total_steps = _count_total_steps(config, data)
    train_dataset, eval_dataset, data_values = data
    resuming.check_host_consistency(
        flatten_config(config) | data_values, train_dataset, eval_dataset
    )

    with lock.acquire_lock(run.path) as check_lock:
        is_primary = hosts.is_primary_process()
        saved_steps = hosts.broadcast_from_primary(is_primary and run.list_checkpoint_steps())
        weights = None
        changes: list[str] = []
        with hosts.propagate_errors():
            if saved_steps:
                config, changes = training_setup.resolve_resumed_run(
                    config, data, run, allow_changes
                )
            else:
                if is_primary:
                    run.check_checkpoints_not_lost()
                config, weights = training_setup.resolve_new_run(config, data)
            if config.frozen_stages > (stage_count := len(config.model.depths)):
                raise UserError(
                    f"frozen_stages is {config.frozen_stages}, but the model has {stage_count}"
                )
        task_class = tasks.get_definition(config.task).import_task_class()
        start_step = 0
        items: checkpoints.CheckpointItems = {}
        if saved_steps:
            with report_progress("Reading the checkpoint"):
                start_step, items = checkpoints.read_latest_checkpoint(run, saved_steps)
        else:
            with report_progress("Checking the data"):
                task_class.check_data(
                    config, train_dataset.class_names, train_dataset, eval_dataset
                )
        if start_step > total_steps:
            raise UserError(f"{run.path} is at step {start_step}, past the {total_steps} requested")

        compilation.enable_compilation_cache(run.path)
        architecture = ModelSpec.from_config(config).architecture
        previous = resuming.get_previous_selection(run) if start_step else {}
        kernels, kernel_milliseconds = compilation.select_kernels(
            config, architecture, is_training=True, previous=previous.get("kernels")
        )
        task = task_class(config, train_dataset.class_names, kernels)
        steps = range(start_step, total_steps)
        trainer = _Trainer(task, data, run, mesh, steps, callbacks if is_primary else ())
        with trainer.create_batch_iterator() as batches:
            with report_progress("Initialising the model"):
                state = trainer.create_initial_state(items, weights)
            if is_primary:
                trainer.log_run_summary(weights)
            del items, weights  # the devices have their own copy
            trainer.compile_first_step(state, batches, previous.get("accumulation", 1))
            with hosts.propagate_errors():
                if is_primary:
                    trainer.record_start(changes, kernel_milliseconds)
            return trainer.run_loop(state, batches, check_lock)


def _count_total_steps(config: ConfigDict, data: TrainingData) -> int:
    steps_per_epoch = input_pipeline.get_steps_per_epoch(data.train_dataset, config.batch_size)
    total_steps = config.steps or config.epochs * steps_per_epoch
    if total_steps > MAX_STEPS:
        raise UserError(f"{config.epochs} epochs are more than the limit of {MAX_STEPS} steps")
    if config.early_stopping_rounds and not data.eval_dataset:
        raise UserError(
            "early_stopping_rounds needs data to evaluate on: set data.eval_split or data.holdout"
        )
    return total_steps


class _Trainer:
    """One start of a run, from the first of `steps` to the last."""

    def __init__(
        self,
        task: Task,
        data: TrainingData,
        workdir: Workdir,
        mesh: Mesh,
        steps: range,
        callbacks: Sequence[Callback],
    ) -> None:
        self.task = task
        self.config = task.config
        self.train_dataset = data.train_dataset
        self.eval_dataset = data.eval_dataset
        self.workdir = workdir
        self.mesh = mesh
        self.steps = steps
        self.callbacks = callbacks
        self.steps_per_epoch = input_pipeline.get_steps_per_epoch(
            self.train_dataset, self.config.batch_size
        )
        self.builder = StepBuilder(task, mesh, steps.stop, self.steps_per_epoch)
        self.best_metric = resolve.get_best_metric(self.config)
        with hosts.propagate_errors():
            self.scorer = self._create_scorer(self.eval_dataset) if self.eval_dataset else None
        self.accumulation: int = self.config.accumulation or 1  # until the first step is compiled
        self.compiled_steps: dict[tuple[int, ...], Compiled] = {}  # by the shape of the images

    def create_batch_iterator(self) -> DevicePrefetcher:
        config = self.config
        transform = self.task.create_train_transform(self.train_dataset)
        loader = ChunkLoader(self.train_dataset, transform, config.seed, config.batch_size)
        return input_pipeline.create_train_iterator(
            loader, self.mesh, self.steps, config.data.workers
        )

    def create_initial_state(
        self, items: checkpoints.CheckpointItems, weights: Weights | None
    ) -> TrainState:
        """Returns the state of the checkpoint `items`, or else a new one from `weights`."""
        fsdp = self.config.fsdp
        abstract_state = jax.eval_shape(self.builder.create_state, self.task.abstract_params)
        if items:
            return put_on_devices(
                checkpoints.convert_to_state(items, abstract_state), self.mesh, fsdp
            )
        params = put_on_devices(self.task.initialize_params(weights), self.mesh, fsdp)
        shardings = get_state_shardings(abstract_state, self.mesh, fsdp)
        return jax.jit(self.builder.create_state, out_shardings=shardings)(params)

    def log_run_summary(self, weights: Weights | None) -> None:
        config = self.config
        if jax.process_count() == 1:  # main.py names several hosts as soon as they have joined
            logger.info(hosts.describe_process())
        logger.info(self.task.describe_model(self.mesh))
        logger.info(f"Classes: {format_name_list(self.train_dataset.class_names, limit=10)}")
        logger.info(
            f"Training on {self.train_dataset}, batch {config.batch_size},"
            f" {self.steps.stop:,} steps, peak learning rate {config.learning_rate:g}"
        )
        if self.eval_dataset:
            logger.info(f"Evaluating on {self.eval_dataset}")
        else:
            reason = ", and no image that can be held out" if config.data.holdout else ""
            logger.info(f"Not evaluating: {config.data.source} has no validation split{reason}")
        architecture, head, _ = self.task.spec
        if reason := formats.explain_no_exact_format(architecture, head):
            logger.info(f"This will not export: {reason}")
        if self.steps.start:
            logger.info(f"Resuming at step {self.steps.start} of {self.steps.stop}")
        else:
            logger.info(f"Starting from {weights.origin if weights else 'scratch'}")

    def compile_first_step(
        self, state: TrainState, batches: DevicePrefetcher, min_accumulation: int
    ) -> None:
        """Compiles for the first batch's shape, and selects `accumulation` if that is unset.

        The selection is at least `min_accumulation`, which is that of the previous start.
        """
        config = self.config
        with report_progress("Reading the first batch"):
            batch = batches.peek_batch()
        if batch is None:  # the run is already at its last step
            self.accumulation = config.accumulation or min_accumulation
            return
        compile_step = functools.partial(self._compile_step, state, batch)
        if config.accumulation:
            self.compiled_steps[batch["image"].shape] = compile_step(config.accumulation)
            return

        candidates = accumulation.list_candidates(
            config.batch_size, self.mesh.size, self.task.requires_example_pairs()
        )
        if min_accumulation in candidates:  # it need not be, after a change of batch_size
            candidates = candidates[candidates.index(min_accumulation) :]
        memory_limit = accumulation.get_memory_limit()
        count, compiled_step = accumulation.select_accumulation(
            compile_step, candidates, memory_limit
        )
        self.accumulation = count
        self.compiled_steps[batch["image"].shape] = compiled_step
        if memory_limit or count > 1:
            reason = (
                "as before the resume" if count == min_accumulation > 1 else "the fewest that fit"
            )
            memory = f"{sum(accumulation.get_required_bytes(compiled_step)) / 1e9:.1f} GB"
            if memory_limit:
                memory += f" of {memory_limit / 1e9:.1f} GB"
            logger.info(
                f"Microbatches: {count} of {config.batch_size // self.mesh.size // count} images"
                f" per device ({reason}), in {memory}"
            )

    def record_start(self, changes: list[str], kernel_milliseconds: dict[str, float]) -> None:
        """Writes config.json and run.json. `changes` are those that the user has allowed."""
        step = self.steps.start
        environment = resuming.describe_environment(
            self.config, self.task.kernels, self.accumulation
        )
        if step and (differences := changes + resuming.diff_environment(self.workdir, environment)):
            logger.info(
                f"This will not equal an uninterrupted run bit for bit: {'; '.join(differences)}"
            )
        start_record = {"step": step, "changes": changes} | environment
        if kernel_milliseconds:
            start_record["kernel_milliseconds"] = kernel_milliseconds
        self.workdir.write_run_metadata(
            self.config, self.train_dataset, start_record, self.best_metric
        )
        logger.info(f"Ready to train from step {step}")  # scripts/tpu_worker.sh waits for this

    def run_loop(
        self, state: TrainState, batches: DevicePrefetcher, check_lock: lock.LockCheckFn
    ) -> MetricsRecord:
        config = self.config
        start_step = self.steps.start
        with (
            InterruptMonitor(self.mesh, config.checkpoint_minutes) as interrupts,
            self._start_callbacks(),
            TrainingLogger(
                self.workdir,
                self.steps,
                config.batch_size,
                len(batches.workers or ()),
                self.task.estimate_peak_throughput(),
                self.callbacks,
            ) as log,
            checkpoints.CheckpointSaver(
                self.workdir,
                config.keep_checkpoints,
                start_step,
                self.best_metric,
                self._report_checkpoint,
            ) as saver,
            StepProfiler(self.workdir.path, config.profile_step) as profiler,
        ):

            def save_checkpoint(step: int, state: TrainState) -> None:
                if step > saver.last_step:
                    self._check_error_counts(state, step)
                    log.sync_files()  # a resume never logs these steps again
                    saver.save_checkpoint(step, state)
                    interrupts.record_save()

            def evaluate_if_due(step: int, state: TrainState) -> bool:
                """Returns whether the run stops early."""
                if not self.scorer or not self._is_interval_step(step, config.eval_every):
                    return False
                self.scorer.score_step(state, step, log, saver, save_checkpoint)
                return self.scorer.should_stop(step, log, saver.scores)

            stop_signal = 0
            stops_early = False
            if start_step and self.scorer:  # a kill may fall between a save and its evaluation
                self.scorer.rescore_checkpoints(saver, self.mesh)
                stops_early = evaluate_if_due(start_step, state)
            # Only a jitted function, and not a compiled one, names the operation that made a NaN.
            debug_step = self.builder.create_step(self.accumulation)
            for step, batch in enumerate(() if stops_early else batches, start_step + 1):
                if (shape := batch["image"].shape) not in self.compiled_steps:
                    with log.pause_timer():
                        self.compiled_steps[shape] = self._compile_step(
                            state, batch, self.accumulation
                        )
                if step == start_step + 1:
                    log.reset_timer(start_step)
                profiler.on_step_begin(step)
                train_step = debug_step if jax.config.jax_debug_nans else self.compiled_steps[shape]
                state = train_step(state, batch, self.builder.compute_step_inputs(state.step))
                batches.track_step_output(state.step)
                log.advance_progress()
                profiler.on_step_end(step, state)
                if self._is_interval_step(step, config.log_every):
                    metrics = self._compute_train_metrics(state, step)
                    idle_seconds = max(hosts.all_gather_json(batches.pop_idle_seconds()))
                    log.log_train_metrics(step, metrics, idle_seconds)
                    self._check_error_counts(state, step)
                    zeros = create_zero_totals(state.loss_terms)
                    state = state._replace(**put_on_devices(zeros, self.mesh))

                check_lock()
                saver.check_for_errors()
                stop_signal, is_save_overdue = interrupts.poll_requests()
                is_save_due = is_save_overdue or self._is_interval_step(
                    step, config.checkpoint_every
                )
                if stop_signal or is_save_due:
                    save_checkpoint(step, state)
                if stop_signal or (stops_early := evaluate_if_due(step, state)):
                    break

            log.sync_files()
            with hosts.propagate_errors():  # and no host exits before the last save is complete
                saver.finalize_checkpoints()

        if stop_signal:
            raise Stopped(stop_signal, f"Saved step {saver.last_step} in {self.workdir.path}")
        if stops_early and saver.last_step < self.steps.stop:
            logger.info(
                f"Stopped early: {self.best_metric.name} has not improved in"
                f" {config.early_stopping_rounds} evaluations"
            )
        logger.info(f"Finished {saver.last_step} steps in {self.workdir.path}")
        if saver.best_step:
            logger.info(
                f"The best checkpoint is step {saver.best_step};"
                f" use_checkpoint is {config.use_checkpoint}"
            )
        return log.evaluations[-1] if log.evaluations else {}

    def _is_interval_step(self, step: int, interval: int | None) -> bool:
        """Whether `step` is the last, or a multiple of `interval`, which defaults to an epoch."""
        return step == self.steps.stop or step % (interval or self.steps_per_epoch) == 0

    def _compile_step(self, state: TrainState, batch: Batch, microbatch_count: int) -> Compiled:
        with report_progress(f"Compiling the training step with accumulation={microbatch_count}"):
            return executables.compile_function(
                self.builder.create_step(microbatch_count),
                self.task.identify_function(f"train_step {microbatch_count}"),
                state,
                batch,
                self.builder.compute_step_inputs(state.step),
            )

    def _create_scorer(self, dataset: Dataset) -> CheckpointScorer:
        config = self.config
        evaluator = self.task.create_evaluator(dataset, self.mesh)

        def evaluate_params(params: Params, sample_count: int) -> EvaluationResult:
            result = evaluator(params, sample_count)
            max_fraction = config.data.max_unreadable
            input_pipeline.check_unreadable_count(dataset, result.unreadable_count, max_fraction)
            scalars = result.get_scalars("eval")
            is_required = config.best_metric or config.early_stopping_rounds
            if is_required and self.best_metric.name not in scalars:
                raise UserError(
                    f"evaluation on {dataset.name} gives no {self.best_metric.name}: set"
                    f" best_metric to one of {', '.join(scalars)}"
                )
            return result

        def write_report(result: EvaluationResult, step: int) -> None:
            self.task.write_report(result, self.workdir.path, f"{self.workdir.path} at step {step}")

        preprocessing = [config[key] for key in FIELD_CONFIG_KEYS.values()]
        settings = dict(config.get(config.task, {}).items())
        return CheckpointScorer(
            evaluate_params,
            write_report,
            hash_evaluation(dataset, preprocessing, settings),
            self.best_metric,
            config.use_checkpoint,
            config.early_stopping_rounds,
            self.steps.stop,
        )

    def _start_callbacks(self) -> contextlib.ExitStack:
        """Begins each callback, and returns the context that ends them."""
        with contextlib.ExitStack() as stack:
            with hosts.propagate_errors():
                for callback in self.callbacks:
                    callback.on_train_begin(self.config, self.workdir.path, self.steps.start)
                    stack.callback(callback.on_train_end)
            return stack.pop_all()

    def _report_checkpoint(self, step: int, directory: Path) -> None:
        for callback in self.callbacks:
            callback.on_checkpoint(step, directory)

    def _check_error_counts(self, state: TrainState, step: int) -> None:
        """Stops the run after too many unreadable images or non-finite steps."""
        config = self.config
        input_pipeline.check_unreadable_count(
            self.train_dataset, int(state.totals["most_unreadable"]), config.data.max_unreadable
        )
        if int(state.skipped_in_a_row) >= config.max_skipped_steps:
            raise UserError(
                f"by step {step}, {config.max_skipped_steps} steps in a row had a loss or gradient"
                " that was not finite: try a lower --config.learning_rate, with --allow_changes"
            )

    def _compute_train_metrics(self, state: TrainState, step: int) -> dict[str, float]:
        """Returns the means since the last log line. The host waits for the devices here."""
        totals, loss_terms = jax.device_get((state.totals, state.loss_terms))
        step_count = float(totals["applied"]) or math.nan
        return {
            "train/loss": float(totals["loss"]) / step_count,
            **{
                f"train/loss/{name}": float(total) / step_count
                for name, total in loss_terms.items()
            },
            "train/grad_norm": float(totals["grad_norm"]) / step_count,
            "train/learning_rate": float(self.builder.optimizer.schedule(step - 1)),
            "train/epoch": step / self.steps_per_epoch,
            "train/skipped_steps": int(totals["skipped"]),
            "train/unreadable_images": int(totals["most_unreadable"]),
        }
