#!/usr/bin/env bash
# The worker-side commands of tpu_pod.sh. gcloud retries a command whose connection dropped, so
# each function is idempotent.
set -euo pipefail

root=$HOME/swin-jax-pod
start_timeout_seconds=900
stop_timeout_seconds=600
mkdir -p "$root/logs"
cd "$root"

print_with_host() {
  sed "s/^/[$(hostname)] /"
}

# The run holds the lock until its last process exits or is killed.
is_running() {
  ! flock --shared --nonblock run.lock true
}

check_stopped() {
  if is_running; then
    echo "A run is in progress: use the log command to view it or stop to end it" | print_with_host
    exit 1
  fi
}

# The image has Python 3.10 with pip and without venv. uv downloads the project's Python.
install_project() {
  local jax_requirement=$1
  rm -rf source.new && mkdir source.new
  tar -xzf source.tar.gz -C source.new
  rm -rf source && mv source.new source
  if [[ ! -x tools/bin/uv ]]; then
    python3 -m pip install --quiet --target tools --constraint source/constraints.txt uv
  fi
  tools/bin/uv venv --quiet --allow-existing --python "$(cat source/.python-version)" venv
  tools/bin/uv pip install --quiet --python venv --constraint source/constraints.txt \
    --editable source "$jax_requirement"
  echo "Installed in $root" | print_with_host
}

# The boot disk has 100 GB, less than ImageNet, and /dev/shm has half of 192 GB or more.
use_memory_for_data_cache() {
  export SWIN_JAX_DATA_CACHE=/dev/shm/swin-jax-$UID
  local size_bytes
  size_bytes=$(df --block-size=1 --output=size /dev/shm | tail -n 1)
  export SWIN_JAX_DATA_CACHE_GB=${SWIN_JAX_DATA_CACHE_GB:-$((size_bytes * 9 / 10 / 10 ** 9))}
  # Otherwise systemd may delete the user's files in /dev/shm at logout.
  sudo --non-interactive loginctl enable-linger "$(id -un)" 2>/dev/null || true
}

launch_in_background() {
  while [[ ${1:-} =~ ^[A-Za-z_][A-Za-z0-9_]*= ]]; do
    export "${1?}"
    shift
  done
  [[ -n ${SWIN_JAX_DATA_CACHE:-} ]] || use_memory_for_data_cache
  # The run starts in `work`, which an installation does not replace, so that relative paths to
  # outputs stay valid. The symlink makes --config=configs/NAME.py resolve as in a clone.
  mkdir -p work
  ln -sfn ../source/configs work/configs
  rm -f exit_code pid
  (
    flock --wait 5 9
    cd work
    # ssh returns only once no process holds its standard streams.
    # shellcheck disable=SC2016
    setsid --fork bash -c '"$@" & echo $! >../pid; wait $!; echo $? >../exit_code' bash \
      ../venv/bin/python -u ../source/main.py "$@" </dev/null >>../train.log 2>&1
  ) 9>run.lock
}

# Returns once this worker has joined the others and, if it is process 0, has compiled the step.
start_run() {
  local log_file=logs/$1.log
  shift
  if [[ ! -e $log_file ]]; then
    check_stopped
    touch "$log_file"
    ln -sfn "$log_file" train.log
    launch_in_background "$@"
  fi
  local ready_pattern='^Ready to train|Progress is in the log of'
  while is_running && ! grep -qE "$ready_pattern" train.log &&
    ((SECONDS < start_timeout_seconds)); do
    sleep 1
  done
  print_log
  if is_running && ! grep -qE "$ready_pattern" train.log; then
    echo "Not yet training after $start_timeout_seconds s: follow it with log" | print_with_host
  fi
  is_running || [[ $(cat exit_code 2>/dev/null) == 0 ]]
}

print_log() {
  local state line_count=20
  if [[ ! -e train.log ]]; then
    echo "No run has been started" | print_with_host
    return
  elif is_running; then
    state="Running"
    if grep -q 'Progress is in the log of' train.log; then line_count=1; fi
  elif [[ -e exit_code ]]; then
    state="Exited with $(cat exit_code)"
  else
    state="Killed"
  fi
  { echo "$state; the log is $root/train.log" && tail -n $line_count train.log; } | print_with_host
}

stop_run() {
  if is_running; then
    kill -TERM "$(cat pid)" 2>/dev/null || true # the process may have exited since the check
    flock --shared --wait $stop_timeout_seconds run.lock true || true
  fi
  print_log
  ! is_running
}

case $1 in
  check_stopped) check_stopped ;;
  install) install_project "$2" ;;
  start) start_run "${@:2}" ;;
  log) print_log ;;
  stop) stop_run ;;
esac
