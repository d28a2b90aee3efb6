"""Stub of `gcloud compute tpus tpu-vm ssh` and `scp` for the hosts in $FAKE_TPU_SSH_CONFIG.

It runs OpenSSH's clients. Like gcloud 578, it runs on all workers concurrently, splits --command at
spaces without quoting, retries a command that exits with 255, and exits with the first nonzero exit
code in worker order.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("tool", choices=("ssh", "scp"))
parser.add_argument("operands", nargs="+")
parser.add_argument("--zone", required=True)
parser.add_argument("--worker", choices=("all",), required=True)
parser.add_argument("--command")
assert sys.argv[1:4] == ["compute", "tpus", "tpu-vm"]
args = parser.parse_args(sys.argv[4:])
ssh_config = Path(os.environ["FAKE_TPU_SSH_CONFIG"])


def run_on_worker(host):
    if args.tool == "scp":
        *sources, destination = args.operands
        command = ["scp", "-F", ssh_config, *sources, f"{host}:{destination.partition(':')[2]}"]
    else:
        command = ["ssh", "-T", "-F", ssh_config, host, "--", *args.command.split(" ")]
    exit_code = subprocess.call(command)
    should_retry = exit_code == 255 or os.environ.get("FAKE_TPU_REPEATED_ACTION", "\0") in command
    return subprocess.call(command) if should_retry else exit_code


with ThreadPoolExecutor() as pool:
    exit_codes = pool.map(run_on_worker, re.findall(r"^Host (\w+)", ssh_config.read_text(), re.M))
sys.exit(next(filter(None, exit_codes), 0))
