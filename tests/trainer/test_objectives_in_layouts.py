"""Users' functions, the newer losses, SFT, distillation and replay, against the float64 oracle."""

import functools
import itertools

import numpy as np
import pytest

from tests.support import models, rollouts
from tests.support.compare import assert_matches_oracle, check_runs
from tests.support.ranks import run_ranks
from tests.support.runs import OPTIMIZER, TOKEN_MASK, file_config, merge, train_watched

OWN = "tests.support.algorithms:"
# With several updates a step, `old` differs from the present logprobs.
TWICE = {"train": {"minibatches": 2}}
MASKS = TOKEN_MASK | {"outlier_token_is_threshold_high": 1.4}

# The rollouts, a metric that shows that the mechanism was at work, and the settings.
CASES = {
    "dppo, prompt_mean after masks, std of the batch": (
        "replayed",
        "clip_ratio",
        TWICE
        | {
            "loss": {
                "policy": "dppo",
                "clip_low": 0.01,
                "clip_high": 0.02,
                "reduction": "prompt_mean",
            },
            "advantage": {"normalize_std": "batch"},
            "off_policy_correction": MASKS,
        },
    ),
    "sapo on the rollout anchor, given advantages, prompt_mean before masks": (
        "unrewarded",
        "token_mask_ratio",
        {
            "loss": {
                "policy": "sapo",
                "anchor": "rollout",
                "sapo_tau_negative": 3,
                "reduction": "prompt_mean",
                "denominator": "trainable",
            },
            "advantage": {"estimator": "given"},
            "off_policy_correction": MASKS,
        },
    ),
    "own loss with means of samples, own advantage": (
        "replayed",
        "loss/spread",
        TWICE
        | {
            "loss": {"policy": {f"{OWN}spans_samples": {"beta": 0.1}}},
            "advantage": {"estimator": {f"{OWN}by_rank_and_length": {"weight": 0.5}}},
        },
    ),
    "own loss with every argument, a teacher and no rewards": (
        "unrewarded",
        "loss/likely",
        {"loss": {"policy": f"{OWN}reads_everything"}, "distillation": {"teacher": "qwen2"}},
    ),
    "a teacher with experts, KL and entropy beside masks, a critic with prompt_mean": (
        "replayed",
        "distillation/kl",
        TWICE
        | {
            "loss": {"kl_coef": 0.5, "entropy_coef": 0.3, "reduction": "prompt_mean"},
            "distillation": {"teacher": "mixtral", "coef": 0.3},
            "advantage": {"estimator": "gae"},
            "critic": {"optimizer": OPTIMIZER},
        },
    ),
    "sft": ("chats", "loss", {"loss": {"policy": "sft"}, "off_policy_correction": {}}),
}
LAYOUTS = {"TP 2 x CP 2": {"tensor": 2, "context": 2}, "PP 2 x DP 2": {"pipeline": 2}}
RUNS = list(itertools.product(CASES, LAYOUTS, ["shared", "unshared"]))


def chats_and_their_ids(folder):
    """For us, and for the oracle, which gets the tiny template's rendering done by hand."""
    rng, encode, chats, rows = np.random.default_rng(0), models.tokenizer().encode, [], []
    for group in range(8):
        messages, history = [], ""
        for _ in range(1 + group % 3):
            question, answer = ("".join(rng.choice(list("abxy "), size)) for size in (2, 5))
            messages += [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            history += f"<s>u:{question}</s><s>a:"
            ids = {"prompt_ids": encode(history), "response_ids": encode(f"{answer}</s>")}
            rows.append(ids | {"group_id": group, "trajectory_id": 0})
            history += f"{answer}</s>"
        chats.append({"messages": messages})
    return rollouts.write(folder / "chats.jsonl", chats), rollouts.write(folder / "ids.jsonl", rows)


@pytest.fixture(scope="module")
def runs(tiny_model, rollout_file, tmp_path_factory):
    """Each run's history, and the config that the oracle gets."""
    chats, ids = chats_and_their_ids(tmp_path_factory.mktemp("chats"))
    ours, oracles = [], []
    for case, layout, sharing in RUNS:
        kind, _, changes = CASES[case]
        train = {"micro_batch_tokens": 64, "share_prefixes": sharing == "shared"}
        settings = merge(changes, {"parallel": LAYOUTS[layout], "train": train})
        if teacher := changes.get("distillation", {}).get("teacher"):
            settings = merge(settings, {"distillation": {"teacher": str(tiny_model(teacher))}})
        files = (chats, ids) if kind == "chats" else [rollout_file(kind)] * 2
        for configs, file in zip((ours, oracles), files, strict=True):
            configs.append(
                file_config(tiny_model(), file, tmp_path_factory.mktemp("run"), **settings)
            )
    histories = run_ranks(4, train_watched, *ours, deadline=500)[0]
    return dict(zip(RUNS, zip(histories, oracles, strict=True), strict=True))


@pytest.mark.parametrize(("case", "layout", "sharing"), RUNS)
def test_matches_the_reference(case, layout, sharing, runs):
    history, config = runs[case, layout, sharing]
    assert_matches_oracle(history, config)
    assert all(step[CASES[case][1]] and step["grad_norm"] for step in history.metrics)


SELECTIVE = {"recompute": "selective"}, {"recompute_modules": ["moe"]}
ROUTED = {
    "two ranks": (
        2,
        [
            ("qwen3_moe", {"expert": 2}, {}),
            ("mixtral", {"tensor": 2, "recompute": "full"}, {}),
            ("mixtral", {"context": 2, "expert": 2}, {}),
            # With other micro-batches between a forward pass and its recomputation.
            ("qwen3_moe", {"pipeline": 2} | SELECTIVE[0], SELECTIVE[1]),
        ],
    ),
    "four ranks": (
        4,
        [
            (
                "qwen3_moe_normed",
                {"pipeline": 2, "virtual_pipeline": 2, "expert": 2, "recompute": "full"},
                {},
            )
        ],
    ),
}


@pytest.mark.parametrize(("ranks", "cases"), ROUTED.values(), ids=ROUTED)
def test_replayed_routes_match_the_reference(ranks, cases, tiny_model, rollout_file, tmp_path):
    """The reference model and the teacher route freely."""

    def config(number, design, layout, fields, shared):
        settings = functools.partial(
            file_config, tiny_model(design), rollout_file("replayed", design)
        )
        return settings(
            tmp_path / f"{number}-{shared}",
            rollout={"replay_routing": True},
            parallel=layout,
            model={"megatron": fields},
            train={"micro_batch_tokens": 48, "share_prefixes": shared, "minibatches": 2},
            loss={"kl_coef": 0.5},
            distillation={"teacher": str(tiny_model("llama3" if number % 3 == 0 else design))},
        )

    configs = [config(n, *case, shared) for n, case in enumerate(cases) for shared in (True, False)]
    for history in check_runs(ranks, *configs):
        assert all(0.5 < step["routing_mismatch_ratio"] < 1 for step in history.metrics)
