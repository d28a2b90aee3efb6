"""--mode=eval: scores weights on an entire split."""

import json
import os
from typing import Any

from ml_collections import ConfigDict

from swin_jax import input_pipeline, storage, tasks
from swin_jax.configs.checks import flatten_config
from swin_jax.errors import UserError
from swin_jax.inputs import holdout, sources, splits
from swin_jax.inputs.dataset import Dataset
from swin_jax.inputs.preprocessing import FIELD_CONFIG_KEYS
from swin_jax.logging_setup import get_logger
from swin_jax.split_history import load_history
from swin_jax.tasks import resolve
from swin_jax.training import compilation, hosts, logs
from swin_jax.training.mesh import create_mesh, explain_out_of_memory, put_on_devices
from swin_jax.training.metrics import create_record, format_metrics
from swin_jax.training.workdir import Workdir

logger = get_logger(__name__)

_SCORES_FILE = "scores.json"
_KEYS_WITHOUT_EFFECT = ("model.name", "model.drop_path")


@explain_out_of_memory()
def evaluate(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    output: str | os.PathLike[str] | None = None,
    prefer_init_from: bool = False,
    overwrite: bool = False,
) -> dict[str, float]:
    """Scores the workdir's checkpoint or, if it has none, `config.init_from`.

    An unreadable image is an error, which is raised once all the others have been scored.

    Args:
        config: From `configs.load`. Its unset keys come from the weights.
        workdir: The run's directory. The scores are appended to its metrics.jsonl.
        output: The directory for the report. The default is the workdir's eval/.
        prefer_init_from: Uses `config.init_from` even if the workdir has a checkpoint.
        overwrite: Replaces files of the same names in `output`. Otherwise they are an error.

    Returns:
        The metrics, under keys such as "eval/top1".
    """
    with hosts.propagate_errors():
        tasks.check_values(config)
        run = Workdir(workdir)
        config, weights = resolve.load_inference_weights(config, workdir, prefer_init_from)
        dataset = _open_unseen_split(config, weights.workdir or (run if run.has_run() else None))
        task_class = tasks.get_definition(config.task).import_task_class()
        weights = task_class.prepare_eval_weights(weights, dataset)
        directory = storage.parse_path(output or run.path / "eval")
        may_replace = overwrite or directory == run.path / "eval" or run.is_located_at(directory)
        if hosts.is_primary_process() and not may_replace:
            storage.check_no_overwrite(directory, [_SCORES_FILE, *task_class.report_files])
    selections = hosts.all_gather_json([weights.step, dataset.identity])
    if any(selection != selections[0] for selection in selections):
        raise UserError("the hosts found different checkpoints or images to evaluate")
    task_class.check_data(config, weights.class_names, None, dataset)
    with hosts.propagate_errors():
        if hosts.is_primary_process():
            storage.make_directory(directory)

    compilation.enable_compilation_cache()
    kernels, _ = compilation.select_kernels(config, weights.architecture, is_training=False)
    task = task_class(config, weights.class_names, kernels)
    mesh = create_mesh()
    evaluator = task.create_evaluator(dataset, mesh)
    logger.info(task.describe_model(mesh))
    logger.info(f"Evaluating on {dataset}")
    result = evaluator(put_on_devices(weights.params, mesh), 0)
    input_pipeline.check_unreadable_count(
        dataset, result.unreadable_count, config.data.max_unreadable
    )
    scores = result.get_scalars("eval")
    logger.info(format_metrics(scores))
    if hosts.is_primary_process():
        values = scores | {"weights": weights.origin, "data": dataset.name}
        if weights.workdir and (changes := _find_changed_settings(config, weights.workdir)):
            values["changes"] = changes
        content = json.dumps(create_record(weights.step, values))
        storage.write_atomically(directory / _SCORES_FILE, f"{content}\n".encode())
        _append_scores(run, weights.step, values, is_optional=bool(output))
        paths = task.write_report(result, directory, f"{weights.origin}\non {dataset.name}")
        logger.info(" ".join(["Wrote", *map(str, paths or [directory / _SCORES_FILE])]))
    if result.unreadable_count:
        raise UserError(
            f"these scores leave out {result.unreadable_count} of {dataset.size:,} images,"
            " named above"
        )
    return scores


def _find_changed_settings(config: ConfigDict, run: Workdir) -> dict[str, Any]:
    """Returns the settings that affect a score and differ from those that `run` trained with."""
    trained = flatten_config(resolve.resolve_config(tasks.restore_config(run.read_config())))
    prefixes = ("model.", f"{config.task}.", *FIELD_CONFIG_KEYS.values())
    return {
        key: value
        for key, value in flatten_config(config).items()
        if key.startswith(prefixes) and value != trained[key] and key not in _KEYS_WITHOUT_EFFECT
    }


def _open_unseen_split(config: ConfigDict, run: Workdir | None) -> Dataset:
    """Returns the split to evaluate on, without any images that `run` was trained on."""
    data = config.data
    request = tasks.create_source_request(config)
    if not run or data.eval_split:
        names, open_split = sources.open_source(request)
        return open_split(splits.select_eval_name(data, names))
    names, open_split = sources.open_source(request.inherit_file_filter(run.read_config().data))
    training_data = run.read_data_metadata()
    name = splits.select_eval_name(data, names, fallback=data.train_split)
    dataset = None
    if names and name != data.train_split:
        if training_data["held_out"] and data.train_split in names:
            dataset = open_split(data.train_split)  # the validation split appeared after training
        if dataset is None or dataset.identity != training_data["identity"]:
            dataset = open_split(name)
            history = load_history(run, dataset, is_scored=False)
            has_started = not training_data["held_out"]
            return splits.exclude_trained_images(dataset, name, history, has_started)
    dataset = dataset or open_split(name)
    unseen = holdout.exclude_trained(dataset, load_history(run, dataset, is_scored=True))
    if unseen is None:
        raise UserError(
            f"the run was trained on {dataset.name}: give other images as --config.data.source, or"
            " score all of these with --config.data.eval_split=train"
        )
    if names and unseen is dataset:  # the training split of another dataset
        splits.select_eval_name(data, names)  # raises the error that it has no validation split
    return unseen


def _append_scores(run: Workdir, step: int, values: dict[str, Any], is_optional: bool) -> None:
    """With --output, which has the scores too, the workdir may be read-only."""
    try:
        logs.append_metrics(run, step, values)
    except (OSError, UserError) as error:
        if not is_optional:
            raise
        logger.info(f"Not adding the scores to {run.metrics_file}: {error}")
