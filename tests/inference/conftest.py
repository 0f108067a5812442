import contextlib

import pytest

from tests.support import stand_in
from tests.support.runs import merge, sampling_config


@pytest.fixture
def served(tiny_model, prompts, tmp_path):
    """Starts a server for each set of faults, and gives a config that uses them."""
    with contextlib.ExitStack() as stack:

        def make(kind, *faults, model=None, **changes):
            servers = (
                stand_in.serving(kind, model or tiny_model(), **{"keys": stand_in.KEYS} | each)
                for each in faults
            )
            rollout = {
                "source": kind,
                "urls": list(map(stack.enter_context, servers)),
                "save": True,
            }
            settings = merge({"rollout": rollout, "optimizer": {"lr": 0.03}}, changes)
            return sampling_config(tiny_model(), prompts, tmp_path / "run", **settings)

        yield make
