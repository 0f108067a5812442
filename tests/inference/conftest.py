"""A fixture that starts stand-in servers, and configures a tiny run to sample from them."""

import contextlib

import pytest

from tests.servers.training import LARGE_UPDATES
from tests.support import stand_in
from tests.support.runs import merge, sampling_config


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
