#!/usr/bin/env bash
# Start one rank for each GPU, on one node or on many. With several nodes, run this on each of
# them, with its own NODE_RANK.
#
#   launch/torchrun.sh CONFIG [key=value ...]
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/torchrun.sh CONFIG [key=value ...]
#
# Optional variables:
#   RANKS_PER_NODE  how many ranks to start on this node (default: one for each GPU)
#   MASTER_PORT     the port on node 0 where the ranks find each other (default 29500)
#   COMMAND         `verify` checks the layout instead of training
set -euo pipefail

if [[ ${NODES:-1} == 1 ]]; then
  job=(--standalone --local-addr 127.0.0.1)
else
  job=(
    --nnodes "$NODES"
    --node-rank "${NODE_RANK:?set it to the number of this node, from 0}"
    --master-addr "${MASTER_ADDR:?set it to the address of node 0}"
    --master-port "${MASTER_PORT:-29500}"
  )
fi

# torchrun on node 0 holds two connections from every rank, and the usual limit is 1,024 files.
ulimit -Sn "$(ulimit -Hn)"

# Megatron relies on this to overlap tensor-parallel collectives with matrix products.
export CUDA_DEVICE_MAX_CONNECTIONS=${CUDA_DEVICE_MAX_CONNECTIONS:-1}
exec torchrun "${job[@]}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
  -m megatron_rl "${COMMAND:-train}" "$@"
