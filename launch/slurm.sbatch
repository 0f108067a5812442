#!/usr/bin/env bash
# One torchrun a node. Before the time limit the run saves and stops, and the job requeues
# itself to resume. Submit it from the checkout, or set LAUNCH_DIR to this folder.
#
#   sbatch --nodes 8 --gpus-per-node 8 --time 4:00:00 launch/slurm.sbatch CONFIG OUTPUT_DIR [key=value ...]
#
# Optional: CONTAINER_IMAGE and CONTAINER_MOUNTS (Pyxis), and the variables of torchrun.sh.
# A container always sees the working directory and OUTPUT_DIR.
# The signal's 900 seconds must cover one step and one checkpoint.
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
rm -f "$output_dir/STOP" # left by a job that was killed before it could obey

# torchrun does not pass SIGUSR1 on, so the request goes through the run's stop file.
asked_to_stop=false
trap 'asked_to_stop=true; touch "$output_dir/STOP"' USR1

# Looked up here, since a container seldom has scontrol.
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

# The run removes the stop file when it obeys it. If the file is still there, the run ended first.
if $asked_to_stop; then
  if [[ $status == 0 && ! -e $output_dir/STOP ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  fi
  rm -f "$output_dir/STOP"
fi
exit "$status"
