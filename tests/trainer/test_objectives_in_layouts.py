"""Users' losses, DPPO, SAPO, SFT, distillation and routing replay match the oracle."""

import numpy as np
import pytest

from tests.support import models, rollouts
from tests.support.compare import assert_matches_oracle, check_runs
from tests.support.ranks import run_ranks
from tests.support.runs import OPTIMIZER, TOKEN_MASK, file_config, merge, train_watched

USER_CODE = "tests.support.algorithms:"
# In a step's second update, the old logprobs differ from the current ones.
TWO_UPDATES = {"train": {"steps": 1, "minibatches": 2}}
ONE_UPDATE = {"train": {"steps": 1}}
MASKS = TOKEN_MASK | {"outlier_token_is_threshold_high": 1.4}

# Each case is a kind of rollouts, a metric that is nonzero only if the case's feature took effect,
# and the settings.
CASES = {
    "dppo, prompt_mean after masks, std of the batch": (
        "replayed",
        "clip_ratio",
        TWO_UPDATES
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
        ONE_UPDATE
        | {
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
    "a user's loss with means over samples, a user's advantage": (
        "replayed",
        "loss/spread",
        TWO_UPDATES
        | {
            "loss": {"policy": {f"{USER_CODE}spans_samples": {"beta": 0.1}}},
            "advantage": {"estimator": {f"{USER_CODE}by_rank_and_length": {"weight": 0.5}}},
        },
    ),
    "a user's loss with every argument, a teacher and no rewards": (
        "unrewarded",
        "loss/likely",
        TWO_UPDATES
        | {
            "loss": {"policy": f"{USER_CODE}reads_everything"},
            "distillation": {"teacher": "qwen2"},
        },
    ),
    "a teacher with experts, KL and entropy beside masks, a critic with prompt_mean": (
        "replayed",
        "distillation/kl",
        TWO_UPDATES
        | {
            "loss": {"kl_coef": 0.5, "entropy_coef": 0.3, "reduction": "prompt_mean"},
            "distillation": {"teacher": "mixtral", "coef": 0.3},
            "advantage": {"estimator": "gae"},
            "critic": {"optimizer": OPTIMIZER},
        },
    ),
    "top-k distillation beside rewards, masks and entropy, from a teacher with experts": (
        "replayed",
        "distillation/kl",
        TWO_UPDATES
        | {
            "loss": {"entropy_coef": 0.3, "reduction": "sequence_mean"},
            "distillation": {"teacher": "mixtral", "coef": 0.3, "top_k": 20},
        },
    ),
    "sft with top-k distillation": (
        "chats",
        "distillation/kl",
        ONE_UPDATE
        | {
            "loss": {"policy": "sft"},
            "off_policy_correction": {},
            "distillation": {"teacher": "qwen2", "top_k": 1},
        },
    ),
    "sft": ("chats", "loss", ONE_UPDATE | {"loss": {"policy": "sft"}, "off_policy_correction": {}}),
}
LAYOUTS = {"TP 2 x CP 2": {"tensor": 2, "context": 2}, "PP 2 x DP 2": {"pipeline": 2}}
# Each run is a case, a layout and `train.share_prefixes`.
RUNS = [
    ("dppo, prompt_mean after masks, std of the batch", "PP 2 x DP 2", False),
    (
        "sapo on the rollout anchor, given advantages, prompt_mean before masks",
        "TP 2 x CP 2",
        False,
    ),
    ("sapo on the rollout anchor, given advantages, prompt_mean before masks", "PP 2 x DP 2", True),
    ("a user's loss with means over samples, a user's advantage", "TP 2 x CP 2", True),
    ("a user's loss with every argument, a teacher and no rewards", "TP 2 x CP 2", False),
    ("a user's loss with every argument, a teacher and no rewards", "PP 2 x DP 2", True),
    (
        "a teacher with experts, KL and entropy beside masks, a critic with prompt_mean",
        "TP 2 x CP 2",
        True,
    ),
    (
        "top-k distillation beside rewards, masks and entropy, from a teacher with experts",
        "TP 2 x CP 2",
        True,
    ),
    ("sft with top-k distillation", "PP 2 x DP 2", True),
    ("sft", "PP 2 x DP 2", True),
]


def test_every_case_has_a_run():
    assert {case for case, _, _ in RUNS} == CASES.keys()


@pytest.fixture(scope="module")
def chat_files(tmp_path_factory):
    """Return a file of chats for the product, and the same chats as token ids for the oracle.

    The ids come from rendering the tiny models' chat template by hand.
    """
    rng = np.random.default_rng(0)
    encode = models.tokenizer().encode
    chats = []
    rows = []
    for group in range(8):
        messages = []
        text = ""
        for _ in range(1 + group % 3):
            question = "".join(rng.choice(list("abxy "), 2))
            answer = "".join(rng.choice(list("abxy "), 5))
            messages += [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            text += f"<s>u:{question}</s><s>a:"
            ids = {"prompt_ids": encode(text), "response_ids": encode(f"{answer}</s>")}
            rows.append(ids | {"group_id": group, "trajectory_id": 0})
            text += f"{answer}</s>"
        chats.append({"messages": messages})
    folder = tmp_path_factory.mktemp("chats")
    return rollouts.write(folder / "chats.jsonl", chats), rollouts.write(folder / "ids.jsonl", rows)


@pytest.mark.parametrize(("case", "layout", "shares"), RUNS)
def test_each_objective_matches_the_oracle(
    case, layout, shares, tiny_model, rollout_file, chat_files, tmp_path
):
    kind, metric, changes = CASES[case]
    # The pipeline needs more micro-batches, since two replicas share them.
    tokens = 64 if "pipeline" in LAYOUTS[layout] else 160
    train = {"micro_batch_tokens": tokens, "share_prefixes": shares}
    settings = merge(changes, {"parallel": LAYOUTS[layout], "train": train})
    if teacher := changes.get("distillation", {}).get("teacher"):
        settings = merge(settings, {"distillation": {"teacher": str(tiny_model(teacher))}})
    file, oracle_file = chat_files if kind == "chats" else [rollout_file(kind)] * 2
    config = file_config(tiny_model(), file, tmp_path, **settings)
    (history,) = run_ranks(4, train_watched, config)[0]
    assert_matches_oracle(history, file_config(tiny_model(), oracle_file, tmp_path, **settings))
    assert all(step[metric] and step["grad_norm"] for step in history.metrics)


# Each case is a model, its teacher, the number of ranks, the layout, and `train.share_prefixes`.
# In a pipeline, other micro-batches run between a forward pass and its recomputation.
REPLAY_CASES = {
    "PP, selective recompute, unshared": (
        "qwen3_moe",
        "llama3",
        2,
        {"pipeline": 2, "recompute": "selective"},
        False,
    ),
    "TP, full recompute, unshared": (
        "mixtral",
        "mixtral",
        2,
        {"tensor": 2, "recompute": "full"},
        False,
    ),
    "TP, selective recompute": (
        "mixtral",
        "mixtral",
        2,
        {"tensor": 2, "recompute": "selective"},
        True,
    ),
    "CP x EP": ("mixtral", "mixtral", 2, {"context": 2, "expert": 2}, True),
    "PP x VPP x EP, full recompute": (
        "qwen3_moe_normed",
        "llama3",
        4,
        {"pipeline": 2, "virtual_pipeline": 2, "expert": 2, "recompute": "full"},
        True,
    ),
}


@pytest.mark.parametrize("case", REPLAY_CASES)
def test_replayed_routes_match_the_oracle(case, tiny_model, rollout_file, tmp_path):
    """Only the policy replays the sampler's routes. The reference and the teacher route freely."""
    design, teacher, ranks, layout, shares = REPLAY_CASES[case]
    tokens = 32 if "pipeline" in layout else 96
    is_selective = layout.get("recompute") == "selective"
    config = file_config(
        tiny_model(design),
        rollout_file("replayed", design),
        tmp_path,
        rollout={"replay_routing": True, "groups_per_step": 2},
        parallel=layout,
        model={"megatron": {"recompute_modules": ["moe"]} if is_selective else {}},
        train={
            "steps": 1,
            "micro_batch_tokens": tokens,
            "share_prefixes": shares,
            "minibatches": 2,
        },
        loss={"kl_coef": 0.5},
        distillation={"teacher": str(tiny_model(teacher)), "top_k": 4 if is_selective else None},
    )
    (history,) = check_runs(ranks, config)
    assert all(0.5 < step["routing_mismatch_ratio"] < 1 for step in history.metrics)
