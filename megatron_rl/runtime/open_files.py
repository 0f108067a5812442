"""Raising the limit on open files, which also counts sockets and is usually only 1,024."""

import contextlib
import os
import resource
import sys

from megatron_rl.runtime.errors import UserError

# Every rank connects to the job's store from its main thread and from its watchdog.
STORE_CONNECTIONS_PER_RANK = 2


def allow_connections_from(ranks: int) -> None:
    """Raise the limit on open files as far as allowed, so that a large job's ranks can connect.

    A rank holds a socket to every other rank for gloo. The process that hosts the job's
    `TCPStore` holds two more for each rank. That process is either rank 0 or the torchrun that
    started it, so the limit of the parent process is raised too in the second case.

    Args:
        ranks: The number of ranks in the job.

    Raises:
        UserError: If even the hard limit is too low for the store.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = STORE_CONNECTIONS_PER_RANK * ranks
    if hard_limit != resource.RLIM_INFINITY and hard_limit <= needed:
        raise UserError(
            f"{ranks} ranks need more than {needed} open files in one process, and `ulimit -Hn` "
            f"is {hard_limit}: raise that limit on every node"
        )
    with contextlib.suppress(ValueError):  # macOS reports a higher limit than it allows.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if sys.platform == "linux" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with contextlib.suppress(OSError):
            _, hard_limit = resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)
            resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
