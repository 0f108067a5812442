"""A small training job for the launcher tests to start."""

import pytest

from tests.support.commands import write_config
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
