#!/usr/bin/env bash
# Train in a Slurm job, with one torchrun on each node. Before the time limit, the run saves and
# stops, and the job requeues itself to resume. Submit it from the checkout, or set LAUNCH_DIR to
# this folder.
#
#   sbatch --nodes 8 --gpus-per-node 8 --time 4:00:00 launch/slurm.sbatch CONFIG OUTPUT_DIR [key=value ...]
#
# Optional variables, besides those of torchrun.sh:
#   CONTAINER_IMAGE   a Pyxis image to train in, which sees the working directory and OUTPUT_DIR
#   CONTAINER_MOUNTS  further mounts for the container, such as /data:/data,/models:/models
#
# Slurm sends the stop signal 900 seconds before the time limit. Raise that number below if one
# step and one checkpoint take longer.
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
mkdir -p "$output_dir"
rm -f "$output_dir/STOP" # A job that was killed before it could stop leaves this file.

# torchrun does not pass SIGUSR1 on, so the request goes through the run's stop file.
asked_to_stop=false
trap 'asked_to_stop=true; touch "$output_dir/STOP"' USR1

# The hosts are looked up outside the container, which seldom has scontrol.
read -ra hosts <<<"${TRAINER_HOSTS:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | xargs)}"
export MASTER_ADDR=${MASTER_ADDR:-${hosts[0]}}
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export NODES=${#hosts[@]}

step=(--nodes "$NODES" --ntasks "$NODES" --ntasks-per-node 1 --kill-on-bad-exit)
step+=(--nodelist "$(IFS=,; echo "${hosts[*]}")")
if [[ -n ${CONTAINER_IMAGE:-} ]]; then
  output_dir=$(realpath "$output_dir") # A link could lead to a folder that the container lacks.
fi
container_options "${CONTAINER_IMAGE:-}" "$output_dir"
srun "${step[@]}" "${container[@]}" bash -c 'NODE_RANK=$SLURM_PROCID exec "$@"' -- \
  "$launch_dir/torchrun.sh" "$config" "output_dir=$output_dir" "$@" &
training=$!

# The signal interrupts `wait`, so wait again until srun has really ended.
while kill -0 "$training" 2>/dev/null; do wait "$training" || true; done
status=0
wait "$training" || status=$?

# A run that stops because of the stop file removes it. If the file is still there, the run ended
# for another reason, and must not be requeued.
if $asked_to_stop; then
  if [[ $status == 0 && ! -e $output_dir/STOP ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
  rm -f "$output_dir/STOP"
fi
exit "$status"
