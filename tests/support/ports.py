"""A port is bound long after it is chosen, so each worker deals from a share of its own."""

import itertools
import os
import random

from megatron_rl.inference.servers.ports import PORTS, is_free


def _own_share():
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    share = range(2_000 + worker, PORTS.start, workers)
    return random.SystemRandom().sample(share, len(share))  # another pytest may be running


_ports = itertools.cycle(_own_share())


def free_port():
    return next(filter(is_free, _ports))
