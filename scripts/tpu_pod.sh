#!/usr/bin/env bash
# Runs main.py on every worker of a Cloud TPU slice, from a clone on any machine that has gcloud.
set -euo pipefail

usage="Usage: $0 COMMAND TPU_NAME ZONE [VARIABLE=VALUE ...] [FLAG ...]

  start  Copies this clone to each worker, installs it, and starts main.py with the FLAGs and
         with the VARIABLEs in its environment. The same command resumes a run.
  log    Prints each worker's state, and the end of the log that has the progress.
  stop   Saves a checkpoint and stops the run.

GCLOUD_FLAGS holds further flags for gcloud's ssh and scp, such as --project or --internal-ip.
JAX_REQUIREMENT replaces jax[tpu] in the installation."

if [[ $# -lt 3 || ! $1 =~ ^(start|log|stop)$ ]]; then
  echo "$usage" >&2
  exit 2
fi
action=$1
tpu_name=$2
read -ra gcloud_flags <<<"--zone=$3 --worker=all ${GCLOUD_FLAGS:-}"
shift 3
cd "$(dirname "$0")/.."

# Runs scripts/tpu_worker.sh with these arguments on all workers. The script is embedded in the
# command, because a new worker has no copy and gcloud does not broadcast standard input.
run_on_workers() {
  local script arguments
  script=$(base64 <scripts/tpu_worker.sh | tr -d '\n')
  arguments=$(printf ' %q' "$@")
  gcloud compute tpus tpu-vm ssh "$tpu_name" "${gcloud_flags[@]}" \
    --command="bash -c \"\$(echo $script | base64 -d)\" tpu_worker.sh$arguments" </dev/null
}

# Prints the tracked files and any new Python files, as they are in the working tree.
list_source_files() {
  { git ls-files -z && git ls-files -z --others --exclude-standard '*.py'; } |
    while IFS= read -r -d '' file; do
      if [[ -e $file ]]; then printf '%s\0' "$file"; fi
    done
}

copy_source() {
  temporary_directory=$(mktemp -d)
  trap 'rm -rf "$temporary_directory"' EXIT
  # Without COPYFILE_DISABLE, macOS adds a metadata file for each file.
  list_source_files | COPYFILE_DISABLE=1 tar -czf "$temporary_directory/source.tar.gz" --null -T -
  # For several workers, gcloud's scp rejects an ssh-agent that lacks gcloud's key.
  ssh-add ~/.ssh/google_compute_engine 2>/dev/null || true
  gcloud compute tpus tpu-vm scp "$temporary_directory/source.tar.gz" \
    "$tpu_name:swin-jax-pod/source.tar.gz" "${gcloud_flags[@]}"
}

if [[ $action == start ]]; then
  run_on_workers check_stopped
  copy_source
  # A separate step, so that no worker times out waiting for another's installation.
  run_on_workers install "${JAX_REQUIREMENT:-jax[tpu]}"
  run_on_workers start "$(date -u +%Y%m%dT%H%M%SZ)" "$@"
else
  run_on_workers "$action"
fi
