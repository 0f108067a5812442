"""Choose the network interface on which gloo, torch's backend for CPU tensors, listens.

By default gloo listens on the address that the host's name resolves to. Debian, Ubuntu and many
containers resolve it to loopback, where ranks on other nodes cannot connect.
"""

import contextlib
import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

GLOO_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: dist.Store, rank: int, world_size: int, master: str) -> None:
    """Set GLOO_SOCKET_IFNAME to the interface that reaches the other nodes, if gloo needs it.

    Every rank must call this before it creates a gloo group. It changes nothing if the user has
    set the variable, or if the host's name resolves to an address that other nodes can use.

    Args:
        store: The job's store, under a prefix that no earlier call has used.
        rank: This process's rank.
        world_size: The number of ranks.
        master: The name or address of the node that hosts the store.
    """
    address = _source_address(master)
    store.set(f"address/{rank}", address or "")
    if GLOO_INTERFACE_VARIABLE in os.environ or _source_address(socket.gethostname()):
        return
    if address is None:
        # This is the master's node, which reaches itself through loopback. Use the route to a
        # rank on another node. If there is none, loopback is all that the job needs.
        published = store.multi_get([f"address/{peer}" for peer in range(world_size)])
        peer_address = next(filter(None, published), None)
        address = _source_address(peer_address.decode()) if peer_address else None
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ[GLOO_INTERFACE_VARIABLE] = interface
            return


def _source_address(host: str) -> str | None:
    """Return this machine's address on the route to `host`, or None if it is loopback or absent."""
    routes = []
    with contextlib.suppress(socket.gaierror):
        routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    for family, kind, _, _, destination in routes:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(destination)  # For UDP this only looks up the route, and sends nothing.
            address = probe.getsockname()[0]
            return None if ipaddress.ip_address(address).is_loopback else address
    return None
