"""Compiles per-pixel loops with Numba on their first call."""

import functools
import inspect
import pickle
import zlib
from collections.abc import Callable
from typing import Any


def jit_compile(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that compiles a function lazily and caches the code in __pycache__.

    Args:
        signature: The argument types in Numba's notation.
    """

    def decorator(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def compile_function() -> Callable[..., Any]:
            import llvmlite.binding
            import numba  # slow to import

            # Numba uses one cache file name for all versions of a function, so a killed process
            # or a race could load the wrong code. A hash in the name keeps the versions separate.
            source = inspect.getsource(inspect.getmodule(function))  # type: ignore[arg-type]
            cpu_features = llvmlite.binding.get_host_cpu_features().flatten()
            cache_key = source + numba.__version__ + cpu_features
            function.__qualname__ = f"{function.__name__}_{zlib.crc32(cache_key.encode()):x}"
            jit = functools.partial(numba.njit, signature, nogil=True, error_model="numpy")
            try:
                return jit(cache=True)(function)
            except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):  # no usable cache
                return jit()(function)

        return functools.wraps(function)(lambda *arguments: compile_function()(*arguments))

    return decorator
