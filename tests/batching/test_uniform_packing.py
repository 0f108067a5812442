"""The packer's micro-batches for real models, and the speed estimate's arithmetic for them."""

from pathlib import Path

import numpy as np
import pytest

from megatron_rl.batching.balance import plan_update
from megatron_rl.batching.rules import packing_rules
from megatron_rl.batching.sequence import TrainingSequence
from megatron_rl.data.trunk import TrunkRole
from megatron_rl.engine.uniform_packing import SampleLengths, replica_micro_batches
from megatron_rl.model.architecture import Architecture
from tests.support import recipes
from tests.support.commands import ROOT


def plan_equal_samples(config, model, prompt, response, gpu):
    """Return the packer's micro-batches for four groups of eight samples with these lengths."""
    sequences = [
        TrainingSequence(
            np.full(prompt, group, np.int32),
            np.full(response, number, np.int32),
            np.arange(prompt, prompt + response),
            per_target={},
        )
        for group in range(4)
        for number in range(8)
    ]
    rules = packing_rules(config, model, config.parallel.ranks_per_replica, gpu)
    (planned,) = plan_update(sequences, rules)
    return planned


@pytest.mark.parametrize(
    ("prompt", "response", "overrides", "trunks"),
    [
        (512, 448, [], 0),
        (1024, 8192, [], 0),
        (1024, 1536, [], 0),
        (2048, 1024, [], 4),
        (4096, 1024, [], 4),
        (8192, 2048, [], 4),
        (20_000, 4096, [], 4),
        (20_000, 4096, ["train.share_prefixes=false"], 0),
        (20_000, 4096, ["model.lora={}"], 4),
    ],
)
def test_the_estimate_has_the_packers_micro_batches(prompt, response, overrides, trunks):
    step = "rollout.groups_per_step=4", "rollout.group_size=8", "parallel.tensor=1"
    config = recipes.load("qwen3_8b", *step, "train.micro_batch_tokens=8192", *overrides)
    model = Architecture.read(Path(config.model.path))
    planned = plan_equal_samples(config, model, prompt, response, gpu=True)
    packs = [pack for pack, _ in planned if pack.role is not TrunkRole.KEEP]

    estimate = replica_micro_batches(config, model, SampleLengths(prompt, response), world_size=1)
    assert sum(pack.is_trunk for pack in packs) == trunks
    assert sum(batches.number for batches in estimate if batches.are_trunks) == trunks
    assert sum(batches.number for batches in estimate) == len(packs)
    positions = sum(batches.number * batches.positions for batches in estimate)
    assert positions == sum(pack.size for pack in packs)


@pytest.mark.parametrize(
    ("name", "tensor", "prompt", "gpu", "has_trunk"),
    [
        ("qwen3-1.7b", 1, 2048, True, False),
        ("qwen3-1.7b", 1, 6144, True, True),
        ("qwen3-8b", 1, 2048, True, True),
        ("qwen3-8b", 8, 2048, True, False),
        ("qwen3-8b", 8, 2048, False, True),
    ],
)
def test_a_gpu_keeps_no_trunk_whose_launches_take_longer_than_it_saves(
    name, tensor, prompt, gpu, has_trunk
):
    config = recipes.load("qwen3_8b", "train.micro_batch_tokens=8192", f"parallel.tensor={tensor}")
    model = Architecture.read(ROOT / "tools" / "models" / name)
    planned = plan_equal_samples(config, model, prompt, 1024, gpu)
    assert any(pack.is_trunk for pack, _ in planned) == has_trunk
