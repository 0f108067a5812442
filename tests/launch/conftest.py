"""Jobs for the launcher tests to start: a small real one, and one that fails as it is told to."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT, environment, write_config
from tests.support.compare import assert_tensors_match
from tests.support.oracle import expected_history
from tests.support.runs import file_config, read_metrics, read_weights


class Job:
    """A training config that has been written to `path`, for a launcher to run."""

    def __init__(self, config, path):
        self.config = config
        self.path = write_config(config, path)
        self.output_dir = config.output_dir

    def assert_matches_reference(self):
        """Check the finished run's gradient norms and weights against the float64 reference."""
        expected = expected_history(self.config)
        norms = [step["grad_norm"] for step in read_metrics(self.output_dir)]
        expected_norms = [step["grad_norm"] for step in expected.metrics]
        assert norms == pytest.approx(expected_norms, rel=1e-5)
        assert_tensors_match(read_weights(self.output_dir), expected.weights, "weights")


@pytest.fixture
def job(tiny_model, rollout_file, tmp_path):
    """Return a `Job` that trains a tiny model on a rollout file."""
    config = file_config(
        tiny_model(), rollout_file("single_turn"), tmp_path / "run", checkpoint={"every": 50}
    )
    return Job(config, tmp_path / "config.yaml")


class ScriptedJob:
    """A job in which `scripted_torchrun.py` replaces torchrun and its ranks."""

    def __init__(self, folder):
        self.folder = folder
        program = Path(__file__).with_name("scripted_torchrun.py")
        (folder / "torchrun").write_text(f'#!/bin/sh\nexec {sys.executable} {program} "$@"\n')
        (folder / "torchrun").chmod(0o755)

    def variables(self, *plans):
        """Return the job's environment, given the list of what each node does at each start."""
        return {
            "PATH": f"{self.folder}:{environment()['PATH']}",
            "PYTHONPATH": str(ROOT),
            "FOLDER": str(self.folder),
            "PLANS": json.dumps(plans),
        }

    def starts(self, node=0):
        """Return what `scripted_torchrun.py` has recorded of each start on one node."""
        path = self.folder / f"starts_{node}.jsonl"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@pytest.fixture
def scripted(tmp_path):
    """Return a `ScriptedJob` in the test's folder."""
    return ScriptedJob(tmp_path)
