"""Find out whether a job's processes can take more host memory without being killed for it."""

import contextlib
import os
import resource
import socket
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import psutil

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_MOUNTS = Path("/sys/fs/cgroup")


class MemoryRequest(NamedTuple):
    """One process's wish for more host memory, and what each of its limits still allows."""

    nbytes: int
    below_peak: int
    """The process has used this many bytes more at its peak than it does now."""
    available: dict[str, int]
    """This maps each limit to the bytes left under it. Processes that share one name it alike."""

    @classmethod
    def of(cls, nbytes: int) -> Self:
        """Describe this process's wish for `nbytes`, under its host's, cgroups' and own limits."""
        host = socket.gethostname()
        used = psutil.Process().memory_info()
        available = {f"the host {host}": psutil.virtual_memory().available}
        for folder, left in _left_in_cgroups():
            # Containers on one host see different cgroups under the same path.
            available[f"cgroup {folder.stat().st_ino} ({folder}) on {host}"] = left
        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_space != resource.RLIM_INFINITY:
            available[f"`ulimit -v` of process {os.getpid()} on {host}"] = address_space - used.vms
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        return cls(nbytes, max(peak - used.rss, 0), available)


def describe_shortage(requests: Sequence[MemoryRequest]) -> str | None:
    """Return which limit is too tight for the requests of all processes together, or None.

    The processes go on working while they hold the memory. So as much again must stay free, and
    also enough for all of them to return to their peaks.
    """
    wanted = Counter[str]()
    below_peak = Counter[str]()
    available: dict[str, int] = {}
    for request in requests:
        for limit, left in request.available.items():
            wanted[limit] += request.nbytes
            below_peak[limit] += request.below_peak
            available[limit] = min(left, available.get(limit, left))
    for limit, left in available.items():
        margin = max(wanted[limit], below_peak[limit])
        if wanted[limit] + margin > left:
            return (
                f"{limit} has {left / 1e9:.3g} GB left, which is too little for "
                f"{wanted[limit] / 1e9:.3g} GB and a margin of {margin / 1e9:.3g} GB"
            )
    return None


def _left_in_cgroups() -> Iterator[tuple[Path, int]]:
    """Yield this process's memory cgroup and those above it, each with the bytes that it has left.

    Slurm and containers limit a job in this way, and the host's free memory does not show it.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # This is version 2 of cgroups.
            names = ("memory.max", "memory.current", "")
        elif controllers == "memory":
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = CGROUP_MOUNTS / controllers / group
            # A container sees only some of the folders, and a cgroup without a limit says "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                yield folder, _left_in_cgroup(folder, *names)


def _left_in_cgroup(folder: Path, limit_file: str, usage_file: str, prefix: str) -> int:
    limit = int((folder / limit_file).read_text())
    usage = int((folder / usage_file).read_text())
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    # The usage includes cached files, which the kernel drops before it kills anything.
    cached = int(counts[f"{prefix}active_file"]) + int(counts[f"{prefix}inactive_file"])
    return limit - usage + cached
