"""Stores compiled functions, so that a second start of a command neither traces nor lowers them.

JAX's own cache is keyed by the lowered program. This one is keyed by what determines that program:
the source, the config and the arguments' types. Python code can change a function in ways that no
such key shows, so it is used only while `fingerprint.is_code_unmodified()`.
"""

import collections
import contextlib
import copyreg
import hashlib
import pickle
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jax.stages import Compiled, Lowered, Wrapped

from swin_jax.disk_cache import DiskCache, get_cache_directory
from swin_jax.models import fingerprint

_MAX_CACHE_BYTES = 2e9
_CACHE_HIT_EVENT = "/jax/compilation_cache/cache_hits"

_event_counts: collections.Counter[str] = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: _event_counts.update([event]))
# JAX compares this singleton by identity. With an unpickled copy in their types, the outputs of a
# loaded executable could not be differentiated when a step is traced for another shape.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


class Identity(NamedTuple):
    """A description of all that a jitted function closes over, and its compiler options."""

    description: str
    compiler_options: dict[str, bool]


def _get_cache() -> DiskCache | None:
    """Returns the cache, or None where it is disabled or could hold a wrong executable."""
    is_debugging = jax.config.jax_debug_nans or jax.config.jax_disable_jit
    is_supported = jax.process_count() == 1 and jax.config.jax_enable_compilation_cache
    if is_supported and not is_debugging and fingerprint.is_code_unmodified():
        return DiskCache(get_cache_directory() / "executables", _MAX_CACHE_BYTES)
    return None


def compile_function(function: Wrapped, identity: Identity, *arguments: Any) -> Compiled:
    """Returns `function` compiled for `arguments`, from the cache if that is enabled.

    Args:
        function: A jitted function that runs on all local devices.
        identity: What distinguishes `function` from others.
        *arguments: Pytrees of arrays.
    """
    if (cache := _get_cache()) is None:
        return function.lower(*arguments).compile()
    types = _describe_types(arguments)
    context = [jax.devices(), jax.tree.structure(arguments), identity.compiler_options]
    source_key = repr([fingerprint.compute_fingerprint(), identity.description, types, context])
    stored_key = cache.read_value(source_key)
    if stored_key and (compiled := _load_executable(cache, stored_key.decode())):
        return compiled

    # Runs that lower to the same program, such as those of a sweep, share its executable.
    lowered = function.lower(*arguments)
    context += [fingerprint.compute_platform_fingerprint(), lowered.out_tree]
    program_key = _hash_program(lowered, context)
    cache.write_value(source_key, program_key.encode())
    if compiled := _load_executable(cache, program_key):
        return compiled
    previous_hit_count = _event_counts[_CACHE_HIT_EVENT]
    compiled = lowered.compile()
    # A CPU executable that JAX has loaded from its own cache serializes without its machine code.
    if _event_counts[_CACHE_HIT_EVENT] == previous_hit_count:
        with contextlib.suppress(ValueError, NotImplementedError):  # JAX cannot serialize it
            content = pickle.dumps(serialize_executable.serialize(compiled))
            cache.write_value(program_key, zlib.compress(content, level=1))
    return compiled


def _hash_program(lowered: Lowered, context: Any) -> str:
    """Covers the large constants too, which JAX keeps out of the program's text."""
    digest = hashlib.sha256((lowered.as_text() + repr(context)).encode())
    for constant in lowered._lowering.const_args:
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _load_executable(cache: DiskCache, program_key: str) -> Compiled | None:
    if not (content := cache.read_value(program_key)):
        return None
    try:
        return serialize_executable.deserialize_and_load(*pickle.loads(zlib.decompress(content)))
    except jax.errors.JaxRuntimeError:  # for example, after a driver update
        return None


def _describe_types(arguments: Any) -> tuple[Any, ...]:
    leaves = jax.tree.leaves(arguments)
    return tuple((jax.typeof(leaf), getattr(leaf, "sharding", None)) for leaf in leaves)


def wrap_function(function: Wrapped, identity: Identity) -> Callable[..., Any]:
    """Returns `function`, which here uses `compile_function` for each type of its arguments."""
    if _get_cache() is None:
        return function
    compiled_by_types: dict[tuple[Any, ...], Compiled] = {}

    def run_compiled(*arguments: Any) -> Any:
        types = _describe_types(arguments)
        if types not in compiled_by_types:
            compiled_by_types[types] = compile_function(function, identity, *arguments)
        return compiled_by_types[types](*arguments)

    return run_compiled
