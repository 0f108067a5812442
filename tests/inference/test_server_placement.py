"""The GPUs on which a run starts its own servers, and the memory that it gives them."""

from types import SimpleNamespace

import pytest
import torch

from megatron_rl import UserError
from megatron_rl.inference.servers.placement import place_servers
from megatron_rl.model.architecture import Architecture
from tests.support.commands import ROOT


@pytest.fixture
def place(configure, monkeypatch):
    """Return a function that places servers for four ranks, on a node that claims eight GPUs."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)

    def placed(gigabytes=80, shape="qwen3-1.7b", **changes):
        model = Architecture.read(ROOT / "tools/models" / shape)
        memory = SimpleNamespace(total_memory=gigabytes * 1e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: memory)
        return place_servers(configure("vllm", **changes), model, 4, torch.bfloat16)

    return placed


def test_servers_share_the_trainers_gpus_unless_given_others(place):
    # The trainer keeps 6 + 12 / 4 bytes for each of 1.72e9 parameters, which is 0.19 of a GPU.
    assert place(server={"tensor_parallel": 2}) == ([[0, 1], [2, 3]], True, 0.66, 256)
    apart = place(server={"devices": [4, 7]}, rollout={"max_staleness": 1})
    assert apart == ([[4], [7]], False, None, 256)


def test_a_hybrid_runs_no_more_sequences_than_it_has_states_for(place):
    # Qwen3.5-9B has 17.9 GB of weights, and 24 layers that each keep 2.2 MB for a sequence.
    # 85% of 32 GB, less the weights and 2 GB to work in, holds 138 such states.
    hybrid = {"shape": "qwen3.5-9b", "server": {"devices": [4]}}
    assert place(gigabytes=32, **hybrid).max_sequences == 138
    assert place(gigabytes=80, **hybrid).max_sequences == 256


def test_a_shared_gpu_must_hold_the_cache_of_the_longest_sample(place):
    # A GPU of 28 GB leaves 2.9 GB for the cache, and a token takes 115 kB.
    assert place(gigabytes=28, rollout={"max_new_tokens": 24_000}).sleeps
    with pytest.raises(UserError, match="the cache for a sample of 26,000 tokens"):
        place(gigabytes=28, rollout={"max_new_tokens": 24_000}, data={"max_prompt_tokens": 2_000})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout": {"max_staleness": 1}}, "max_staleness needs servers on GPUs of their own"),
        ({"server": {"weight_sync": "collective", "devices": [3, 4]}}, "collective sync needs"),
        ({"server": {"devices": [8]}}, "names GPU 8, and this node shows 8"),
        ({"server": {"tensor_parallel": 3}}, "does not divide the trainer's 4 GPUs"),
        ({"gigabytes": 20}, "no room for a server"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(changes, message, place):
    with pytest.raises(UserError, match=message):
        place(**changes)


def test_a_job_on_several_nodes_cannot_start_its_own_servers(place, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(UserError, match="on one node only"):
        place()
