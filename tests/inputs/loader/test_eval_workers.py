"""Tests that evaluation gives the same result with worker processes as with threads."""

import shutil

from helpers import create_random_params, create_task, create_tiny_config, open_training_splits
from swin_jax import input_pipeline
from swin_jax.inputs.loader.workers import WorkerPool
from swin_jax.training.mesh import create_mesh


def test_workers_give_the_metrics_of_threads(photo_directory, tmp_path, monkeypatch):
    source = shutil.copytree(photo_directory, tmp_path / "photos")
    next((source / "val").rglob("*.jpg")).write_bytes(b"corrupt")
    config = create_tiny_config(source, **{"data.workers": 2})
    _, dataset = open_training_splits(config)
    task = create_task(config, dataset.class_names)
    evaluate = task.create_evaluator(dataset, create_mesh())
    params = create_random_params(task.abstract_params)
    pools = []

    def create_pool(*arguments):
        pools.append(WorkerPool(*arguments))
        return pools[-1]

    monkeypatch.setattr(input_pipeline, "WorkerPool", create_pool)
    expected = evaluate(params, 0)
    assert not pools
    monkeypatch.setattr(input_pipeline, "_MIN_EVAL_WORKERS", 2)
    monkeypatch.setattr(input_pipeline, "_MIN_EXAMPLES_PER_EVAL_WORKER", 10)
    actual = evaluate(params, 0)
    assert [len(pool) for pool in pools] == [2]
    assert (actual.metrics, actual.per_class) == (expected.metrics, expected.per_class)
    assert actual.unreadable_count == 1
