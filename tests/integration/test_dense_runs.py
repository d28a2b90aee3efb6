"""End-to-end segmentation and detection: multiple devices and hosts, resuming, and every mode."""

import functools
import json
import signal

import jax
import numpy as np
import pytest
from cluster import Cluster, read_last_logged_step, run_cluster
from jax.sharding import AxisType, Mesh
from PIL import Image
from pycocotools.coco import COCO

from dense_helpers import (
    CLASS_NAMES,
    create_dense_flags,
    create_random_task,
    write_coco,
    write_masks,
)
from helpers import (
    compute_relative_error,
    open_training_splits,
    read_checkpoint_bytes,
    read_deterministic_metrics,
    read_json_lines,
)
from swin_jax import main, pretrained
from swin_jax.inputs.loader import sampler
from swin_jax.tasks.detection.results import COCO_RESULTS_FILE
from swin_jax.training.mesh import bind_mesh, get_batch_sharding, get_replicated_sharding

TASKS = ("segmentation", "detection")
SETTINGS = {"steps": 60, "checkpoint_every": 7, "eval_every": 30, "data.workers": 1}


@pytest.fixture(scope="module", params=TASKS)
def task(request):
    return request.param


@pytest.fixture(scope="module")
def data_directory(task, tmp_path_factory):
    write_split = write_masks if task == "segmentation" else write_coco
    root = tmp_path_factory.mktemp(task)
    write_split(root, "train", 12)
    write_split(root, "val", 5, seed=1)
    return root


@pytest.fixture(scope="module")
def uninterrupted_workdir(task, data_directory):
    run_cluster(create_dense_flags(task, data_directory, data_directory / "run", **SETTINGS))
    return data_directory / "run"


def test_loss_and_gradients_are_invariant_to_device_count_and_padding(task, data_directory):
    settings = {"data.source": str(data_directory), "model.drop_path": 0.2}
    if task == "detection":
        settings["detection.cascade"] = True
    task, weights = create_random_task(task, **settings)
    dataset, _ = open_training_splits(task.config)
    transform = task.create_train_transform(dataset)
    contexts = [sampler.ExampleContext(task.config.seed, step=0, row=row) for row in range(4)]
    batch = sampler.collate_examples(
        [transform(*dataset.read(context.row), context) for context in contexts]
    )
    keys = jax.random.split(jax.random.key(0), 4)

    def compute_loss(params, batch, keys):
        output = task.compute_loss(params, batch, keys)
        return output.loss, output.batch_stats

    @functools.cache
    def create_grad_fn(device_count):
        mesh = Mesh(jax.devices()[:device_count], "data", axis_types=(AxisType.Auto,))
        return jax.jit(
            bind_mesh(mesh, jax.value_and_grad(compute_loss, has_aux=True)),
            in_shardings=(get_replicated_sharding(mesh), *[get_batch_sharding(mesh)] * 2),
            compiler_options={"xla_backend_optimization_level": 0},
        )

    def compute_flat_outputs(device_count, batch):
        """Returns the loss, the flattened batch statistics and the flattened gradients."""
        (loss, batch_stats), gradients = jax.device_get(
            create_grad_fn(device_count)(weights.params, batch, keys)
        )
        return [
            loss,
            *(np.concatenate([*map(np.ravel, tree.values())]) for tree in (batch_stats, gradients)),
        ]

    expected = compute_flat_outputs(1, batch)
    errors = list(map(compute_relative_error, compute_flat_outputs(4, batch), expected))
    print(errors)
    assert np.max(errors) < 1e-4
    if "boxes" not in batch:
        return
    assert (batch["classes"][3] < 0).all()  # one image has no objects
    rng = np.random.default_rng(0)
    padding_mask = batch["classes"] < 0
    batch["boxes"][padding_mask] = np.sort(rng.uniform(0, 60, (padding_mask.sum(), 4)))
    batch["masks"][padding_mask] = 255
    for image, (width, height) in zip(batch["image"], batch["size"], strict=True):
        image[height:] = 200
        image[:, width:] = 100
    np.testing.assert_equal(compute_flat_outputs(1, batch), expected)
    batch["classes"][:] = -1
    assert all(np.isfinite(part).all() for part in compute_flat_outputs(1, batch))


def test_killed_run_resumes_bit_exactly(task, data_directory, uninterrupted_workdir, tmp_path):
    flags = create_dense_flags(task, data_directory, tmp_path, **SETTINGS)
    with Cluster(flags) as cluster:
        cluster.wait_until(lambda: read_last_logged_step(tmp_path) >= 24, 300)
        cluster.processes[0].kill()
        assert cluster.wait() == [-signal.SIGKILL]
    assert "Resuming at step" in run_cluster(flags)[0]
    assert read_deterministic_metrics(tmp_path) == read_deterministic_metrics(uninterrupted_workdir)
    assert read_checkpoint_bytes(tmp_path) == read_checkpoint_bytes(uninterrupted_workdir)
    losses = [
        record["train/loss"]
        for record in read_deterministic_metrics(uninterrupted_workdir)
        if "train/loss" in record
    ]
    assert np.mean(losses[-10:]) < 0.9 * np.mean(losses[:10])


def test_eval_on_two_hosts_matches_one_host(uninterrupted_workdir, tmp_path):
    for host_count in (1, 2):
        run_cluster(
            [
                f"--workdir={uninterrupted_workdir}",
                "--mode=eval",
                f"--output={tmp_path}/{host_count}",
            ],
            host_count,
        )
    *_, one_host_metrics, two_host_metrics = read_deterministic_metrics(uninterrupted_workdir)
    assert one_host_metrics == two_host_metrics
    assert one_host_metrics["eval/count"] == 5
    for file in (tmp_path / "1").iterdir():
        assert file.read_bytes() == (tmp_path / "2" / file.name).read_bytes()


def test_predict_writes_same_outputs_from_workdir_and_export(
    task, data_directory, uninterrupted_workdir, tmp_path
):
    def run_mode(mode, *arguments):
        assert main.main([f"--mode={mode}", *map(str, arguments)]) == 0

    layout = "transformers" if task == "segmentation" else "mmdetection"
    image_directory = (
        data_directory / "images/val" if task == "segmentation" else data_directory / "val"
    )
    workdir_output = tmp_path / "from_workdir"
    export_output = tmp_path / "from_export"
    export_directory = tmp_path / "export"
    run_mode(
        "export",
        f"--workdir={uninterrupted_workdir}",
        f"--format={layout}",
        f"--output={export_directory}",
    )
    run_mode(
        "predict",
        f"--workdir={uninterrupted_workdir}",
        f"--output={workdir_output}",
        image_directory,
    )
    run_mode(
        "predict",
        f"--config.init_from={export_directory}",
        f"--output={export_output}",
        image_directory,
    )
    files = [file.relative_to(workdir_output) for file in workdir_output.rglob("*.*")]
    assert all(
        (workdir_output / file).read_bytes() == (export_output / file).read_bytes()
        for file in files
    )
    assert pretrained.load(uninterrupted_workdir).class_names == CLASS_NAMES

    records = read_json_lines(workdir_output / "predictions.jsonl")
    assert [record["image"] for record in records] == [
        f"{image_directory}/{index}.jpg" for index in range(5)
    ]
    size = Image.open(image_directory / "3.jpg").size
    assert Image.open(workdir_output / "overlays/3.png").width >= size[0]
    if task == "segmentation":
        labels = Image.open(workdir_output / "labels/3.png")
        assert (labels.size, set(np.unique(labels))) == (size, set(records[3]["classes"]))
    else:
        results = json.loads((workdir_output / COCO_RESULTS_FILE).read_text())
        assert len(results) == sum(len(record["scores"]) for record in records) > 0
        assert {result["category_id"] for result in results} <= {0, 3, 7}
        COCO(data_directory / "annotations/instances_val.json").loadRes(results)
