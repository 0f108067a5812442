"""Samples with no advantage get no backward pass, and no result shows it."""

from unittest import mock

import pytest

from megatron_rl.config import Config
from megatron_rl.model.distributed.network import Network
from tests.support.compare import COSTS, assert_matches_oracle, assert_tensors_match
from tests.support.ranks import run_ranks
from tests.support.runs import TOKEN_MASK, file_config, merge, train_watched

SMALL = {"train": {"micro_batch_tokens": 40}}
TWICE = {"train": {"minibatches": 2}}
CASES = {
    "DP 4": ("llama", {}, {}),
    "TP 2 x PP 2, two updates a step": ("llama", {"tensor": 2, "pipeline": 2}, TWICE),
    "TP 2 without SP x CP 2, prompt_mean": (
        "llama",
        {"tensor": 2, "sequence": False, "context": 2},
        {"loss": {"reduction": "prompt_mean"}},
    ),
    "PP 2 x VPP 2 x DP 2, GSPO, whole optimizer": (
        "llama3",
        {"pipeline": 2, "virtual_pipeline": 2, "distributed_optimizer": False},
        {"loss": {"policy": "gspo", "reduction": "sequence_mean"}},
    ),
    "EP 2 x DP 2, replayed routes, recomputation": (
        "qwen3_moe",
        {"expert": 2, "recompute": "full"},
        {"rollout": {"replay_routing": True}},
    ),
}


@pytest.fixture(scope="module")
def config_of(tiny_model, rollout_file, tmp_path_factory):
    def make(design="llama", **changes):
        folders = tiny_model(design), rollout_file("flat", design), tmp_path_factory.mktemp("run")
        return file_config(*folders, **merge(SMALL, changes))

    return make


@pytest.fixture(scope="module")
def runs(config_of):
    configs = [config_of(model, parallel=layout, **rest) for model, layout, rest in CASES.values()]
    histories = run_ranks(4, train_watched, *configs)[0]
    return dict(zip(CASES, zip(histories, configs, strict=True), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_every_result_is_the_references(case, runs):
    history, config = runs[case]
    assert_matches_oracle(history, config)
    most_flat, all_flat, one_flat = history.metrics
    assert 0 < most_flat["backward_tokens"] < 0.5 * most_flat["computed_tokens"]
    assert 0 < one_flat["backward_tokens"] < one_flat["computed_tokens"]
    assert all_flat["backward_tokens"] == all_flat["grad_norm"] == all_flat["skipped_updates"] == 0
    assert all_flat["kept_tokens"] > 0


def _with_and_without_skipping(skipping, plain):
    """Also the positions that Megatron's schedule was given for a backward pass."""
    run_schedule, sizes = Network.run_schedule, []

    def counting(self, chunks, batches, head, forward_only):
        sizes.extend(batch.size for batch in batches if not forward_only)
        return run_schedule(self, chunks, batches, head, forward_only)

    with mock.patch.object(Network, "run_schedule", counting):
        (skipped,) = train_watched(skipping)
    with mock.patch.object(Config, "zero_advantage_has_no_gradient", False):
        return skipped, *train_watched(plain), sum(sizes)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_every_metric_is_as_without_skipping(lora, config_of):
    settings = {"model": {"lora": lora}, "off_policy_correction": TOKEN_MASK} | TWICE
    configs = config_of(**settings), config_of(**settings)
    ((skipped, plain, positions),) = run_ranks(1, _with_and_without_skipping, *configs)

    assert positions == sum(step["backward_tokens"] for step in skipped.metrics)
    assert positions < sum(step["backward_tokens"] for step in plain.metrics) / 2
    for ours, theirs in zip(skipped.metrics, plain.metrics, strict=True):
        results = {name: value for name, value in theirs.items() if not name.startswith(COSTS)}
        assert {name: ours[name] for name in results} == pytest.approx(results, rel=1e-5, abs=1e-6)
    for ours, theirs in zip(skipped.gradients, plain.gradients, strict=True):
        assert_tensors_match(ours, theirs, "gradients")


def test_any_other_term_gives_them_a_gradient(config_of, tiny_model):
    configs = [
        config_of(loss={"kl_coef": 0.5}),
        config_of(loss={"entropy_coef": 0.3}),
        config_of("mixtral", loss={"moe_aux_coef": 0.1}),
        config_of(loss={"policy": "sft"}, off_policy_correction={}),
        config_of(loss={"policy": {"tests.support.algorithms:spans_samples": {"beta": 0.1}}}),
        config_of(distillation={"teacher": str(tiny_model("qwen2"))}),
    ]
    for history in run_ranks(1, train_watched, *configs)[0]:
        assert all(step["backward_tokens"] == step["computed_tokens"] for step in history.metrics)
        assert history.metrics[1]["grad_norm"] > 0
