"""FLOPs and the balance of ranks count only the keys within each layer's sliding window."""

from dataclasses import replace

import numpy as np
import pytest

from megatron_rl import Sample
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.rules import packing_rules
from megatron_rl.batching.step_plan import StepPlan
from megatron_rl.config import AdvantageConfig
from megatron_rl.model.architecture import Architecture
from tests.support import models
from tests.support.runs import file_config


def rules_for(design, ranks=1, **changes):
    config = file_config("model", "rollouts.jsonl", "run", **changes)
    return packing_rules(config, Architecture.of(models.config(design)), ranks, gpu=False)


def plan(samples, rules):
    batch = Batch([samples])
    batch.add_advantages(AdvantageConfig())
    return StepPlan(batch, 1, rules, "token_mean")


@pytest.mark.parametrize("lora", [None, {}], ids=["whole weights", "LoRA"])
@pytest.mark.parametrize(
    ("design", "windows"),
    [("llama", [None, None]), ("mistral", [5, 5]), ("gpt_oss", [5, None]), ("qwen3_5", [None])],
)
def test_attention_flops_equal_a_count_of_every_query_and_key(design, windows, lora):
    # Shared prefixes and whole samples end before, at and after the end of the window.
    samples = [
        Sample([prompt] * prompt, [20 + length] * length, reward=length**0.5)
        for prompt in (2, 5, 9)
        for length in (1, 2, 4, 11)
    ]
    inputs = [[*sample.prompt_ids, *sample.response_ids[:-1]] for sample in samples]
    nodes = {tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))}
    pairs = sum(
        window is None or len(node) - 1 - key < window
        for window in windows
        for node in nodes
        for key in range(len(node))
    )
    # Each of 4 heads takes two products of width 8, at 6 FLOPs each for forward and backward.
    expected = pairs * 4 * 2 * 8 * 6

    rules = rules_for(design, model={"lora": lora})
    with_attention = plan(samples, rules).cost().flops
    without_attention = plan(samples, replace(rules, attention_costs={})).cost().flops
    assert with_attention - without_attention == pytest.approx(expected, rel=1e-9)


def test_ranks_get_equal_tokens_when_every_layer_has_a_short_window():
    """Ranks are balanced by tokens here, since a short window makes every token cost the same.

    A cost that ignored the window would give the long sample's rank far fewer tokens.
    """
    lengths = [400] + [20] * 80
    samples = [Sample([n], [1] * length, reward=n**0.5) for n, length in enumerate(lengths)]
    shares = plan(samples, rules_for("mistral", ranks=2)).replica_batches()
    tokens = [sum(pack.filled for pack in update.packs) for (update,) in shares]
    assert np.ptp(tokens) <= 20
