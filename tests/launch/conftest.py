import pytest

from tests.support.commands import write_config
from tests.support.compare import assert_tensors_match
from tests.support.oracle import expected_history
from tests.support.runs import file_config, read_metrics, read_weights


class Job:
    """A config on disk, and the check that whatever ran it got one rank's result."""

    def __init__(self, config, path):
        self.config, self.path, self.output_dir = (
            config,
            write_config(config, path),
            config.output_dir,
        )

    def assert_done_right(self):
        expected = expected_history(self.config)
        norms = [
            [step["grad_norm"] for step in steps]
            for steps in (read_metrics(self.output_dir), expected.metrics)
        ]
        assert norms[0] == pytest.approx(norms[1], rel=1e-5)
        assert_tensors_match(read_weights(self.output_dir), expected.weights, "weights")


@pytest.fixture
def job(tiny_model, rollout_file, tmp_path):
    config = file_config(
        tiny_model(), rollout_file("single_turn"), tmp_path / "run", checkpoint={"every": 50}
    )
    return Job(config, tmp_path / "config.yaml")
