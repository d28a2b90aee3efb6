"""--mode=predict: runs a model on image files."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ml_collections import ConfigDict

from swin_jax import storage, tasks
from swin_jax.errors import UserError, escape_unprintable
from swin_jax.inputs.sources import image_folder
from swin_jax.logging_setup import get_logger
from swin_jax.tasks import resolve
from swin_jax.tasks.task import Prediction, Task
from swin_jax.training import compilation, hosts
from swin_jax.training.mesh import explain_out_of_memory
from swin_jax.training.workdir import Workdir

logger = get_logger(__name__)

Location = str | os.PathLike[str]

_PREDICTIONS_FILE = "predictions.jsonl"
_MAX_PATH_COLUMN_WIDTH = 100


@explain_out_of_memory()
def predict(
    config: ConfigDict,
    workdir: Location,
    inputs: Location | Iterable[Location],
    *,
    output: Location | None = None,
    prefer_init_from: bool = False,
    return_predictions: bool = True,
    overwrite: bool = False,
) -> list[Prediction]:
    """Predicts with the weights that `evaluation.evaluate` would use, and prints a table.

    Several hosts divide the images among them. An unreadable image is an error, which is raised
    once all the others have been processed.

    Args:
        config: From `configs.load`. Its unset keys come from the weights.
        workdir: The run's directory.
        inputs: Image files, or directories to search at any depth.
        output: The directory for predictions.jsonl and the visualizations.
        prefer_init_from: Uses `config.init_from` even if the workdir has a checkpoint.
        return_predictions: If False, returns [], so that memory does not grow with the inputs.
        overwrite: Replaces files of the same names in `output`. Otherwise they are an error.

    Returns:
        Each image's line of predictions.jsonl, in the order of the inputs.
    """
    with hosts.propagate_errors():
        tasks.check_values(config)
        directory = storage.parse_path(output) if output else None
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        for path in map(storage.parse_path, inputs):
            if not storage.path_exists(path):  # before the weights are downloaded
                raise UserError(f"no image or directory at {path}")
        config, weights = resolve.load_inference_weights(config, workdir, prefer_init_from)
        task_class = tasks.get_definition(config.task).import_task_class()
        own_files = (*task_class.report_files, *task_class.prediction_files)
        paths = image_folder.collect_image_files(inputs, excluded_names=own_files)
        if directory:
            if not overwrite:
                _check_output_directory(directory, task_class, Workdir(workdir))
            output_directories = [directory / name for name in task_class.visualization_directories]
            paths = _exclude_directories(paths, output_directories)
            storage.make_directory(directory)
    if len(set(hosts.all_gather_json(f"{weights.step} {len(paths)}"))) > 1:
        raise UserError("the hosts found different checkpoints or numbers of images")
    compilation.enable_compilation_cache()
    kernels = "plain"  # decoding limits the speed here, so "auto" would not repay its validation
    if config.kernels != "auto":
        kernels, _ = compilation.select_kernels(config, weights.architecture, is_training=False)
    task = task_class(config, weights.class_names, kernels)

    predictions: dict[str, Prediction] = {}
    errors = []
    path_width = min(max(len(escape_unprintable(path)) for path in paths), _MAX_PATH_COLUMN_WIDTH)
    with (
        storage.stage_directory(directory) if directory else contextlib.nullcontext() as local,
        tempfile.TemporaryFile("w+") as lines,  # so that a failure leaves earlier results intact
    ):
        for count, (path, result) in enumerate(task.predict_files(weights.params, paths, local), 1):
            if isinstance(result, UserError):
                errors.append(result)
                row = "unreadable"
            else:
                row = task.format_table_row(result)
                prediction = {"image": path, **result}
                lines.write(json.dumps(prediction) + "\n")
                if return_predictions:
                    predictions[path] = prediction
            print(f"{escape_unprintable(path):<{path_width}}  {row}")
            # Inside the loop, so that it precedes any last visualization.
            if local and len(errors) < count == len(paths) and hosts.is_primary_process():
                storage.copy_stream_atomically(lines, local / _PREDICTIONS_FILE)
    if directory and len(errors) < len(paths):
        logger.info(f"Wrote {_PREDICTIONS_FILE} and any visualizations to {directory}")
    if errors:
        raise UserError(f"{len(errors)} of {len(paths)} images have no prediction: {errors[0]}")
    return [predictions[path] for path in paths] if return_predictions else []


def _check_output_directory(directory: Path, task_class: type[Task], workdir: Workdir) -> None:
    """A workdir's own reports may be replaced."""
    names = list(task_class.visualization_directories)
    if not workdir.is_located_at(directory):
        names += [_PREDICTIONS_FILE, *task_class.prediction_files]
    storage.check_no_overwrite(directory, names)


def _exclude_directories(paths: list[str], directories: list[Path]) -> list[str]:
    """Omits the files below `directories`, which prediction writes to."""
    prefixes = tuple(f"{storage.resolve_path(directory)}/" for directory in directories)

    def is_excluded(path: str) -> bool:
        return str(storage.resolve_path(storage.parse_path(path))).startswith(prefixes)

    if prefixes:
        paths = [path for path in paths if not is_excluded(path)]
    if not paths:
        raise UserError("these images are earlier predictions: use another --output")
    return paths
