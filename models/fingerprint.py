"""Identifies the code and the hardware that a compiled program or a timing is valid for."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "einops", "numpy")
_DEVICE_LIBRARY_PREFIXES = ("nvidia", "libtpu", "jax-", "jax_")
_VARIABLE_PREFIXES = ("JAX_", "XLA_", "FLAX_", "LIBTPU_", "MOSAIC_", "NVIDIA_TF32_")


_is_code_unmodified = False


@contextlib.contextmanager
def assume_code_unmodified(start_time: float) -> Iterator[None]:
    """A context in which no user code patches the package, whose import began at `start_time`."""
    global _is_code_unmodified
    compute_fingerprint()
    # The source of a module that was edited after its import would not describe the running code.
    _is_code_unmodified = all(file.stat().st_mtime < start_time for file in list_source_files())
    try:
        yield
    finally:
        _is_code_unmodified = False


def is_code_unmodified() -> bool:
    """Whether `compute_fingerprint` describes the model that this process runs."""
    return _is_code_unmodified


def list_source_files(directory: Path = _PACKAGE_DIRECTORY) -> Iterator[Path]:
    """Yields the modules of this package and of its subpackages, in a fixed order."""
    yield from sorted(directory.glob("*.py"))
    for init_file in sorted(directory.glob("*/__init__.py")):
        yield from list_source_files(init_file.parent)


@functools.cache
def compute_platform_fingerprint() -> str:
    """Returns a hash of the libraries' versions, their environment variables and the device."""
    import llvmlite.binding

    device = jax.local_devices()[0]
    libraries = list(_LIBRARIES)
    if device.platform != "cpu":
        names = {distribution.name or "" for distribution in importlib.metadata.distributions()}
        libraries += sorted(name for name in names if name.startswith(_DEVICE_LIBRARY_PREFIXES))
    description = [
        sys.version,
        [(name, importlib.metadata.version(name)) for name in libraries],
        sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES)),
        device.device_kind,
        device.client.platform_version,
        llvmlite.binding.get_host_cpu_features().flatten() if device.platform == "cpu" else "",
    ]
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


@functools.cache
def compute_fingerprint() -> str:
    """Returns a hash of the platform, the package's source and the variables that it names."""
    source = b"".join(file.read_bytes() for file in list_source_files())
    variables = sorted(item for item in os.environ.items() if _is_quoted(item[0], source))
    description = [compute_platform_fingerprint(), variables]
    return hashlib.sha256(source + json.dumps(description).encode()).hexdigest()


def _is_quoted(name: str, source: bytes) -> bool:
    is_variable_name = name.strip("_") != ""  # shells set `_` to the path of the last command
    return is_variable_name and any(os.fsencode(f"{q}{name}{q}") in source for q in "\"'")
