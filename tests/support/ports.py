"""Choose ports for tests.

A port may be bound long after it is chosen. So each pytest-xdist worker draws from a separate set
of ports, all of them below the range that the product itself uses.
"""

import itertools
import os
import random

from megatron_rl.inference.servers.ports import PORTS, is_free


def _ports_of_this_worker():
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    share = range(2_000 + worker, PORTS.start, workers)
    # The order is random, since another pytest may be running on the same machine.
    return random.SystemRandom().sample(share, len(share))


_ports = itertools.cycle(_ports_of_this_worker())


def free_port():
    """Return a port that is free now, and that no other worker of this pytest run will choose."""
    return next(filter(is_free, _ports))
