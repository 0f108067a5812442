"""A fixture that the tests of a run's files and resumes share."""

import pytest

from tests.support.runs import file_config, merge


@pytest.fixture
def settings(tiny_model, rollout_file, tmp_path):
    """Return a function from changes to the config of a run of two steps that saves at its end."""

    def make(**changes):
        base = {"checkpoint": {"every": 50}, "train": {"steps": 2}}
        inputs = tiny_model(), rollout_file("single_turn"), tmp_path / "run"
        return file_config(*inputs, **merge(base, changes))

    return make
