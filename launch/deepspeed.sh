#!/usr/bin/env bash
# Start the ranks with DeepSpeed's launcher. The training itself still uses Megatron.
#
#   launch/deepspeed.sh HOSTFILE CONFIG [key=value ...]
#
# The hostfile has one line for each node, such as `node0 slots=8`.
#
# Optional variables:
#   LAUNCHER_OPTIONS  further options for `deepspeed`, which may contain quoted words
#   COMMAND           `verify` checks the layout instead of training
set -euo pipefail
source "$(dirname "$0")/common.sh"

hostfile=${1:?usage: deepspeed.sh HOSTFILE CONFIG [key=value ...]}
shift
# Without the file, DeepSpeed would silently use this node alone.
[[ -f $hostfile ]] || fail "the hostfile $hostfile does not exist"

split_options LAUNCHER_OPTIONS
exec deepspeed --hostfile "$hostfile" "${options[@]}" --module megatron_rl "${COMMAND:-train}" "$@"
