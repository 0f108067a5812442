#!/usr/bin/env bash
# Train in a Slurm job, with one torchrun on each node. Before the time limit, the run saves and
# stops, and the job requeues itself to resume. Submit it from the checkout, or set LAUNCH_DIR to
# this folder.
#
#   sbatch --nodes 8 --gpus-per-node 8 --time 4:00:00 launch/slurm.sbatch CONFIG OUTPUT_DIR [key=value ...]
#
# If a rank is lost, the run restarts on the same nodes from its newest checkpoint. If a node is
# lost, the job is requeued. MAX_RESTARTS bounds the two together. See docs/recovery.md.
#
# Optional variables, besides those of torchrun.sh:
#   CONTAINER_IMAGE   a Pyxis image to train in, which sees the working directory and OUTPUT_DIR
#   CONTAINER_MOUNTS  further mounts for the container, such as /data:/data,/models:/models
#
# Slurm sends the stop signal 900 seconds before the time limit. Raise that number below if one
# step and two checkpoints take longer.
#
#SBATCH --job-name=megatron-rl
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source "${LAUNCH_DIR:-launch}/common.sh"

config=${1:?usage: slurm.sbatch CONFIG OUTPUT_DIR [key=value ...]}
output_dir=${2:?usage: slurm.sbatch CONFIG OUTPUT_DIR [key=value ...]}
shift 2
check_numbers MAX_RESTARTS
max_restarts=$(allowed_restarts)
mkdir -p "$output_dir"
# A job that was killed before it could stop leaves this file. A requeued job keeps the user's own.
if ((!${SLURM_RESTART_COUNT:-0})) || grep --quiet --no-messages 'time limit' "$output_dir/STOP"; then
  rm -f "$output_dir/STOP"
fi
MEGATRON_RL_JOB_START=$(date +%s) # train.max_minutes counts from here, across restarts.
export MEGATRON_RL_JOB_START

# The number of failed starts is kept in a file, so that it outlasts a requeue. A start counts as
# failed from its beginning, because this script may be lost with its node.
failures_file=$output_dir/.failed_starts_of_job_$SLURM_JOB_ID
failures=$(cat "$failures_file" 2>/dev/null || echo 0)
record_failures() {
  echo "$1" >"$failures_file.new"
  mv "$failures_file.new" "$failures_file"
}

# end_job STATUS: end the job for good.
end_job() {
  rm -f "$failures_file"
  if $asked_to_stop; then rm -f "$output_dir/STOP"; fi
  exit "$1"
}

# requeue_job STATUS: put the job back into the queue, without counting another failure.
requeue_job() {
  trap '' TERM # Slurm sends this to a job that is requeued.
  record_failures "$failures"
  scontrol requeue "$SLURM_JOB_ID"
  exit "$1"
}

# yield_to_slurm: exit because Slurm is ending the job, which it may then requeue. A lost node
# counts as a failure, and preemption does not.
yield_to_slurm() {
  if [[ -z $(sinfo --noheader --nodes "$SLURM_JOB_NODELIST" --states down --format %N) ]]; then
    record_failures "$failures"
  fi
  exit 143
}

# give_up_if_out_of_restarts STATUS: end the job if it has failed too often.
give_up_if_out_of_restarts() {
  ((failures > max_restarts)) || return 0
  echo "error: giving up after $max_restarts restarts (MAX_RESTARTS): see the errors above" >&2
  end_job "$1"
}

# after_success: end the job, or requeue it if the run has stopped for the time limit.
after_success() {
  # A run that stops because of the stop file removes it. If the file is still there, the run has
  # ended for another reason.
  if ! $asked_to_stop || [[ -e $output_dir/STOP ]]; then end_job 0; fi
  if [[ -s $output_dir/metrics.jsonl ]] && ! compgen -G "$output_dir/checkpoints/step_*" >/dev/null; then
    echo "not requeueing: without a checkpoint, the run would repeat its steps for ever" >&2
    end_job 0
  fi
  requeue_job 0
}

# after_failure STATUS: return if the run should restart on the same nodes, and otherwise exit.
after_failure() {
  if (($1 == 2)); then end_job 2; fi # There is a mistake in the config or the data.
  # Slurm takes minutes to notice a dead node, and srun then fails with a status of its own.
  local nodes_work=true state
  timeout 120 srun "${step[@]}" true || nodes_work=false
  state=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) || state=RUNNING
  [[ $state == RUNNING ]] || yield_to_slurm
  if $asked_to_stop || [[ -e $output_dir/STOP ]]; then end_job "$1"; fi
  # torchrun.sh exits with 75 after a loss. From 129 up, a signal has ended the script itself, of
  # which SIGINT (130) and SIGTERM (143) are requests to stop.
  if $nodes_work && ! (($1 == 75 || ($1 > 128 && $1 != 130 && $1 != 143))); then end_job "$1"; fi

  failures=$((failures + 1))
  give_up_if_out_of_restarts "$1"
  if ! $nodes_work; then
    echo "requeueing the job, because one of its nodes does not answer" >&2
    requeue_job "$1"
  fi
}

# The request goes through the run's stop file, which also reaches a run that is still starting.
asked_to_stop=false
trap 'asked_to_stop=true; echo "time limit" >"$output_dir/STOP"' USR1
trap yield_to_slurm TERM

# The hosts are looked up outside the container, which seldom has scontrol.
read -ra hosts <<<"${TRAINER_HOSTS:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | xargs)}"
export MASTER_ADDR=${MASTER_ADDR:-${hosts[0]}}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export NODES=${#hosts[@]}
export SLURM_EXPORT_ENV=ALL # Otherwise `sbatch --export=NAME` would hide our variables from srun.

# The nodes end together, with one status. --wait ends any that is left a minute after the first.
step=(--nodes "$NODES" --ntasks "$NODES" --ntasks-per-node 1 --kill-on-bad-exit=0 --wait 60)
step+=(--nodelist "$(IFS=,; echo "${hosts[*]}")")
if [[ -n ${CONTAINER_IMAGE:-} ]]; then
  output_dir=$(realpath "$output_dir") # A link could lead to a folder that the container lacks.
fi

give_up_if_out_of_restarts 75
while true; do
  record_failures $((failures + 1))
  if ((failures)); then echo "restart $failures of $max_restarts" >&2; fi
  if ((failures || ${SLURM_RESTART_COUNT:-0})); then export MEGATRON_RL_IS_RESTART=1; fi
  if declare -F before_training >/dev/null; then before_training; fi

  container_options "${CONTAINER_IMAGE:-}" "$output_dir"
  srun "${step[@]}" "${container[@]}" bash -c 'NODE_RANK=$SLURM_PROCID MAX_RESTARTS=0 exec "$@"' -- \
    "$launch_dir/torchrun.sh" "$config" "output_dir=$output_dir" "$@" &
  status=0
  wait_for $! || status=$?
  if ((status)); then after_failure "$status"; else after_success; fi
done
