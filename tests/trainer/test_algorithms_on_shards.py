"""Every estimator, loss, correction and reduction, on multi-turn rollouts, on 8 ranks."""

import numpy as np
import pytest

from megatron_rl.batching.rules import packing_rules
from megatron_rl.model.architecture import Architecture
from megatron_rl.orchestrator.stream import Stream
from megatron_rl.runtime.worker import InProcess
from tests.support.compare import COSTS, assert_matches_oracle
from tests.support.ranks import run_ranks
from tests.support.runs import OPTIMIZER, TOKEN_MASK, file_config, train_watched

# With several updates a step, the ratio leaves 1, and these narrow clips bind.
CLIPPED = {"train": {"minibatches": 3}}
NARROW = {"clip_low": 0.01, "clip_high": 0.02}
GAE = {"estimator": "gae", "gamma": 0.95, "lambd": 0.9}
CRITIC = {"optimizer": OPTIMIZER | {"lr": 0.02}, "value_clip": 0.05}
OUTLIER = {"outlier_token_is_threshold_low": 0.7, "outlier_token_is_threshold_high": 1.5}
SEQUENCE_TIS = {"tis_ratio_type": "sequence", "sequence_tis_ratio_clip_high": 1.1}
GEOMETRIC = {"sequence_mask_metric": "geometric", "geo_mask_low": 0.93, "geo_mask_high": 1.07}

# Each case names a metric that shows that its mechanism was at work.
CASES = {
    "grpo": ("token_mask_ratio", {}),
    "grpo without std": ("loss", {"advantage": {"normalize_std": False}}),
    "rloo": ("loss", {"advantage": {"estimator": "rloo"}}),
    "maxrl": ("loss", {"advantage": {"estimator": "maxrl"}}),
    "reinforce++": ("loss", {"advantage": {"estimator": "reinforce++", "gamma": 0.9}}),
    "gae": ("critic/clip_ratio", CLIPPED | {"advantage": GAE, "critic": CRITIC}),
    "gae with a warm-up": (
        "critic/loss",
        {
            "advantage": GAE,
            "critic": CRITIC | {"warmup_steps": 1},
            "loss": {"reduction": "sequence_mean"},
        },
    ),
    "dual clip": ("clip_ratio", CLIPPED | {"loss": NARROW | {"dual_clip": 1.03}}),
    "gspo": (
        "clip_ratio",
        CLIPPED | {"loss": NARROW | {"policy": "gspo", "reduction": "sequence_mean"}},
    ),
    "cispo": ("clip_ratio", CLIPPED | {"loss": NARROW | {"policy": "cispo"}}),
    "sequence_sum": ("loss", {"loss": {"reduction": "sequence_sum"}}),
    "trainable tokens": ("token_mask_ratio", {"loss": {"denominator": "trainable"}}),
    "trainable samples": (
        "outlier_seq_masked_ratio",
        {
            "loss": {"denominator": "trainable", "reduction": "sequence_mean"},
            "off_policy_correction": OUTLIER | TOKEN_MASK,
        },
    ),
    "k1": ("kl", {"loss": {"kl_coef": 0.5, "kl_estimator": "k1"}}),
    "k2": ("kl", {"loss": {"kl_coef": 0.5, "kl_estimator": "k2"}}),
    "k3 and entropy": ("kl", CLIPPED | {"loss": {"kl_coef": 0.5, "entropy_coef": 0.3}}),
    "sequence TIS": ("tis_seq_clip_high_ratio", {"off_policy_correction": SEQUENCE_TIS}),
    "product mask": (
        "product_sequence_mask_masked_ratio",
        {"off_policy_correction": {"sequence_mask_metric": "product", "product_mask_high": 1.3}},
    ),
    "all corrections": (
        "geo_sequence_mask_masked_ratio",
        CLIPPED | {"off_policy_correction": OUTLIER | TOKEN_MASK | SEQUENCE_TIS | GEOMETRIC},
    ),
}
LAYOUTS = {
    "one rank": (1, {}),
    "TP 2 x PP 2 x DP 2": (8, {"tensor": 2, "pipeline": 2}),
    "TP 2 without SP x CP 2": (4, {"tensor": 2, "sequence": False, "context": 2}),
}


@pytest.fixture(scope="module")
def runs(tiny_model, rollout_file, tmp_path_factory):
    """Each layout's config and history for each case, from one launch a layout."""
    results = {}
    for name, (ranks, layout) in LAYOUTS.items():
        configs = []
        for _, changes in CASES.values():
            train = changes.get("train", {}) | {"micro_batch_tokens": 64}
            settings = changes | {"parallel": layout, "train": train}
            output_dir = tmp_path_factory.mktemp("run")
            configs.append(
                file_config(tiny_model(), rollout_file("multi_turn"), output_dir, **settings)
            )
        histories = run_ranks(ranks, train_watched, *configs, deadline=500)[0]
        results[name] = dict(zip(CASES, zip(configs, histories, strict=True), strict=True))
    return results


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_matches_the_reference(case, layout, runs):
    config, history = runs[layout][case]
    assert_matches_oracle(history, config)
    assert any(step[CASES[case][0]] for step in history.metrics)
    assert bool(history.critic_gradients) == config.has_critic


@pytest.mark.parametrize("case", CASES)
def test_every_metric_is_the_same_in_every_layout(case, runs):
    def comparable(history):
        return [
            {k: v for k, v in step.items() if not k.startswith(COSTS)} for step in history.metrics
        ]

    alone, *others = (comparable(runs[layout][case][1]) for layout in LAYOUTS)
    for other in others:
        assert other == [pytest.approx(step, rel=1e-5, abs=1e-6) for step in alone]


def test_these_rollouts_straddle_the_sequence_shards(runs, tiny_model):
    config, _ = runs["TP 2 x PP 2 x DP 2"]["grpo"]
    model = Architecture.read(tiny_model())
    rules = packing_rules(config, model, 8, gpu=False)
    stream = InProcess(lambda: Stream(config, tiny_model(), model.vocab, model.context, rules))
    step = stream.call(Stream.prepare, 1)
    straddlers = 0
    for pack in (pack for (update,) in step.replica_batches for pack in update.packs):
        tree = pack.tree()
        second = tree.target_position >= pack.size // 2
        straddlers += len(np.intersect1d(tree.target_sample[second], tree.target_sample[~second]))
    assert straddlers >= 2
