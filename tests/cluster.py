"""Runs a multi-host job as local subprocesses that connect over loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time

import psutil
from conftest import FAST_COMPILE_ENV

from helpers import launch_process

# A smaller model, because every process start recompiles the step.
SINGLE_STAGE_OVERRIDES = {"model.depths": (2,), "model.heads": (2,)}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Cluster(contextlib.AbstractContextManager):
    """Launches `hosts` processes with `devices` CPU devices each, and kills them on exit.

    `get_host_flags(host_index)` and `get_host_env(host_index)` return per-host flags and
    environment variables. With `get_host_env`, the distributed flags are omitted.
    """

    def __init__(
        self, flags, hosts=1, devices=1, get_host_flags=None, get_host_env=None, **options
    ):
        # In a background job SIGINT is SIG_IGN, which child processes would inherit.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        address_flag = f"--coordinator_address=127.0.0.1:{find_free_port()}"
        self._log_files = [tempfile.TemporaryFile("a+") for _ in range(hosts)]  # noqa: SIM115
        self.processes = []
        for host_index, log_file in enumerate(self._log_files):
            distributed_flags = [
                address_flag,
                f"--num_processes={hosts}",
                f"--process_id={host_index}",
            ]
            process = launch_process(
                *flags,
                *(distributed_flags if hosts > 1 and not get_host_env else ()),
                *(get_host_flags(host_index) if get_host_flags else ()),
                devices=devices,
                env=FAST_COMPILE_ENV | (get_host_env(host_index) if get_host_env else {}),
                stdout=log_file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **options,
            )
            self.processes.append(process)

    def __exit__(self, *exc_info):
        for process, log_file in zip(self.processes, self._log_files, strict=True):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            log_file.close()

    def read_output(self, host=0):
        self._log_files[host].seek(0)
        return self._log_files[host].read()

    def wait_until(self, condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not condition():
            for host, process in enumerate(self.processes):
                assert process.poll() is None, self.read_output(host)
            assert time.monotonic() < deadline, self.read_output()
            time.sleep(0.005)

    def wait(self, timeout=240):
        return [process.wait(timeout) for process in self.processes]

    def list_worker_processes(self):
        return [
            child for process in self.processes for child in psutil.Process(process.pid).children()
        ]


def run_cluster(flags, hosts=1, devices=1, **options):
    """Asserts that every host exits with code 0, and returns each host's output."""
    with Cluster(flags, hosts, devices, **options) as cluster:
        exit_codes = cluster.wait()
        outputs = [cluster.read_output(host) for host in range(hosts)]
    assert exit_codes == [0] * hosts, "\n".join(outputs)
    return outputs


def read_last_logged_step(workdir):
    with contextlib.suppress(FileNotFoundError, IndexError):
        return int((workdir / "metrics.jsonl").read_text().split("\n")[-2].split()[1][:-1])
    return 0
