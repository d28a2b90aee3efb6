"""Parses the flags that other libraries define: absl logging, JAX options and config overrides."""

import ast
import re
from collections.abc import Sequence

from absl import flags, logging
from ml_collections import ConfigDict, config_flags

from swin_jax.errors import UserError
from swin_jax.logging_setup import PACKAGE_LOGGER_NAME, get_logger

_PROGRAM_NAME = "swin-jax"
_ELEMENT_FLAG_PATTERN = re.compile(r"--config\.(?P<key>[^=\[]+)\[(?P<index>-?\d+)\]=(?P<value>.*)")


def apply_library_flags(arguments: Sequence[str]) -> list[str]:
    """Expands --flagfile, applies absl's logging flags and --jax_*, and returns other arguments."""
    library_flags = flags.FlagValues()
    try:
        arguments = library_flags.read_flags_from_files(list(arguments))
        uses_jax = any(re.match(r"--(no)?jax_", argument) for argument in arguments)
        if uses_jax:
            import jax  # slow to import

            if "jax_debug_nans" not in flags.FLAGS:
                jax.config.config_with_absl()
        logging_flags = flags.FLAGS.get_flags_for_module(logging.__name__)
        jax_flags = [flags.FLAGS[name] for name in flags.FLAGS if name.startswith("jax_")]
        for flag in [*logging_flags, *jax_flags]:
            flag.present = 0
            library_flags[flag.name] = flag
        remaining = library_flags([_PROGRAM_NAME, *arguments], known_only=True)[1:]
    except flags.Error as error:
        raise UserError(str(error)) from error

    for flag in jax_flags:
        if flag.present:
            jax.config.update(flag.name, flag.value)
    if any(flag.present for flag in logging_flags):
        _start_absl_logging()
    return remaining


def _start_absl_logging() -> None:
    """Configures logging as `absl.app.run` does, and honours --log_dir."""
    flags.FLAGS.mark_as_parsed()
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(logging.INFO)
    logging.use_absl_handler()
    if flags.FLAGS.log_dir:
        get_logger(PACKAGE_LOGGER_NAME).propagate = True  # to absl's handler on the root logger
        logging.get_absl_handler().use_absl_log_file(_PROGRAM_NAME)


def find_overridden_keys(arguments: Sequence[str]) -> set[str]:
    """Returns the config keys that --config.KEY and --noconfig.KEY flags name."""
    matches = (re.match(r"--(?:no)?config\.([^=\[]*)", argument) for argument in arguments)
    return {match[1] for match in matches if match}


def apply_config_flags(
    config: ConfigDict, arguments: Sequence[str]
) -> tuple[ConfigDict, list[str]]:
    """Applies the --config.KEY=VALUE flags, then the --config.KEY[INDEX]=VALUE flags.

    Returns:
        The updated config and the positional arguments.
    """
    element_flags = [match for match in map(_ELEMENT_FLAG_PATTERN.fullmatch, arguments) if match]
    arguments = [
        argument for argument in arguments if not _ELEMENT_FLAG_PATTERN.fullmatch(argument)
    ]
    # Keep each key's last occurrence. ml_collections would concatenate repeated tuple values.
    keys = [
        argument.partition("=")[0] if re.match(r"--config\..+=", argument) else None
        for argument in arguments
    ]
    last_indices = {key: index for index, key in enumerate(keys)}
    argv = [_PROGRAM_NAME]
    argv += [
        arguments[index] for index, key in enumerate(keys) if not key or last_indices[key] == index
    ]
    flag_values = flags.FlagValues()
    try:
        flag = config_flags.DEFINE_config_dict(
            "config", config, flag_values=flag_values, sys_argv=argv
        )
        remaining = flag_values(argv)[1:]
    except flags.UnrecognizedFlagError as error:
        raise UserError(
            f"unknown flag --{error.flagname}: set config keys with --config.KEY=VALUE"
        ) from error
    except (flags.Error, TypeError, ValueError, SyntaxError, KeyError, IndexError) as error:
        raise UserError(str(error)) from error
    for match in element_flags:
        _set_tuple_element(flag.value, match["key"], int(match["index"]), match["value"])
    return flag.value, remaining


def _set_tuple_element(config: ConfigDict, key: str, index: int, text: str) -> None:
    """Sets `config[key][index]` from `text`. ml_collections supports this only for lists."""
    elements = config[key]
    if not isinstance(elements, tuple | list) or not -len(elements) <= index < len(elements):
        raise UserError(
            f"{key} is {elements!r}, which has no element {index}: set the entire value with"
            f" --config.{key}=VALUE"
        )
    updated = list(elements)
    try:
        updated[index] = text if isinstance(updated[index], str) else ast.literal_eval(text)
    except (ValueError, SyntaxError) as error:
        raise UserError(f"{key}[{index}] must be a number, not {text!r}") from error
    config.update_from_flattened_dict({key: type(elements)(updated)})
