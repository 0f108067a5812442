"""Samples with zero advantage skip the backward pass, without changing any result of training.

A flat group is one whose rewards are all equal, so that all of its advantages are zero.
"""

import functools
from unittest import mock

import pytest

from megatron_rl.config import Config
from megatron_rl.model.distributed.network import Network
from tests.support.compare import COST_METRIC_PREFIXES, assert_tensors_match, check_runs
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.runs import TOKEN_MASK, file_config, merge, train_watched

SMALL_MICRO_BATCHES = {"train": {"micro_batch_tokens": 40}}
TWO_UPDATES = {"train": {"minibatches": 2}}
# Each case is a model, the number of ranks, a layout, and further settings.
CASES = {
    "TP 2 x PP 2, two updates a step": ("llama", 4, {"tensor": 2, "pipeline": 2}, TWO_UPDATES),
    "CP 2, prompt_mean": ("llama", 2, {"context": 2}, {"loss": {"reduction": "prompt_mean"}}),
    "PP 2 x VPP 2 x DP 2, GSPO, unsharded optimizer": (
        "llama3",
        4,
        {"pipeline": 2, "virtual_pipeline": 2, "distributed_optimizer": False},
        {"loss": {"policy": "gspo", "reduction": "sequence_mean"}},
    ),
    "EP 2 over DP 2, replayed routes, recomputation": (
        "qwen3_moe",
        2,
        {"expert": 2, "recompute": "full"},
        {"rollout": {"replay_routing": True}},
    ),
}


@pytest.fixture(scope="module")
def config_of(tiny_model, rollout_file, tmp_path_factory):
    """Return a function that makes a config whose steps have different shares of flat groups."""

    def make(design="llama", **changes):
        folders = tiny_model(design), rollout_file("flat", design), tmp_path_factory.mktemp("run")
        return file_config(*folders, **merge(SMALL_MICRO_BATCHES, changes))

    return make


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_skips_flat_groups_matches_the_oracle(case, config_of):
    design, ranks, layout, changes = CASES[case]
    (history,) = check_runs(ranks, config_of(design, parallel=layout, **changes))
    most_flat, all_flat, one_flat = history.metrics
    assert 0 < most_flat["backward_tokens"] < 0.5 * most_flat["computed_tokens"]
    assert 0 < one_flat["backward_tokens"] < one_flat["computed_tokens"]
    assert all_flat["backward_tokens"] == all_flat["grad_norm"] == all_flat["skipped_updates"] == 0
    assert all_flat["kept_tokens"] > 0


@reuses_ranks
def _train_with_and_without_skipping(skipping, plain):
    """Return both runs' histories, and how many positions the first run backpropagated through."""
    run_schedule = Network.run_schedule
    sizes = []

    def counting(self, chunks, batches, head, forward_only):
        sizes.extend(batch.size for batch in batches if not forward_only)
        return run_schedule(self, chunks, batches, head, forward_only)

    with mock.patch.object(Network, "run_schedule", counting):
        (skipped,) = train_watched(skipping)
    with mock.patch.object(Config, "zero_advantage_has_no_gradient", False):
        return skipped, *train_watched(plain), sum(sizes)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_every_metric_and_gradient_is_the_same_without_skipping(lora, config_of):
    settings = {"model": {"lora": lora}, "off_policy_correction": TOKEN_MASK} | TWO_UPDATES
    configs = config_of(**settings), config_of(**settings)
    ((skipped, plain, positions),) = run_ranks(1, _train_with_and_without_skipping, *configs)

    assert positions == sum(step["backward_tokens"] for step in skipped.metrics)
    assert positions < sum(step["backward_tokens"] for step in plain.metrics) / 2
    for step, plain_step in zip(skipped.metrics, plain.metrics, strict=True):
        results = {
            name: value
            for name, value in plain_step.items()
            if not name.startswith(COST_METRIC_PREFIXES)
        }
        assert {name: step[name] for name in results} == pytest.approx(results, rel=1e-5, abs=1e-6)
    for gradients, expected in zip(skipped.gradients, plain.gradients, strict=True):
        assert_tensors_match(gradients, expected, "gradients")


def test_no_group_is_skipped_if_a_loss_term_does_not_depend_on_advantages(config_of, tiny_model):
    # Every group of the second step is flat.
    two_steps = functools.partial(config_of, train={"steps": 2, "micro_batch_tokens": 128})
    configs = [
        two_steps(loss={"kl_coef": 0.5}),
        two_steps(loss={"entropy_coef": 0.3}),
        two_steps("mixtral", loss={"moe_aux_coef": 0.1}),
        two_steps(loss={"policy": "sft"}, off_policy_correction={}),
        two_steps(loss={"policy": {"tests.support.algorithms:spans_samples": {"beta": 0.1}}}),
        two_steps(distillation={"teacher": str(tiny_model("qwen2"))}),
    ]
    for history in run_ranks(1, train_watched, *configs)[0]:
        assert all(step["backward_tokens"] == step["computed_tokens"] for step in history.metrics)
        assert history.metrics[1]["grad_norm"] > 0
