"""No parallel layout, micro-batch size or prefix sharing changes the result of training.

Each run is compared with the float64 oracle. The runs combine every pair of the settings in
`FACTORS`, which is far cheaper than every combination. The widest runs are marked as slow.
"""

import functools

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl.config import ParallelConfig
from tests.support import faults
from tests.support.compare import assert_matches_oracle, check_runs
from tests.support.pairwise import missing_pairs
from tests.support.ranks import run_ranks
from tests.support.runs import OPTIMIZER, file_config, train_watched

UNSHARDED_OPTIMIZER = {"distributed_optimizer": False}
TP_WITHOUT_SP = {"tensor": 2, "sequence": False}
VPP = {"pipeline": 2, "virtual_pipeline": 2}
SELECTIVE = {"recompute": "selective"}
FULL = {"recompute": "full"}

# Each of these is the number of ranks and the `parallel` section for the tiny Llama.
LAYOUTS = {
    "one rank": (1, {}),
    "DP 3": (3, {}),
    "DP 2, unsharded optimizer": (2, UNSHARDED_OPTIMIZER),
    "TP 2": (2, TP_WITHOUT_SP),
    "TP 2 with SP": (2, {"tensor": 2}),
    "PP 2": (2, {"pipeline": 2}),
    "CP 2": (2, {"context": 2}),
    "CP 4": (4, {"context": 4}),
    "TP 2 x PP 2 x DP 2": (8, {"tensor": 2, "pipeline": 2}),
}
# These also name a model, since they need more layers, a single KV head or experts.
SCALE = {
    "7 layers on PP 3": ("llama3", 3, {"pipeline": 3}),
    "PP 2 x VPP 2": ("llama3", 2, VPP),
    "PP 3 x VPP 2": ("llama3", 3, {"pipeline": 3, "virtual_pipeline": 2}),
    "one KV head on TP 2": ("one_kv_head", 2, {"tensor": 2}),
    "one KV head on TP 4": ("qwen3", 4, {"tensor": 4, "sequence": False}),
    "selective recompute": ("mistral", 2, {"context": 2} | SELECTIVE),
    "full recompute": ("qwen2", 2, {"tensor": 2} | FULL),
    "EP 2": ("mixtral", 2, {"expert": 2}),
    "EP 2 x DP 2, unsharded optimizer": ("qwen3_moe", 4, {"expert": 2} | UNSHARDED_OPTIMIZER),
    "EP 4 over DP 2 x CP 2": ("qwen3_moe", 4, {"expert": 4, "context": 2}),
    "TP 2 x CP 2 x DP 2": ("one_kv_head", 8, {"tensor": 2, "context": 2} | SELECTIVE),
    "TP 2 x PP 2 x VPP 2 x CP 2 x EP 2": (
        "qwen3_moe_normed",
        8,
        {"tensor": 2, "context": 2, "expert": 2} | VPP | FULL,
    ),
}
# These supply the pairs of settings that the layouts above leave out.
FURTHER_PAIRS = {
    "PP 2 x CP 2 x EP 2": (
        "mixtral",
        4,
        {"pipeline": 2, "context": 2, "expert": 2} | UNSHARDED_OPTIMIZER | FULL,
    ),
    "EP 2, selective recompute": ("mixtral", 2, {"expert": 2} | UNSHARDED_OPTIMIZER | SELECTIVE),
    "TP 2 x CP 2 x EP 2": (
        "mixtral",
        4,
        {"tensor": 2, "context": 2, "expert": 2} | UNSHARDED_OPTIMIZER | SELECTIVE,
    ),
    "PP 2 x VPP 2 x EP 2": (
        "qwen3_moe_normed",
        4,
        {"expert": 2} | VPP | UNSHARDED_OPTIMIZER | SELECTIVE,
    ),
    "TP 2 without SP x DP 2": ("llama", 4, TP_WITHOUT_SP | FULL),
    "TP 2 without SP x CP 2": (
        "llama",
        4,
        TP_WITHOUT_SP | {"context": 2} | UNSHARDED_OPTIMIZER | SELECTIVE,
    ),
    "TP 2 without SP x PP 2": ("llama", 4, TP_WITHOUT_SP | {"pipeline": 2} | SELECTIVE),
    "TP 2 without SP x PP 2 x VPP 2": ("llama3", 4, TP_WITHOUT_SP | VPP),
}
ALL_LAYOUTS = {name: ("llama", *entry) for name, entry in LAYOUTS.items()} | SCALE | FURTHER_PAIRS

# Each run is a layout, `train.micro_batch_tokens` and `train.share_prefixes`. With 1 token each
# sample gets its own micro-batch, and with 4096 a replica's whole step fits into one.
RUNS = [
    ("one rank", 4096, True),
    ("DP 3", 32, True),
    ("DP 2, unsharded optimizer", 32, False),
    ("TP 2", 32, False),
    ("TP 2 with SP", 4096, False),
    ("PP 2", 1, True),
    ("CP 2", 1, True),
    ("CP 4", 4096, True),
    ("TP 2 x PP 2 x DP 2", 32, True),
    ("7 layers on PP 3", 4096, False),
    ("PP 2 x VPP 2", 32, False),
    ("PP 3 x VPP 2", 32, True),
    ("one KV head on TP 2", 4096, True),
    ("one KV head on TP 4", 4096, True),
    ("selective recompute", 4096, False),
    ("full recompute", 1, False),
    ("EP 2", 4096, False),
    ("EP 2 x DP 2, unsharded optimizer", 4096, True),
    ("EP 4 over DP 2 x CP 2", 4096, False),
    ("TP 2 x CP 2 x DP 2", 4096, True),
    ("TP 2 x PP 2 x VPP 2 x CP 2 x EP 2", 32, True),
    ("PP 2 x CP 2 x EP 2", 4096, True),
    ("EP 2, selective recompute", 1, False),
    ("TP 2 x CP 2 x EP 2", 4096, True),
    ("PP 2 x VPP 2 x EP 2", 4096, True),
    ("TP 2 without SP x DP 2", 4096, False),
    ("TP 2 without SP x CP 2", 32, True),
    ("TP 2 without SP x PP 2", 4096, False),
    ("TP 2 without SP x PP 2 x VPP 2", 1, False),
]
# These layouts also get steps in which most ranks, or all of them, have nothing to train on.
SPARSE_RUNS = [
    "one rank",
    "DP 3",
    "PP 2",
    "TP 2 without SP x CP 2",
    "TP 2 x CP 2 x EP 2",
    "PP 2 x VPP 2 x EP 2",
    "full recompute",
]

LAYOUT_FACTORS = {
    "DP": [False, True],
    "TP": ["off", "without SP", "with SP"],
    "PP": ["off", "plain", "interleaved"],
    "CP": [False, True],
    "EP": [False, True],
    "distributed optimizer": [False, True],
    "recompute": ["none", "selective", "full"],
}
FACTORS = LAYOUT_FACTORS | {"micro-batch tokens": [1, 32, 4096], "shared prefixes": [False, True]}


def _factors_of(name):
    """Return the value that each of `LAYOUT_FACTORS` has in a named layout."""
    _, ranks, fields = ALL_LAYOUTS[name]
    layout = ParallelConfig(**fields)
    replicas = ranks // layout.ranks_per_replica
    values = {
        "DP": replicas > 1,
        "TP": "off",
        "PP": "off",
        "CP": layout.context > 1,
        "EP": layout.expert > 1,
        "recompute": layout.recompute,
    }
    if layout.tensor > 1:
        values["TP"] = "with SP" if layout.sequence else "without SP"
    if layout.pipeline > 1:
        values["PP"] = "interleaved" if layout.virtual_pipeline > 1 else "plain"
    if replicas * layout.context > 1:  # Otherwise there are no ranks to split the optimizer over.
        values["distributed optimizer"] = layout.distributed_optimizer
    return values


def test_the_runs_cover_every_layout_and_every_pair_of_settings():
    assert {name for name, _, _ in RUNS} == ALL_LAYOUTS.keys()
    cases = [
        _factors_of(name) | {"micro-batch tokens": tokens, "shared prefixes": shares}
        for name, tokens, shares in RUNS
    ]
    refused_by_megatron = {"TP": "without SP", "EP": True}
    assert missing_pairs(FACTORS, cases) == [refused_by_megatron]


def test_the_sparse_runs_cover_every_kind_of_parallelism():
    for factor, values in LAYOUT_FACTORS.items():
        assert {_factors_of(name).get(factor) for name in SPARSE_RUNS} >= set(values), factor


@pytest.fixture
def train_and_compare(tiny_model, rollout_file, tmp_path_factory):
    """Return a function that trains in a named layout, checks the run, and returns its history."""

    def run(name, rollouts, groups_per_step=4, **train):
        design, ranks, layout = ALL_LAYOUTS[name]
        config = file_config(
            tiny_model(design),
            rollout_file(rollouts, design),
            tmp_path_factory.mktemp("run"),
            parallel=layout,
            rollout={"groups_per_step": groups_per_step},
            train=train,
        )
        return check_runs(ranks, config)[0]

    return run


def _marked_if_slow(name, tokens, shares):
    """Mark a run as slow if it takes eight ranks, or takes four only to supply further pairs."""
    _, ranks, _ = ALL_LAYOUTS[name]
    is_slow = ranks == 8 or (ranks == 4 and name in FURTHER_PAIRS)
    return pytest.param(name, tokens, shares, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize(("name", "tokens", "shares"), [_marked_if_slow(*run) for run in RUNS])
def test_each_layout_matches_the_oracle(name, tokens, shares, train_and_compare):
    factors = _factors_of(name)
    # A second update shows that a distributed optimizer has given every rank the new weights.
    # `SPARSE_RUNS` make two updates in the other kinds of layout.
    steps = 2 if factors.get("distributed optimizer") else 1
    # Under tensor parallelism each micro-batch costs many collectives, so those steps are smaller.
    is_costly = tokens == 1 or (tokens < 4096 and factors["TP"] != "off")
    train = {"steps": steps, "micro_batch_tokens": tokens, "share_prefixes": shares}
    train_and_compare(name, "single_turn", groups_per_step=2 if is_costly else 4, **train)


def test_these_rollouts_exercise_the_token_mask_clipping_and_prefix_sharing(train_and_compare):
    shared = train_and_compare("one rank", "single_turn", steps=2, share_prefixes=True)
    unshared = train_and_compare("one rank", "single_turn", steps=2, share_prefixes=False)
    for step, unshared_step in zip(shared.metrics, unshared.metrics, strict=True):
        assert 0 < step["kept_tokens"] < step["trainable_tokens"]
        assert step["grad_norm"] > OPTIMIZER["clip_grad"]
        assert step["computed_tokens"] < unshared_step["computed_tokens"]


@pytest.mark.parametrize("name", SPARSE_RUNS)
def test_empty_shards_ranks_and_steps_match_the_oracle(name, train_and_compare):
    history = train_and_compare(name, "sparse", micro_batch_tokens=32)
    one_token, filtered, masked, _ = history.metrics
    assert one_token["kept_tokens"] == 1
    assert filtered["computed_tokens"] == 0
    assert masked["trainable_tokens"] > masked["kept_tokens"] == 0
    for step in (filtered, masked):
        assert (step["loss"], step["grad_norm"], step["skipped_updates"]) == (0, 0, 1)


@pytest.mark.parametrize("fault", faults.ALL)
def test_the_comparison_catches_a_planted_fault(fault, tiny_model, rollout_file, tmp_path):
    config = file_config(
        tiny_model(),
        rollout_file("single_turn"),
        tmp_path,
        parallel={"tensor": 2},
        train={"steps": 2},
    )
    history = run_ranks(2, faults.train_with_fault, fault, config)[0]
    with pytest.raises(AssertionError, match="gradients of update"):
        assert_matches_oracle(history, config)


def test_bfloat16_keeps_float32_master_weights(tiny_model, rollout_file, tmp_path):
    """One update is too small to move a bfloat16 weight near 1, but the sum of all is not."""
    make_config = functools.partial(
        file_config,
        tiny_model(),
        rollout_file("single_turn"),
        off_policy_correction={},
        rollout={"groups_per_step": 2},
        optimizer={"lr": 1.5e-3, "weight_decay": 0, "eps": 1e-8},
        train={"steps": 12},
    )
    bfloat16 = {"dtype": "bfloat16"}
    # With one replica, as under TP 2, Megatron's other optimizer class holds the master weights.
    configs = [
        make_config(tmp_path / "distributed", model=bfloat16),
        make_config(tmp_path / "unsharded", model=bfloat16, parallel={"tensor": 2}),
    ]
    (in_float32,) = run_ranks(1, train_watched, make_config(tmp_path / "float32"))[0]
    name = "model.norm.weight"
    start = load_file(tiny_model() / "model.safetensors")[name]
    expected_change = in_float32.weights[name] - start
    for history in run_ranks(2, train_watched, *configs)[0]:
        expected_norm = pytest.approx(in_float32.metrics[0]["grad_norm"], rel=0.03)
        assert history.metrics[0]["grad_norm"] == expected_norm
        assert history.weights[name].dtype == torch.bfloat16
        change = history.weights[name].float() - start.bfloat16().float()
        assert torch.cosine_similarity(change, expected_change, dim=0) > 0.9
