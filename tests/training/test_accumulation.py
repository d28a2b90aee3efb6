"""Tests for microbatch count selection, with a simulated memory limit on the CPU."""

import json
import re
import shutil
from types import SimpleNamespace

import jax
import pytest

from helpers import create_tiny_config, read_checkpoint_bytes, read_deterministic_metrics
from swin_jax.errors import UserError
from swin_jax.train import train_and_evaluate
from swin_jax.training import accumulation
from swin_jax.training.workdir import Workdir


@pytest.mark.parametrize(
    ("batch_size", "device_count", "mixes_pairs", "expected"),
    [
        (1024, 256, True, [1, 2, 4]),
        (12, 1, True, [1, 2, 3, 6]),
        (12, 1, False, [1, 2, 3, 4, 6, 12]),
        (24, 4, True, [1, 2, 3, 6]),
    ],
)
def test_candidates_divide_batch_size(batch_size, device_count, mixes_pairs, expected):
    assert accumulation.list_candidates(batch_size, device_count, mixes_pairs) == expected


def select_for_limit(memory_limit, compiler_limit=10**9):
    """Returns the selected and the compiled microbatch counts for a stub step.

    The step needs 100 persistent bytes and 50 + 6400 / count temporary bytes.
    """
    compiled_counts = []

    def compile_step(count):
        compiled_counts.append(count)
        memory = SimpleNamespace(
            argument_size_in_bytes=100,
            output_size_in_bytes=90,
            alias_size_in_bytes=90,
            generated_code_size_in_bytes=0,
            temp_size_in_bytes=50 + 6400 // count,
        )
        if memory.temp_size_in_bytes > compiler_limit:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in space hbm")
        return SimpleNamespace(memory_analysis=lambda: memory)

    candidates = accumulation.list_candidates(64, 1, mixes_pairs=False)
    selected = accumulation.select_accumulation(compile_step, candidates, memory_limit)
    return selected.accumulation, compiled_counts


def test_selection_finds_smallest_count_within_three_compilations():
    for memory_limit in range(300, 8000, 7):
        counts = (1, 2, 4, 8, 16, 32, 64)
        expected = next(count for count in counts if 150 + 6400 // count <= 0.92 * memory_limit)
        selected, compiled_counts = select_for_limit(memory_limit)
        assert selected == expected
        assert len(compiled_counts) <= 3


def test_selection_skips_candidate_on_compiler_out_of_memory():
    assert select_for_limit(1100, compiler_limit=1100) == (8, [1, 2, 4, 8])


@pytest.mark.parametrize("memory_limit", [50, 200])
def test_selection_raises_when_no_candidate_fits(memory_limit):
    with pytest.raises(UserError, match=r"even with accumulation=64. Use --config.remat"):
        select_for_limit(memory_limit)


def test_selected_accumulation_is_logged_and_kept_on_resume(tmp_path, monkeypatch, capsys):
    def run_training(workdir, memory_limit):
        monkeypatch.setattr(accumulation, "get_memory_limit", lambda: memory_limit)
        model_overrides = {"model.depths": (2,), "model.heads": (2,)}
        train_and_evaluate(create_tiny_config("digits", batch_size=256, **model_overrides), workdir)
        return capsys.readouterr().out

    required_bytes = []
    get_required_bytes = accumulation.get_required_bytes

    def record_required_bytes(compiled_step):
        required_bytes.append(get_required_bytes(compiled_step))
        return required_bytes[-1]

    monkeypatch.setattr(accumulation, "get_required_bytes", record_required_bytes)
    output = run_training(tmp_path / "large", 10**12)
    assert "Microbatches: 1 of 32 images per device (the fewest that fit)" in output
    summary = output.partition("\nstep ")[0]
    for pattern in (r"Host: \S+", "8 x cpu", "plain kernels", "Classes: '0', '1'", " 6 steps"):
        assert re.search(pattern, summary)

    output = run_training(tmp_path / "small", int(0.8 * sum(required_bytes[0])))
    assert "Microbatches: 2 of 16 images per device (the fewest that fit)" in output
    assert json.loads((tmp_path / "small" / "config.json").read_text())["accumulation"] is None

    resumed = shutil.copytree(tmp_path / "small", tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "6")
    output = run_training(resumed, 10**12)
    assert "Microbatches: 2 of 16 images per device (as before the resume)" in output
    assert "bit for bit" not in output
    assert [start["accumulation"] for start in Workdir(resumed).read_start_records()] == [2, 2]
    assert read_checkpoint_bytes(resumed) == read_checkpoint_bytes(tmp_path / "small")
    assert read_deterministic_metrics(resumed) == read_deterministic_metrics(tmp_path / "small")

    record = (resumed / "run.json").read_text()
    (resumed / "run.json").write_text(record.replace("8 x cpu", "1 x Tesla T4"))
    shutil.rmtree(resumed / "checkpoints" / "6")
    assert "accumulation was 2 and is now 1" in run_training(resumed, 10**12)
