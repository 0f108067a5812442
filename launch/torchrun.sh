#!/usr/bin/env bash
# Start one rank for each GPU, on one node or on many. With several nodes, run this on each of
# them, with its own NODE_RANK.
#
#   launch/torchrun.sh CONFIG [key=value ...]
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/torchrun.sh CONFIG [key=value ...]
#
# If a rank or a node is lost, all nodes restart from the newest checkpoint. If this script is lost
# with its node, run it again there or on another node: the others wait for it. A mistake in the
# config and a request to stop lead to no restart. docs/recovery.md lists the exit statuses.
#
# Optional variables:
#   RANKS_PER_NODE  how many ranks to start on this node (default: one for each GPU)
#   MASTER_PORT     the port on node 0 where the nodes find each other (default 29500)
#   MAX_RESTARTS    how often to restart the job (default 3)
#   JOIN_SECONDS    how long to wait for the other nodes before each start (default 600)
#   COMMAND         `verify` checks the layout instead of training, and is never restarted
set -euo pipefail
source "$(dirname "$0")/common.sh"

check_numbers NODES NODE_RANK MASTER_PORT MAX_RESTARTS JOIN_SECONDS
if [[ ${NODES:-1} == 1 ]]; then
  job=(--nodes 1 --node-rank 0 --master-addr 127.0.0.1)
else
  job=(
    --nodes "$NODES"
    --node-rank "${NODE_RANK:?set it to the number of this node, from 0}"
    --master-addr "${MASTER_ADDR:?set it to the address of node 0}"
  )
  ((NODE_RANK < NODES)) || fail "NODE_RANK counts from 0, so it must be below NODES=$NODES"
fi

# torchrun on node 0 holds two connections from every rank, and the usual limit is 1,024 files.
ulimit -Sn "$(ulimit -Hn)"

# train.max_minutes counts from here, and not from the latest restart.
export MEGATRON_RL_JOB_START=${MEGATRON_RL_JOB_START:-$(date +%s)}

# Megatron relies on this to overlap tensor-parallel collectives with matrix products.
export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}
exec python3 -m megatron_rl.runtime.restarts "${job[@]}" --master-port "${MASTER_PORT:-29500}" \
  --max-restarts "$(allowed_restarts)" --join-seconds "${JOIN_SECONDS:-600}" \
  -- --nproc-per-node "${RANKS_PER_NODE:-gpu}" -m megatron_rl "${COMMAND:-train}" "$@"
