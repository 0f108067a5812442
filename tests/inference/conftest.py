"""Fixtures for tiny runs that sample from stand-in servers, or that start such servers."""

import contextlib
import sys

import psutil
import pytest

from tests.servers.training import LARGE_UPDATES
from tests.support import stand_in, stand_in_proxy
from tests.support.runs import merge, sampling_config

PROXY = stand_in_proxy.__file__


@pytest.fixture
def served(tiny_model, prompts, tmp_path):
    """Return a function `(kind, *faults, model=None, **changes)` that makes a run's config.

    It starts one stand-in for each dict of faults, which serves `model` or else the run's own
    model. `changes` are merged into the config. The stand-ins end with the test.
    """
    with contextlib.ExitStack() as stack:

        def start_and_configure(kind, *faults_by_server, model=None, **changes):
            folder = model or tiny_model()
            urls = [
                stack.enter_context(stand_in.serving(kind, folder, keys=stand_in.KEYS, **faults))
                for faults in faults_by_server
            ]
            rollout = {"source": kind, "urls": urls, "save": True, "max_new_tokens": 3}
            settings = merge(LARGE_UPDATES | {"rollout": rollout}, changes)
            return sampling_config(tiny_model(), prompts, tmp_path / "run", **settings)

        yield start_and_configure


@pytest.fixture
def configure(tiny_model, prompts, tmp_path):
    """Return a function that makes the config of a run which starts servers of a given kind."""

    def make(kind, **changes):
        settings = LARGE_UPDATES | {"rollout": {"source": kind, "max_new_tokens": 3}}
        return sampling_config(tiny_model(), prompts, tmp_path / "run", **merge(settings, changes))

    return make


@pytest.fixture
def server_command(tiny_model, tmp_path):
    """Return a function that starts a stand-in for each dict of faults, and returns a command.

    Each server that a run starts with that command is a proxy of one of those stand-ins.
    """
    with contextlib.ExitStack() as stack:

        def start(kind, *faults_by_server):
            urls = [
                stack.enter_context(stand_in.serving(kind, tiny_model(), **faults))
                for faults in faults_by_server
            ]
            return [sys.executable, "-I", "-S", PROXY, str(tmp_path), ",".join(urls)]

        yield start


def running_servers():
    """Return the processes of the servers that this rank has started, and that are still alive."""
    servers = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline()[1:4] == ["-I", "-S", PROXY]:
                servers.append(child)
    return servers
