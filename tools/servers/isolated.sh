#!/bin/sh
# Run a command in a new network namespace that has only loopback. torch's rendezvous stores listen
# on every interface, whatever address they are given, and must not be reachable from outside.
export GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' -- "$@"
