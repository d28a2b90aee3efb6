"""The built-in configs. Each file's `get_config()` returns a modified `base.get_config()`."""

import re
import runpy
from pathlib import Path

from ml_collections import ConfigDict

from swin_jax.errors import UserError


def list_builtin_configs() -> dict[str, Path]:
    """Returns the path of each built-in config by its name."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    support_modules = ("__init__", "base", "checks")
    return {file.stem: file for file in files if file.stem not in support_modules}


def split_config_name(name_or_path: str) -> list[str]:
    """Splits "NAME:ARGUMENT" into both parts. Without an argument, returns only the name."""
    return re.split(r":(?=\w+$)", name_or_path)


def load(name_or_path: str) -> ConfigDict:
    """Returns the result of a config file's `get_config`.

    Args:
        name_or_path: A built-in config such as "swin_b", or the path of a Python file. A suffix
            after a colon is passed to `get_config`, as in "mask_rcnn_swin_t:1x".
    """
    name, *arguments = split_config_name(name_or_path)
    path = list_builtin_configs().get(name, Path(name).expanduser())
    if not path.is_file():
        builtin_names = ", ".join(list_builtin_configs())
        raise UserError(f"no config {name_or_path!r}: give a Python file or one of {builtin_names}")
    try:
        config = runpy.run_path(str(path))["get_config"](*arguments)
    except Exception as error:  # a user's config file can raise any exception
        raise UserError(f"{path}: get_config() failed: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path}: get_config() must return a ConfigDict")
    return config
