#!/usr/bin/env bash
# Run inference servers and the trainer in one Slurm job. The first SERVER_NODES nodes each run a
# server. The other nodes train through slurm.sbatch, whose variables and requeueing apply here too.
#
#   SERVER=vllm SERVER_NODES=2 MODEL=Qwen/Qwen3-8B \
#     sbatch --nodes 4 --gpus-per-node 8 launch/slurm_with_servers.sbatch CONFIG OUTPUT_DIR [key=value ...]
#
# SERVER (vllm or sglang) and MODEL are required. Each job generates new API keys for its servers.
#
# Optional variables:
#   SERVER_NODES            how many nodes run a server (default 1)
#   SERVER_GPUS             each server's tensor-parallel size (default 8)
#   SERVER_PORT             the port that the servers listen on (default 8000)
#   SERVER_START_SECONDS    how long to wait for the servers to start (default 1800)
#   SERVER_OPTIONS          further options for the servers, which may contain quoted words
#   SERVER_CONTAINER_IMAGE  the servers' Pyxis image (default CONTAINER_IMAGE; empty for none)
#
#SBATCH --job-name=megatron-rl
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source "${LAUNCH_DIR:-launch}/common.sh"

fresh_key() { od -An -N32 -tx1 /dev/urandom | tr -d ' \n'; }

: "${MODEL:?set it to the model to serve and to train}"
output_dir=${2:?usage: slurm_with_servers.sbatch CONFIG OUTPUT_DIR [key=value ...]}
port=${SERVER_PORT:-8000}
gpus=${SERVER_GPUS:-8}
count=${SERVER_NODES:-1}
mkdir -p "$output_dir"
server_folders=("$(realpath "$output_dir")") # The servers read new weights from there.
# Keys travel in the environment alone, since every user of a node can read a command line.
case ${SERVER:-} in
  vllm)
    VLLM_API_KEY=$(fresh_key)
    export VLLM_API_KEY
    server_folders+=("$middleware_dir")
    ;;
  sglang)
    SGLANG_API_KEY=$(fresh_key)
    SGLANG_ADMIN_API_KEY=$(fresh_key)
    export SGLANG_API_KEY SGLANG_ADMIN_API_KEY
    ;;
  *) fail "set SERVER to vllm or sglang" ;;
esac
export SLURM_EXPORT_ENV=ALL # Otherwise `sbatch --export=NAME` would hide the keys from srun's tasks.
split_options SERVER_OPTIONS
container_options "${SERVER_CONTAINER_IMAGE-${CONTAINER_IMAGE:-}}" "${server_folders[@]}"

mapfile -t all_hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
((count < ${#all_hosts[@]})) || fail "SERVER_NODES=$count leaves no node to train on: ask for more nodes"

urls=()
servers=()
trap 'kill "${servers[@]}" 2>/dev/null || true' EXIT
for host in "${all_hosts[@]:0:count}"; do
  srun --nodes 1 --ntasks 1 --nodelist "$host" "${container[@]}" \
    "$launch_dir/serve.sh" "$SERVER" "$MODEL" "$host" "$port" "$gpus" "${options[@]}" &
  servers+=($!)
  urls+=("http://$host:$port")
done

for index in "${!urls[@]}"; do
  until curl --silent --fail --noproxy '*' --max-time 10 --output /dev/null "${urls[index]}/health"; do
    kill -0 "${servers[index]}" 2>/dev/null ||
      fail "the server at ${urls[index]} exited during its start-up: see its output above"
    ((SECONDS < ${SERVER_START_SECONDS:-1800})) ||
      fail "the server at ${urls[index]} is not ready after $SECONDS s: raise SERVER_START_SECONDS"
    sleep 2
  done
done

TRAINER_HOSTS=${all_hosts[*]:count}
source "$launch_dir/slurm.sbatch" "$@" \
  "model.path=$MODEL" "rollout.source=$SERVER" "rollout.urls=[$(IFS=,; echo "${urls[*]}")]"
