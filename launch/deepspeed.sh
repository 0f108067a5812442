#!/usr/bin/env bash
# Start the ranks with DeepSpeed's launcher. Training is still Megatron's.
#
#   launch/deepspeed.sh HOSTFILE CONFIG [key=value ...]
#
# The hostfile has one line a node: `node0 slots=8`. LAUNCHER_OPTIONS go to `deepspeed`.
set -euo pipefail
source "$(dirname "$0")/common.sh"

hostfile=${1:?usage: deepspeed.sh HOSTFILE CONFIG [key=value ...]}
shift
# Without the file, DeepSpeed would quietly use this node alone.
[[ -f $hostfile ]] || fail "there is no hostfile $hostfile"

split_options LAUNCHER_OPTIONS
exec deepspeed --hostfile "$hostfile" "${options[@]}" --module megatron_rl "${COMMAND:-train}" "$@"
