"""Tests kernel selection and its supporting code. tests/models/kernels tests the kernels."""

import dataclasses
import inspect
import os
import re
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import tpu_info
from jax.sharding import Mesh

from helpers import create_task, create_tiny_config, read_metric
from swin_jax import models
from swin_jax.errors import UserError
from swin_jax.models import attention, fingerprint
from swin_jax.models.kernels import cudnn, dispatch, selection, trial
from swin_jax.models.kernels.sharding import shard_map_batch
from swin_jax.models.parameters import ParameterInfo
from swin_jax.models.windows import expand_position_bias, get_relative_position_index
from swin_jax.train import train_and_evaluate
from swin_jax.training import peak_flops
from swin_jax.training.mesh import bind_mesh, create_mesh, get_batch_sharding
from swin_jax.training.step import LossOutput
from swin_jax.training.workdir import Workdir
from swin_jax.training_setup import StepBuilder

SMALL_ARCHITECTURE = models.Architecture(32, (2,), (1,), image_size=40)
BFLOAT16 = jnp.dtype("bfloat16")


@pytest.fixture
def mock_gpu(monkeypatch, tmp_path_factory):
    """Replaces cuDNN with JAX's portable attention, and runs the trials in this process."""

    def check_device_support(kernels, *_):
        return "is not supported" if kernels == "fused" else ""

    original = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *x, implementation: original(*x))
    monkeypatch.setattr(selection, "_check_device_support", check_device_support)
    monkeypatch.setattr(selection, "_can_subprocess_use_device", lambda: False)
    monkeypatch.setattr(fingerprint, "_is_code_unmodified", True)
    monkeypatch.setattr(trial, "_VALIDATION_ELEMENT_COUNT", 1)
    monkeypatch.setattr(trial, "_MAX_TIMED_PIXELS", 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def stub_trials(mock_gpu, monkeypatch):
    """Returns the seconds that each back end's trial reports, and the list of trials that ran."""
    seconds = {"cudnn": 1e-3, "plain": 2e-3}
    calls = []

    def run_trial(kernels, architecture, workload):
        calls.append(kernels)
        return trial.TrialResult(seconds=workload and seconds[kernels])

    monkeypatch.setattr(selection, "run_trial", run_trial)
    return seconds, calls


@pytest.mark.parametrize("kernels", ["fused", "cudnn"])
def test_unsupported_kernels_are_rejected_before_workdir_is_written(tmp_path, kernels):
    with pytest.raises(UserError, match=f"kernels={kernels} needs .* GPU.* the device is cpu"):
        train_and_evaluate(create_tiny_config(kernels=kernels), tmp_path)
    assert not Workdir(tmp_path).has_run()


def test_validated_kernels_are_used_and_recorded(mock_gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(peak_flops, "get_peak_flops", lambda dtype: 1e9)
    overrides = {"model.width": 32, "model.depths": (2,), "model.heads": (1,)}
    config = create_tiny_config(kernels="cudnn", steps=2, **overrides)
    train_and_evaluate(config, tmp_path)
    assert "cudnn kernels" in capsys.readouterr().out
    assert Workdir(tmp_path).read_start_records()[0]["kernels"] == "cudnn"

    ((_, images_per_second),) = read_metric(tmp_path, "train/images_per_second")
    ((_, utilization),) = read_metric(tmp_path, "train/share_of_peak")
    multiply_adds = 64 * 32 * (12 + 2 * (12 * 32 + 2 * 16)) + 32 * 1000
    assert utilization == pytest.approx(images_per_second * 3 * 2 * multiply_adds / 1e9)


@pytest.mark.parametrize(
    ("faulty_attention", "message"),
    [
        (
            lambda q, k, v, bias, mask: attention.dot_product_attention(q, k, v, bias, None),
            "has a relative error of",
        ),
        (
            lambda *x: attention.dot_product_attention(*x[:3], jax.lax.stop_gradient(x[3]), x[4]),
            "bias_table",
        ),
        (lambda *x: attention.dot_product_attention(*x) * np.nan, "has a relative error of nan"),
        (lambda *x: 1 / 0, "failed to run on this device"),
    ],
    ids=["no mask", "no bias gradient", "nan", "error"],
)
def test_kernels_that_fail_validation_are_rejected(
    mock_gpu, monkeypatch, faulty_attention, message
):
    monkeypatch.setattr(cudnn, "dot_product_attention", faulty_attention)
    with pytest.raises(ValueError, match=message):
        selection.select_kernels("cudnn", SMALL_ARCHITECTURE, BFLOAT16)


def test_cudnn_merges_windows_into_heads_above_max_batch_size(monkeypatch):
    def attend_with_batch_limit(q, *args, implementation):
        assert len(q) <= 6
        return original(q, *args)

    original = jax.nn.dot_product_attention
    rng = np.random.default_rng(0)
    monkeypatch.setattr(jax.nn, "dot_product_attention", attend_with_batch_limit)
    monkeypatch.setattr(cudnn, "_MAX_BATCH_SIZE", 6)
    inputs = (
        *rng.standard_normal((3, 2, 4, 2, 9, 8), "f"),
        rng.standard_normal((2, 9, 9), "f"),
        None,
    )
    np.testing.assert_allclose(
        cudnn.dot_product_attention(*inputs), attention.dot_product_attention(*inputs), atol=1e-5
    )


def test_auto_falls_back_with_warning_inside_jit(mock_gpu, monkeypatch):
    monkeypatch.setattr(
        cudnn, "dot_product_attention", lambda *x: -attention.dot_product_attention(*x)
    )

    def assert_selects_plain():
        assert selection.select_kernels("auto", SMALL_ARCHITECTURE, BFLOAT16) == "plain"

    with pytest.warns(UserWarning, match="kernels=cudnn has a relative error of"):
        jax.jit(assert_selects_plain)()


@pytest.mark.parametrize("slow_kernels", ["cudnn", "plain"])
def test_auto_times_the_back_ends_and_selects_the_faster(mock_gpu, monkeypatch, slow_kernels):
    def select_attention_fn(kernels, plain_attention):
        def attend_slowly(q, *arguments):
            # The result is unchanged, but XLA cannot remove the work.
            total = jax.lax.fori_loop(0, 300_000, lambda _, x: jnp.sin(x), jnp.float32(1))
            return plain_attention(jnp.where(total > 2, 0, q), *arguments)

        return attend_slowly if kernels == slow_kernels else plain_attention

    monkeypatch.setattr(dispatch, "select_attention_fn", select_attention_fn)
    monkeypatch.setattr(trial, "_validate_kernels", lambda *_: "")
    architecture = models.Architecture(8, (1,), (1,), image_size=16)
    timings = selection.measure_backends("auto", architecture, BFLOAT16)
    assert timings.keys() == {"cudnn", "plain"}
    assert all(seconds > 0 for seconds in timings.values())
    assert selection.select_fastest([timings]) != slow_kernels


def test_trials_are_cached_by_model_and_fingerprint(stub_trials, monkeypatch):
    _, calls = stub_trials
    for requested in ("auto", "auto", "cudnn"):
        assert selection.select_kernels(requested, SMALL_ARCHITECTURE, BFLOAT16) == "cudnn"
    assert calls == ["cudnn", "plain"]
    selection.select_kernels("auto", dataclasses.replace(SMALL_ARCHITECTURE, window=5), BFLOAT16)
    assert len(calls) == 4
    monkeypatch.setattr(fingerprint, "compute_fingerprint", lambda: "another device")
    selection.select_kernels("auto", SMALL_ARCHITECTURE, BFLOAT16)
    assert len(calls) == 6


def test_patched_code_is_validated_in_process_without_the_disk_cache(stub_trials, monkeypatch):
    _, calls = stub_trials
    selection.select_kernels("cudnn", SMALL_ARCHITECTURE, BFLOAT16)
    monkeypatch.setattr(fingerprint, "_is_code_unmodified", False)
    monkeypatch.delattr(selection, "_can_subprocess_use_device")
    selection.select_kernels("cudnn", SMALL_ARCHITECTURE, BFLOAT16)
    selection._run_local_trial.cache_clear()
    assert calls == ["cudnn", "cudnn"]


def test_hosts_select_the_common_back_end_with_the_fastest_slowest_host():
    host_timings = [{"fused": 1, "cudnn": 2, "plain": 4}, {"cudnn": 5, "plain": 4}]
    assert selection.select_fastest(host_timings) == "plain"
    assert selection.select_fastest(host_timings[:1]) == "fused"
    assert selection.select_fastest([{"fused": None}, {"cudnn": None}]) == "plain"


def test_resumed_run_keeps_its_recorded_back_end(stub_trials, monkeypatch, tmp_path):
    seconds, calls = stub_trials
    overrides = {"model.width": 32, "model.depths": (2,), "model.heads": (1,)}
    config = create_tiny_config(steps=2, **overrides)
    train_and_evaluate(config, tmp_path / "run")
    seconds["plain"] = 1e-6
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty-cache"))
    train_and_evaluate(config, tmp_path / "run")
    first, second = Workdir(tmp_path / "run").read_start_records()
    assert first["kernel_milliseconds"] == {"cudnn": 1, "plain": 2}
    assert first["kernels"] == second["kernels"] == "cudnn"
    assert calls == ["cudnn", "plain", "cudnn"]


@pytest.mark.parametrize(
    ("failure", "message"),
    [("hang", "timed out after"), ("crash", "exit code -9"), ("error", "ZeroDivisionError")],
)
def test_failing_trial_process_is_skipped_and_not_cached(mock_gpu, monkeypatch, failure, message):
    def run_trial(kernels, architecture, workload):
        if kernels == "cudnn":
            {
                "hang": lambda: time.sleep(600),
                "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
                "error": lambda: 1 / 0,
            }[failure]()
        return trial.TrialResult(seconds=1.0)

    monkeypatch.setattr(selection, "run_trial", run_trial)
    monkeypatch.setattr(selection, "_can_subprocess_use_device", lambda: True)
    workload = trial.Workload()
    assert selection._load_or_run_trial("plain", SMALL_ARCHITECTURE, workload).seconds == 1
    if failure == "hang":
        monkeypatch.setattr(selection, "_TIMEOUT_SECONDS", 4)
    with pytest.warns(UserWarning, match=f"kernels=cudnn failed to run .*{message}"):
        assert selection.select_kernels("auto", SMALL_ARCHITECTURE, BFLOAT16) == "plain"
    monkeypatch.setattr(selection, "run_trial", lambda *_: trial.TrialResult(seconds=0.5))
    monkeypatch.setattr(selection, "_can_subprocess_use_device", lambda: False)
    assert selection.select_kernels("auto", SMALL_ARCHITECTURE, BFLOAT16) == "cudnn"


def test_shard_map_batch_shards_rows_and_sums_weight_gradient_once():
    mesh = create_mesh()
    x = np.arange(32, dtype=np.float32).reshape(16, 2)

    def scale_rows(weight, rows):
        assert rows.shape == (2, 2)
        return weight * rows

    loss = bind_mesh(mesh, lambda weight, x: shard_map_batch(scale_rows, weight, x).sum())
    d_weight, d_x = jax.jit(jax.grad(loss, (0, 1)))(
        3.0, jax.device_put(x, get_batch_sharding(mesh))
    )
    assert d_weight == x.sum()
    np.testing.assert_array_equal(d_x, 3)


@pytest.mark.parametrize(("size", "window"), [(1, 1), (1, 7), (4, 7), (7, 7), (12, 12)])
def test_expand_position_bias_matches_official_gather(size, window):
    table = np.random.default_rng(0).standard_normal(((2 * window - 1) ** 2, 3), np.float32)
    expected = table.T[:, get_relative_position_index(size, window)]
    np.testing.assert_array_equal(expand_position_bias(jnp.asarray(table), size, size), expected)


@pytest.mark.parametrize(
    ("batch_size", "image_size", "accumulation", "microbatch_size"),
    [(16, 224, 1, 2), (16, 224, 2, 2), (7, 224, 1, 7), (24, 112, 1, 8), (64, 32, 1, 64)],
)
def test_cpu_step_splits_large_images_into_microbatches(
    batch_size, image_size, accumulation, microbatch_size
):
    config = create_tiny_config(
        batch_size=batch_size, image_size=image_size, accumulation=accumulation
    )

    def compute_loss(params, batch, keys):
        assert len(batch["x"]) == microbatch_size
        return LossOutput(params["w"] * batch["x"].mean())

    task = create_task(config, ["ant", "bee"])
    task.compute_loss = compute_loss
    task.list_loss_terms = list
    task.parameter_infos = {
        "w": ParameterInfo((), layers_from_head=0, stage=None, is_head=True, no_weight_decay=False)
    }
    builder = StepBuilder(task, Mesh(jax.devices()[:1], "data"), config.steps)
    step = builder.create_step()
    x = np.arange(batch_size, dtype=np.float32)
    state = builder.create_state({"w": jnp.ones(())})
    state = step(state, {"x": x}, builder.compute_step_inputs(state.step))
    assert state.totals["loss"] == pytest.approx(x.mean())


def test_peak_flops_matches_jax_for_every_tpu():
    device_kinds = re.findall(r'"(TPU ?v?\d[\w ]*)"', inspect.getsource(tpu_info))
    assert {"TPU v4 lite", "TPU v5e", "TPU v6e", "TPU7x"} < set(device_kinds)
    for device_kind in device_kinds:
        chip = tpu_info.chip_version_from_device_kind(device_kind)
        core_count = 2 if chip.supports_megacore else 1
        core_flops = tpu_info.get_tpu_info_for_chip(chip, core_count).bf16_ops_per_second
        # JAX has 140 TFLOP/s for a v3 chip, where Google's documentation has 123.
        expected = 61.5 if device_kind == "TPU v3" else core_count * core_flops / 1e12
        assert peak_flops.get_device_teraflops(device_kind) == pytest.approx(expected, rel=0.005)
