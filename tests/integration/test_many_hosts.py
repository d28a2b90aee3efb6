"""The same run on 1 host with 4 devices, 2 hosts with 2 devices, and 4 hosts with 1 device."""

import itertools
import shutil

import numpy as np
import pytest
from cluster import Cluster, find_free_port, run_cluster

from helpers import create_tiny_flags, read_metric

TOPOLOGIES = [(1, 4), (2, 2), (4, 1)]  # (host count, devices per host)


@pytest.fixture(scope="module")
def workdirs(photo_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    for host_count, device_count in TOPOLOGIES:
        flags = create_tiny_flags(photo_directory, root / str(host_count), log_every=1)
        primary_output, *other_outputs = run_cluster(
            flags, host_count, device_count, program="tests/integration/recording_main.py"
        )
        assert "step 6/6  loss" in primary_output
        assert not any("step 6/6" in output for output in other_outputs)
    return {host_count: root / str(host_count) for host_count, _ in TOPOLOGIES}


def assert_metrics_match(workdir, expected_workdir):
    for name in ("train/loss", "train/grad_norm", "eval/loss"):
        actual = np.array(read_metric(workdir, name))
        expected = np.array(read_metric(expected_workdir, name))
        print(f"{name}: {np.abs(actual - expected).max():.1e}")
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)
    assert read_metric(workdir, "eval/count") == [(3, 101), (6, 101)]
    assert read_metric(workdir, "eval/top1") == read_metric(expected_workdir, "eval/top1")


@pytest.mark.parametrize("host_count", [2, 4])
def test_multi_host_run_partitions_same_examples_and_matches_loss(workdirs, host_count):
    def read_examples(host_count, host):
        return workdirs[host_count].with_suffix(f".examples.{host}").read_text().splitlines()

    examples_by_host = [read_examples(host_count, host) for host in range(host_count)]
    assert [len(examples) for examples in examples_by_host] == [6 * 16 // host_count] * host_count
    assert sorted(itertools.chain(*examples_by_host)) == sorted(read_examples(1, 0))
    assert_metrics_match(workdirs[host_count], workdirs[1])
    assert len(list(workdirs[host_count].glob("events.*"))) == 1
    assert (workdirs[host_count] / "per_class.jsonl").read_text() == (
        workdirs[1] / "per_class.jsonl"
    ).read_text()


@pytest.mark.parametrize(
    ("save_topology", "resume_topology"), list(itertools.permutations(TOPOLOGIES, 2)), ids=str
)
def test_checkpoint_resumes_on_different_topology(
    workdirs, tmp_path, save_topology, resume_topology
):
    workdir = shutil.copytree(workdirs[save_topology[0]], tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "6")
    assert "Resuming at step 3" in run_cluster([f"--workdir={workdir}"], *resume_topology)[0]
    assert_metrics_match(workdir, workdirs[1])


def test_multi_host_fsdp_resumes_and_saves_complete_arrays(workdirs, tmp_path):
    workdir = shutil.copytree(workdirs[1], tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "6")
    run_cluster([f"--workdir={workdir}", "--config.fsdp", "--config.accumulation=2"], 2, 2)
    assert_metrics_match(workdir, workdirs[1])
    run_cluster(["--mode=eval", f"--workdir={workdir}"])
    *_, training_eval_loss, checkpoint_eval_loss = read_metric(workdir, "eval/loss")
    assert checkpoint_eval_loss == pytest.approx(training_eval_loss, rel=1e-6)


def create_slurm_env(host, port):
    counts = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    rank_env = dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(host))
    return {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "localhost", **counts, **rank_env}


def create_open_mpi_env(host, port):
    rank_env = dict.fromkeys(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"], str(host))
    launcher_env = {"OMPI_MCA_orte_hnp_uri": f"4096.0;tcp://127.0.0.1:{port}"}
    return {
        "OMPI_COMM_WORLD_SIZE": "2",
        "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
        **launcher_env,
        **rank_env,
    }


@pytest.mark.parametrize("create_env", [create_slurm_env, create_open_mpi_env])
def test_multi_host_eval_initializes_from_launcher_environment(workdirs, tmp_path, create_env):
    workdir = shutil.copytree(workdirs[1], tmp_path / "run")
    port = find_free_port()
    coordinator_env = {
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    flags = ["--mode=eval", f"--workdir={workdir}"]
    outputs = run_cluster(
        flags, 2, 2, get_host_env=lambda host: create_env(host, port) | coordinator_env
    )
    assert "4 x cpu in 2 hosts" in outputs[0]
    assert read_metric(workdir, "eval/count") == [(3, 101), (6, 101), (6, 101)]
    assert read_metric(workdir, "eval/loss")[-1] == pytest.approx(
        read_metric(workdirs[1], "eval/loss")[-1]
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--workdir={}/elsewhere", "hosts 0 and 1 do not share the workdir"),
        ("--config.seed=1", "seed is 0 on host 0 and 1 on host 1"),
        ("--config.data.source={}/absent", "absent' is not a directory"),
    ],
)
def test_inconsistent_hosts_all_exit_at_startup(photo_directory, tmp_path, flag, message):
    flags = create_tiny_flags(photo_directory, tmp_path / "run")

    def get_host_flags(host):
        return [flag.format(tmp_path)] if host == 1 else []

    with Cluster(flags, 2, get_host_flags=get_host_flags) as cluster:
        assert cluster.wait(120) == [1, 1]
        for host in range(2):
            assert message in cluster.read_output(host).splitlines()[-1]
    assert list(tmp_path.iterdir()) == []
