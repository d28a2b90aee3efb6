"""Two sshd processes on loopback that simulate the workers of a newly created TPU slice."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
from cluster import find_free_port
from conftest import FAST_COMPILE_ENV
from uv import find_uv_bin

from helpers import REPOSITORY_ROOT

WORKER_COUNT = 2
# Prefixes of the environment variables that configure access to the package index.
_INHERITED_PREFIXES = ("PIP_", "UV_", "SSL_", "REQUESTS_", "HTTP", "http", "NO_PROXY", "no_proxy")


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition not met within timeout={timeout} s"
        time.sleep(0.01)


def write_executable(path, command):
    path.write_text(f"#!/bin/sh\nexec {command}\n")
    path.chmod(0o755)


def run_uv(*arguments):
    return subprocess.check_output([find_uv_bin(), *arguments], text=True).strip()


class LoopbackPod(contextlib.AbstractContextManager):
    """Each worker has an empty home directory, pip, and none of the project's dependencies."""

    def __init__(self, root, worker_environment):
        self.root = root
        self.homes = [root / f"home{index}" for index in range(WORKER_COUNT)]
        for directory in (root / "bin", root / "image", *self.homes):
            directory.mkdir(parents=True)
        write_executable(
            root / "bin" / "gcloud",
            f'{sys.executable} {REPOSITORY_ROOT}/tests/integration/fake_gcloud.py "$@"',
        )
        # uv would download the project's Python from GitHub, unless it is on PATH.
        (root / "image" / f"python3.{sys.version_info.minor}").symlink_to(
            Path(sys.executable).resolve()
        )
        run_uv("venv", "--quiet", "--seed", "--python", sys.executable, root / "system")
        write_executable(root / "image" / "python3", f'{root}/system/bin/python "$@"')
        for name in ("host_key", "user_key"):
            subprocess.check_call(
                ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / name]
            )

        coordinator = f"127.0.0.1:{find_free_port()}"
        self._environment = {
            **{k: v for k, v in os.environ.items() if k.startswith(_INHERITED_PREFIXES)},
            **FAST_COMPILE_ENV,
            **worker_environment,
            "PATH": f"{root}/image:/usr/bin:/bin",
            "UV_CACHE_DIR": run_uv("cache", "dir"),
            "JAX_PLATFORMS": "cpu",
            # These replace the TPU metadata server, from which JAX reads the slice's hosts.
            "JAX_COORDINATOR_ADDRESS": coordinator,
            "JAX_COORDINATOR_BIND_ADDRESS": coordinator,
            "OMPI_MCA_orte_hnp_uri": f"4096.0;tcp://{coordinator}",
            "OMPI_COMM_WORLD_SIZE": WORKER_COUNT,
            "OMPI_COMM_WORLD_LOCAL_RANK": 0,
        }
        (root / "ssh_config").touch()
        self._servers = [self._start_sshd(index) for index in range(WORKER_COUNT)]

    def _start_sshd(self, index):
        port = find_free_port()
        home = self.homes[index]
        # As on a real slice, worker 0 is not process 0.
        variables = self._environment | {"OMPI_COMM_WORLD_RANK": WORKER_COUNT - 1 - index}
        assignments = " ".join(f'"{k}={v}"' for k, v in (variables | {"HOME": home}).items())
        sshd_config = self.root / f"sshd_config{index}"
        sshd_config.write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {self.root}/host_key\nPidFile none\n"
            f"AuthorizedKeysFile {self.root}/user_key.pub\nStrictModes no\nUsePAM no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\nLogLevel ERROR\n"
            f"SetEnv {assignments}\nSubsystem sftp internal-sftp -d {home}\n"
        )
        with (self.root / "ssh_config").open("a") as ssh_config:
            ssh_config.write(
                f"Host worker{index}\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
                f"IdentityFile {self.root}/user_key\nIdentitiesOnly yes\nBatchMode yes\n"
                f"StrictHostKeyChecking accept-new\nUserKnownHostsFile {self.root}/known_hosts\n"
                "LogLevel ERROR\n"
            )
        sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        assert sshd, "sshd not found on PATH or in /usr/sbin; install the OpenSSH server"
        server = subprocess.Popen([sshd, "-D", "-e", "-f", sshd_config])

        def is_listening():
            assert server.poll() is None
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        wait_until(is_listening)
        return server

    def __exit__(self, *exception):
        self.kill_runs()
        for server in self._servers:
            server.terminate()
            server.wait()

    def run_script(self, action, *arguments, **variables):
        environment = os.environ | {
            "PATH": f"{self.root}/bin:{os.environ['PATH']}",
            "FAKE_TPU_SSH_CONFIG": str(self.root / "ssh_config"),
            "JAX_REQUIREMENT": "jax",
            "SSH_AUTH_SOCK": "",
        }
        return subprocess.run(
            [REPOSITORY_ROOT / "scripts" / "tpu_pod.sh", action, "pod", "us-east5-b", *arguments],
            env=environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )

    def list_processes(self):
        """Returns the runs' processes: those whose cwd is inside a worker's home directory."""
        processes = psutil.process_iter(["cwd"])
        return [p for p in processes if (p.info["cwd"] or "").startswith(f"{self.root}/home")]

    def kill_runs(self):
        for process in self.list_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not self.list_processes())

    def recreate_workers(self):
        """Simulates preemption: kills the runs without SIGTERM and erases the home directories."""
        self.kill_runs()
        for home in self.homes:
            shutil.rmtree(home)
            home.mkdir()

    def read_log(self, index):
        return (self.homes[index] / "swin-jax-pod" / "train.log").read_text()
