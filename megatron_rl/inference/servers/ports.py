"""Ports for programs that bind them only after a long start."""

import contextlib
import itertools
import random
import socket

# Below those that SGLang draws for itself, from 22,000, and those that the system deals.
PORTS = range(12_000, 22_000)


def free_ports(count: int) -> list[int]:
    """All different, and random, since another run on this node may be choosing too."""
    candidates = random.SystemRandom().sample(PORTS, len(PORTS))
    return list(itertools.islice(filter(is_free, candidates), count))


def is_free(port: int) -> bool:
    """On every interface, since torch's stores listen on all. The probe itself never listens."""
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind(("", port))
        return True
    return False
