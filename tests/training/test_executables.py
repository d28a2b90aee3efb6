"""Tests what distinguishes two stored executables."""

import math

import jax
import numpy as np
import pytest

from swin_jax.models import fingerprint
from swin_jax.training import executables
from swin_jax.training.mesh import create_mesh, get_batch_sharding, get_replicated_sharding


@pytest.fixture(autouse=True)
def enable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fingerprint, "_is_code_unmodified", True)


def test_functions_that_differ_only_in_a_large_constant_have_separate_executables():
    x = np.ones(4096, np.float32)
    for offset in (0, 1, 0, 1):
        table = np.arange(4096, dtype=np.float32) + offset
        function = jax.jit(
            lambda x, table=table: x * table, in_shardings=get_replicated_sharding(create_mesh())
        )
        identity = executables.Identity(f"offset {offset}", {})
        np.testing.assert_array_equal(executables.wrap_function(function, identity)(x), table)


def test_wrapped_function_accepts_another_sharding():
    function = executables.wrap_function(jax.jit(lambda x: 3 * x + 7), executables.Identity("", {}))
    for get_sharding in (get_replicated_sharding, get_batch_sharding):
        x = jax.device_put(np.arange(8), get_sharding(create_mesh()))
        np.testing.assert_array_equal(function(x), 3 * np.arange(8) + 7)


def test_output_of_a_loaded_executable_can_be_differentiated():
    x = jax.device_put(np.ones(3, np.float32), get_replicated_sharding(create_mesh()))
    identity = executables.Identity("", {})
    executables.compile_function(jax.jit(lambda x: 5 * x + 11), identity, x)
    y = executables.compile_function(None, identity, x)(x)  # a miss would fail to trace None
    np.testing.assert_array_equal(jax.grad(lambda y: (y * x).sum())(y), x)


def test_cache_is_disabled_after_the_command():
    with fingerprint.assume_code_unmodified(start_time=math.inf):
        assert executables._get_cache()
    assert not executables._get_cache()
    with fingerprint.assume_code_unmodified(start_time=0):  # every file was edited since
        assert not executables._get_cache()
