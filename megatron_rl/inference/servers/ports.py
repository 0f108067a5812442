"""Choosing TCP ports for servers, which bind them only at the end of a long start-up."""

import contextlib
import itertools
import random
import socket

# SGLang picks its internal ports from 22,000 up, and the kernel's ephemeral ports are higher still.
# A port below both is unlikely to be taken between our choice and the server's bind.
PORTS = range(12_000, 22_000)


def free_ports(count: int) -> list[int]:
    """Return `count` different TCP ports that are free at the moment.

    They are chosen at random, because another run on this node may be choosing at the same time.
    """
    candidates = random.SystemRandom().sample(PORTS, len(PORTS))
    return list(itertools.islice(filter(is_free, candidates), count))


def is_free(port: int) -> bool:
    """Return whether a TCP port can be bound on all network interfaces.

    All interfaces count because torch's `TCPStore` listens on all of them. The test binds the
    port, but never listens on it.
    """
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind(("", port))
        return True
    return False
