"""Train, evaluate, run or export a Swin Transformer."""

import argparse
import contextlib
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ml_collections import ConfigDict

from swin_jax import command_line, configs, tasks
from swin_jax.configs import base
from swin_jax.configs.checks import check_keys
from swin_jax.errors import Stopped, UserError, escape_unprintable
from swin_jax.inputs.preprocessing import FIELD_CONFIG_KEYS
from swin_jax.training.workdir import Workdir

_START_TIME = time.time()
_DATA_LOCATION_KEYS = ("source", "tfds_dir", "train_split", "eval_split")


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _create_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="swin-jax",
        usage="%(prog)s [options] [--config.KEY=VALUE ...] [IMAGE_OR_DIRECTORY ...]",
        description=__doc__,
        epilog="Override any setting with --config.KEY=VALUE, as in --config.batch_size=256 or"
        " --config.data.source=DIRECTORY. docs/reference.md lists the keys. JAX's --jax_* flags,"
        " absl's logging flags and --flagfile also work.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        help=f"a Python file or one of {', '.join(configs.list_builtin_configs())};"
        " optional if --workdir holds a run or, except to train, --config.init_from is given",
    )
    parser.add_argument(
        "--mode",
        choices=("train", "eval", "predict", "export"),
        default="train",
        help="default: train; predict runs on each IMAGE_OR_DIRECTORY",
    )
    parser.add_argument(
        "--workdir", help="directory for checkpoints and logs; default: runs/CONFIG"
    )
    parser.add_argument("--output", help="directory for what eval, predict or export writes")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace files of the same names in --output"
    )
    parser.add_argument(
        "--format", help="the library to export for, such as timm; leave it out to list them all"
    )
    parser.add_argument(
        "--allow_changes",
        action="store_true",
        help="resume although the settings or data differ from those that the run was started with",
    )
    cluster = parser.add_argument_group("several hosts, other than on Cloud TPU, Slurm or Open MPI")
    cluster.add_argument("--coordinator_address", metavar="HOST:PORT", help="of process 0")
    cluster.add_argument(
        "--num_processes", type=int, metavar="N", help="1 runs alone on any cluster's host"
    )
    cluster.add_argument("--process_id", type=int, metavar="I", help="from 0 to N - 1")
    return parser


def _load_config(
    args: argparse.Namespace, run: Workdir, overridden_keys: Collection[str]
) -> ConfigDict:
    """Returns the config, with every task's section, before the --config.KEY=VALUE flags."""
    uses_init_from = args.mode != "train" and "init_from" in overridden_keys
    if args.config:
        config = tasks.add_task_sections(configs.load(args.config))
    elif args.workdir and run.has_run():
        config = tasks.restore_config(run.read_config())
    elif uses_init_from:
        config = tasks.add_task_sections(base.get_config())
    else:
        raise UserError("give --config (try --config=quickstart), or a --workdir that holds a run")
    if args.mode != "train":
        tasks.check_values(config)
        own_run = run if run.has_run() and not uses_init_from else None
        _defer_to_weights(config, bool(args.config), own_run)
    return config


def _defer_to_weights(config: ConfigDict, is_from_file: bool, run: Workdir | None) -> None:
    """Unsets the keys that trained weights determine. The data comes from their `run`, if any."""
    defaults = base.get_config()
    if not is_from_file:  # a run's kernels were selected for the machine that it trained on
        config.kernels = "auto"
    if run or not is_from_file:
        keys = [f"model.{key}" for key in defaults.model if defaults.model[key] is None]
        keys += FIELD_CONFIG_KEYS.values()
        keys += (
            f"{task_name}.{name}"
            for task_name, definition in tasks.TASKS.items()
            for name, setting in definition.settings.items()
            if setting.fixed_by == "weights" or (run and setting.fixed_by == "run")
        )
        config.update_from_flattened_dict(dict.fromkeys(keys))
    elif config.image_size == defaults.image_size:
        config.image_size = None
    if run:
        run_config = run.read_config()
        config.use_checkpoint = run_config.use_checkpoint
        if config.data.source in (None, defaults.data.source):
            config.data.update({key: run_config.data[key] for key in _DATA_LOCATION_KEYS})


def _check_arguments(args: argparse.Namespace, inputs: Sequence[str]) -> None:
    if inputs and args.mode != "predict":
        raise UserError(f"unexpected argument {inputs[0]!r}: only --mode=predict takes images")
    if args.mode == "predict" and not inputs:
        raise UserError("--mode=predict needs image files or directories")
    if args.mode == "export":
        from swin_jax.pretrained import formats  # after the config, which may register a format

        if not (args.format and args.output):
            choices = "|".join(formats.FORMATS)
            raise UserError(f"--mode=export needs --output=DIR and --format={choices}")
        formats.get_format(args.format)
    elif args.format:
        raise UserError("--format is for --mode=export")
    if args.output and args.mode == "train":
        raise UserError("training writes to --workdir, not --output")
    if args.overwrite and not args.output:
        raise UserError("--overwrite is for the files in --output")
    if args.allow_changes and args.mode != "train":
        raise UserError("--allow_changes is for resuming training")
    cluster = (args.coordinator_address, args.num_processes, args.process_id)
    if cluster in ((None, None, None), (None, 1, None)):
        return
    if None in cluster:
        raise UserError("give --coordinator_address, --num_processes and --process_id together")
    if not re.fullmatch(r".+:\d+", args.coordinator_address):
        raise UserError("--coordinator_address must be HOST:PORT")
    if not 0 <= args.process_id < args.num_processes:
        raise UserError(f"--process_id must be from 0 to {args.num_processes - 1}")
    if args.mode == "export":
        raise UserError("--mode=export runs in one process")


def _run_command(argv: Sequence[str] | None, stack: contextlib.ExitStack) -> None:
    arguments = command_line.apply_library_flags(sys.argv[1:] if argv is None else argv)
    args, other_arguments = _create_parser().parse_known_args(arguments)
    overridden_keys = command_line.find_overridden_keys(other_arguments)
    config_name, *config_arguments = configs.split_config_name(args.config or args.mode)
    workdir = args.workdir or Path("runs", "_".join([Path(config_name).stem, *config_arguments]))
    run = Workdir(workdir)
    config = _load_config(args, run, overridden_keys)
    check_keys(config, sorted(overridden_keys))
    config, inputs = command_line.apply_config_flags(config, other_arguments)
    tasks.check_values(config)
    if args.mode == "train" or config.task != base.DEFAULT_TASK:  # else the weights select the task
        tasks.check_overrides(config.task, overridden_keys)
    _check_arguments(args, inputs)

    # Each mode imports JAX, which --help and config errors need not wait for. Code that has already
    # imported it may have patched the model, and so may a user's task when it is imported.
    task_paths = (str(definition.task_class) for definition in tasks.TASKS.values())
    has_user_task = not all(path.startswith("swin_jax.") for path in task_paths)
    is_code_unmodified = "jax" not in sys.modules and not has_user_task
    if args.mode != "export" or args.num_processes == 1:
        from swin_jax.models import fingerprint
        from swin_jax.training import hosts

        hosts.join(args.coordinator_address, args.num_processes, args.process_id)
        hosts.log_process_summary(run.metrics_file)
        if is_code_unmodified:
            stack.enter_context(fingerprint.assume_code_unmodified(_START_TIME))
        if not hosts.is_primary_process():
            sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115 (open until the process ends)
    prefer_init_from = "init_from" in overridden_keys
    options = {
        "output": args.output,
        "prefer_init_from": prefer_init_from,
        "overwrite": args.overwrite,
    }
    if args.mode == "train":
        from swin_jax.train import train_and_evaluate

        train_and_evaluate(config, workdir, allow_changes=args.allow_changes)
    elif args.mode == "eval":
        from swin_jax.evaluation import evaluate

        evaluate(config, workdir, **options)
    elif args.mode == "predict":
        from swin_jax.prediction import predict

        predict(config, workdir, inputs, return_predictions=False, **options)
    else:
        from swin_jax import pretrained
        from swin_jax.tasks.resolve import load_inference_weights

        _, weights = load_inference_weights(config, workdir, prefer_init_from)
        code = pretrained.export(weights, args.format, args.output, overwrite=args.overwrite)
        print(f"Wrote {args.output}. Load it with:\n\n{code}", end="")


def _suppress_orbax_tracebacks() -> None:
    """Orbax's threads print a traceback per array for a failure that is reported in one line."""

    def report_unraisable(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report_unraisable
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda record: not record.exc_info)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line `argv`, and returns the exit code."""
    _suppress_orbax_tracebacks()
    try:
        with contextlib.ExitStack() as stack:
            _run_command(argv, stack)
        return 0
    except Stopped as stop:  # on all hosts at once
        print(f"{stop}. Run the same command to resume.")
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        exit_code, message = 130, "Interrupted. Training resumes if you run the same command."
    except (UserError, OSError) as error:
        exit_code, message = 1, f"error: {escape_unprintable(' '.join(str(error).split()))}"
    except Exception:
        exit_code, message = 1, traceback.format_exc()
    with contextlib.suppress(OSError):  # the output may go to the disk that is full
        print(message, file=sys.stderr, flush=True)
        sys.stdout.flush()
    if hosts := sys.modules.get("swin_jax.training.hosts"):
        hosts.abort_process(exit_code)
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
