#!/bin/sh
# Runs a command in a network of its own, with loopback alone. The stores by which torch's ranks
# meet listen on every interface, whatever address they are given.
export GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' -- "$@"
