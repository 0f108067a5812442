"""Check whether a process that a test has started is still running."""

import psutil


def is_running(pid):
    """Return whether the process exists and is not a zombie."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
