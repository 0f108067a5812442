"""A real server keeps the frozen weights that later broadcasts, from two senders, leave out."""

from unittest import mock

import pytest

from megatron_rl.inference.servers.senders import Senders
from tests.servers.processes import Server
from tests.servers.training import REAL, SIZES, assert_on_policy, config_for, train
from tests.support import models
from tests.support.ranks import run_ranks


def _train_and_note_what_is_sent(config):
    """Return on rank 0, for each sync, whether it included the frozen weights."""
    with mock.patch.object(
        Senders, "round_count", autospec=True, side_effect=Senders.round_count
    ) as round_count:
        train(config)
    return [call.args[1] for call in round_count.call_args_list]


@pytest.mark.parametrize("kind", REAL)
def test_a_run_that_broadcasts_only_its_adapted_layers_stays_on_policy(
    kind, prompts, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    model = models.save("llama3", tmp_path / "model", **SIZES, num_hidden_layers=2, mlp_bias=False)
    with Server(kind, model, tmp_path / "server.log") as server:
        lora = {"rank": 2, "targets": ["q_proj"]}
        changes = {"model": {"lora": lora}, "parallel": {"tensor": 2}}
        config = config_for(server, prompts, tmp_path / "run", "collective", **changes)
        with_frozen, _ = run_ranks(2, _train_and_note_what_is_sent, config)
    assert with_frozen == [True, False, False]
    assert_on_policy(config.output_dir)
