"""Sampling masks and experts' routes from a real server, for a tiny MoE model."""

import pytest

from megatron_rl.inference.servers.dialects import ROUTES_FLAG, Vllm
from tests.servers.processes import Server
from tests.servers.training import REAL, SIZES, assert_on_policy, config_for, train
from tests.support import models
from tests.support.ranks import run_ranks
from tests.support.replay import ignoring_sampling_masks
from tests.support.runs import read_metrics


@pytest.fixture(scope="module", params=REAL)
def server(request, tmp_path_factory):
    """Serve a model with the flag that replay needs. vLLM cannot report routes on a CPU."""
    folder = tmp_path_factory.mktemp("replay")
    sizes = SIZES | {"moe_intermediate_size": 64}
    if request.param == "sglang":
        # GLM's first layer is dense, and SGLang reports routes for that layer too.
        model = models.save("glm4_moe", folder / "model", **sizes)
        flag = ROUTES_FLAG
    else:
        model = models.save("qwen3_moe_normed", folder / "model", **sizes, num_hidden_layers=2)
        flag = Vllm.MASK_FLAG
    with Server(request.param, model, folder / "server.log", flags=[flag]) as started:
        yield started


@pytest.mark.parametrize("sync", ["disk", "collective"])
def test_with_top_p_and_routing_replay_every_step_is_on_policy(sync, server, prompts, tmp_path):
    """The run also evaluates greedily, which a vLLM that reports masks would refuse if asked so."""
    replays_routes = server.kind == "sglang"
    config = config_for(
        server,
        prompts,
        tmp_path / "run",
        sync,
        rollout={"top_p": 0.9, "replay_routing": replays_routes},
        parallel={"expert": 2},
        data={"eval_path": str(prompts)},
    )
    run_ranks(2, train, config)
    assert_on_policy(config.output_dir)
    if replays_routes:
        assert {step["routing_mismatch_ratio"] for step in read_metrics(config.output_dir)} == {0}


def _train_without_masks(config):
    with ignoring_sampling_masks():
        train(config)


def test_with_top_p_the_importance_ratio_is_biased_if_masks_are_ignored(server, prompts, tmp_path):
    config = config_for(server, prompts, tmp_path / "run", rollout={"top_p": 0.9})
    run_ranks(1, _train_without_masks, config)
    assert all(step["is_ratio_mean"] < 0.93 for step in read_metrics(config.output_dir))
