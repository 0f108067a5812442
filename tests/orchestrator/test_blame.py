"""A job that fails reports the error that caused it, and blames no rank for a user's error."""

import os

import pytest

import megatron_rl
from megatron_rl.engine.publishing.sharded_weights import ShardedWeights
from megatron_rl.model.distributed.network import Network
from megatron_rl.runtime import ending
from tests.support.ranks import rank_errors
from tests.support.runs import file_config, sampling_config


def _train_with_a_broken_gather(config):
    def fail(*_):
        raise MemoryError("the gather's own words")
        yield

    if os.environ["RANK"] == "1":
        Network.gather = fail
        ShardedWeights.read = fail
    megatron_rl.train(config)


@pytest.mark.parametrize("source", ["embedded", "file"])
def test_a_gather_that_fails_on_one_rank_ends_all_with_its_error(
    source, tiny_model, prompts, rollout_file, tmp_path
):
    """Make rank 1 fail while the weights are gathered, and expect its error everywhere.

    A run that samples first gathers them for the sampler. A run on a file does so for its export.
    """
    settings = {
        "parallel": {"pipeline": 2},
        "train": {"steps": 1, "stall_timeout": 2},
        "checkpoint": {"every": 50},
    }
    if source == "embedded":
        config = sampling_config(tiny_model(), prompts, tmp_path / "run", **settings)
    else:
        config = file_config(
            tiny_model(), rollout_file("single_turn"), tmp_path / "run", **settings
        )
    for error in rank_errors(2, _train_with_a_broken_gather, config, deadline=60):
        assert "the gather's own words" in str(error)


@pytest.mark.parametrize("kind", [ConnectionResetError, RuntimeError])
def test_a_users_lost_connection_is_not_blamed_on_a_rank(kind):
    with pytest.raises(kind) as raised:
        raise kind("Connection reset by peer")
    assert not ending.is_lost_peer(raised.value)
