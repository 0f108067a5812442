"""The built-in estimators, losses, reductions and corrections give the same result in any layout.

The rollouts have several turns. Each case switches on one option of each kind. It runs on one rank,
and in a layout that splits both a step's samples and each sample's tokens among ranks.
"""

import functools
from unittest import mock

import pytest

from megatron_rl.parallel import sharding
from tests.support.compare import COST_METRIC_PREFIXES, check_runs
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.runs import OPTIMIZER, TOKEN_MASK, file_config, merge, train_watched

# With several updates in a step the ratio to the old policy leaves 1, and these narrow clips bind.
THREE_UPDATES = {"steps": 1, "minibatches": 3}
NARROW_CLIPS = {"clip_low": 0.01, "clip_high": 0.02}
# A KL term and a critic's values are 0 in the first step, so their cases take a second one.
TWO_SMALL_STEPS = {"rollout": {"groups_per_step": 2}, "train": {"steps": 2}}
GAE = {"estimator": "gae", "gamma": 0.95, "lambd": 0.9}
CRITIC = {"optimizer": OPTIMIZER | {"lr": 0.02}, "value_clip": 0.05}
OUTLIER_MASK = {"outlier_token_is_threshold_low": 0.7, "outlier_token_is_threshold_high": 1.5}
SEQUENCE_TIS = {"tis_ratio_type": "sequence", "sequence_tis_ratio_clip_high": 1.1}
GEOMETRIC_MASK = {"sequence_mask_metric": "geometric", "geo_mask_low": 0.93, "geo_mask_high": 1.07}
PRODUCT_MASK = {"sequence_mask_metric": "product", "product_mask_high": 1.3}

# Each case has the metrics that are nonzero only if its options took effect, and its settings.
# Without `off_policy_correction`, a case gets the token mask and token-level importance weights.
CASES = {
    "grpo, dual clip, k3, entropy bonus": (
        ["token_mask_ratio", "clip_ratio", "kl"],
        {
            "train": THREE_UPDATES,
            "loss": NARROW_CLIPS | {"dual_clip": 1.03, "kl_coef": 0.5, "entropy_coef": 0.3},
        },
    ),
    "grpo without std, gspo, all corrections": (
        ["clip_ratio", "geo_sequence_mask_masked_ratio"],
        {
            "train": THREE_UPDATES,
            "advantage": {"normalize_std": False},
            "loss": NARROW_CLIPS | {"policy": "gspo", "reduction": "sequence_mean"},
            "off_policy_correction": OUTLIER_MASK | TOKEN_MASK | SEQUENCE_TIS | GEOMETRIC_MASK,
        },
    ),
    "rloo, cispo, product mask": (
        ["clip_ratio", "product_sequence_mask_masked_ratio"],
        {
            "train": THREE_UPDATES,
            "advantage": {"estimator": "rloo"},
            "loss": NARROW_CLIPS | {"policy": "cispo"},
            "off_policy_correction": PRODUCT_MASK,
        },
    ),
    "maxrl, sequence_sum, k1, sequence TIS": (
        ["kl", "tis_seq_clip_high_ratio"],
        TWO_SMALL_STEPS
        | {
            "advantage": {"estimator": "maxrl"},
            "loss": {"reduction": "sequence_sum", "kl_coef": 0.5, "kl_estimator": "k1"},
            "off_policy_correction": SEQUENCE_TIS,
        },
    ),
    "reinforce++, k2, mean over trainable tokens": (
        ["kl", "token_mask_ratio"],
        TWO_SMALL_STEPS
        | {
            "advantage": {"estimator": "reinforce++", "gamma": 0.9},
            "loss": {"denominator": "trainable", "kl_coef": 0.5, "kl_estimator": "k2"},
        },
    ),
    "gae, value clip": (
        ["critic/clip_ratio"],
        {"train": {"steps": 2, "minibatches": 2}, "advantage": GAE, "critic": CRITIC},
    ),
    "gae with a warm-up, mean over trainable samples": (
        ["critic/loss", "outlier_seq_masked_ratio"],
        TWO_SMALL_STEPS
        | {
            "advantage": GAE,
            "critic": CRITIC | {"warmup_steps": 1},
            "loss": {"denominator": "trainable", "reduction": "sequence_mean"},
            "off_policy_correction": OUTLIER_MASK | TOKEN_MASK,
        },
    ),
}
LAYOUTS = {
    "TP 2 x DP 2": {"tensor": 2},
    "CP 2 x DP 2": {"context": 2},
    "TP 2 x PP 2": {"tensor": 2, "pipeline": 2},
}
RUNS = [
    ("grpo, dual clip, k3, entropy bonus", "TP 2 x DP 2"),
    ("grpo without std, gspo, all corrections", "CP 2 x DP 2"),
    ("rloo, cispo, product mask", "TP 2 x DP 2"),
    ("maxrl, sequence_sum, k1, sequence TIS", "CP 2 x DP 2"),
    ("reinforce++, k2, mean over trainable tokens", "TP 2 x DP 2"),
    ("gae, value clip", "CP 2 x DP 2"),
    ("gae with a warm-up, mean over trainable samples", "CP 2 x DP 2"),
    # In a pipeline, the metrics must also travel from the last stage to rank 0.
    ("gae with a warm-up, mean over trainable samples", "TP 2 x PP 2"),
]


@pytest.fixture(scope="module")
def make_config(tiny_model, rollout_file, tmp_path_factory):
    """Return a function that makes the config of a case, given the `parallel` section."""

    def make(case, layout):
        settings = {"parallel": layout, "train": {"micro_batch_tokens": 64}}
        folders = (tiny_model(), rollout_file("multi_turn"), tmp_path_factory.mktemp("run"))
        return file_config(*folders, **merge(CASES[case][1], settings))

    return make


@pytest.fixture(scope="module")
def history_on_one_rank(make_config):
    """Return a function that trains a case once on one rank, and checks it against the oracle."""
    return functools.cache(lambda case: check_runs(1, make_config(case, {}))[0])


@pytest.mark.parametrize("case", CASES)
def test_one_rank_matches_the_oracle_and_each_option_takes_effect(case, history_on_one_rank):
    history = history_on_one_rank(case)
    metrics, settings = CASES[case]
    for name in metrics:
        assert any(step.get(name) for step in history.metrics), name
    assert bool(history.critic_gradients) == ("critic" in settings)


def test_every_case_runs_on_four_ranks():
    assert {case for case, _ in RUNS} == CASES.keys()


@pytest.mark.parametrize(("case", "layout"), RUNS)
def test_four_ranks_match_the_oracle_and_every_metric_of_one_rank(
    case, layout, make_config, history_on_one_rank
):
    def results(step):
        return {
            name: value for name, value in step.items() if not name.startswith(COST_METRIC_PREFIXES)
        }

    (history,) = check_runs(4, make_config(case, LAYOUTS[layout]))
    for step, expected in zip(history.metrics, history_on_one_rank(case).metrics, strict=True):
        assert results(step) == pytest.approx(results(expected), rel=1e-5, abs=1e-6)


@reuses_ranks
def _samples_in_each_shard(config):
    """Train, and return the samples that have tokens on this rank, for each micro-batch."""
    with mock.patch.object(sharding, "Shard", wraps=sharding.Shard) as make_shard:
        train_watched(config)
    shards = [call.args[:2] for call in make_shard.call_args_list]
    return [set(sample[trainable].tolist()) for trainable, sample in shards]


def test_some_of_these_samples_have_tokens_on_two_sequence_shards(make_config):
    """The tests above would otherwise pass even if no sum crossed the ranks."""
    config = make_config("maxrl, sequence_sum, k1, sequence TIS", {"tensor": 2})
    first_rank, second_rank = run_ranks(2, _samples_in_each_shard, config)
    split = [first & second for first, second in zip(first_rank, second_rank, strict=True)]
    assert sum(map(len, split)) >= 2
