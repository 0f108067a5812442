"""DPO matches the float64 oracle in every layout, and matches TRL's `DPOTrainer`."""

import math

import datasets
import numpy as np
import pytest
import trl

import megatron_rl
from tests.support import rollouts
from tests.support.compare import (
    UPDATE_TOLERANCE,
    assert_tensors_match,
    check_runs,
)
from tests.support.passes import sizes_of_forward_passes
from tests.support.ranks import run_ranks
from tests.support.runs import (
    file_config,
    merge,
    read_metrics,
    read_model_weights,
    read_weights,
    train_all,
)

# At this budget, some pairs of `pair_file` share a micro-batch and others are split.
SPLITTING_BUDGET = 28
LORA = {"lora": {"rank": 4}}


@pytest.fixture(scope="module")
def pair_file(tmp_path_factory):
    """Return a file of the pairs of `rollouts.pairs`."""
    return rollouts.write(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", rollouts.pairs())


def dpo_config(model, pairs, folder, /, **changes):
    """Return the config of a DPO run with two steps of six pairs, and two updates in each."""
    settings = {
        "loss": {"policy": "dpo", "dpo_beta": 0.5},
        "rollout": {"groups_per_step": 6},
        "off_policy_correction": {},
        "train": {"minibatches": 2, "micro_batch_tokens": SPLITTING_BUDGET},
    }
    return file_config(model, pairs, folder, **merge(settings, changes))


# Each case is a model, the number of ranks, and the settings.
CASES = {
    "one micro-batch": ("llama", 1, {"train": {"micro_batch_tokens": 1000}}),
    "every pair split": ("llama", 1, {"train": {"micro_batch_tokens": 1, "share_prefixes": False}}),
    "TP 2 with SP x CP 2": ("llama", 4, {"parallel": {"tensor": 2, "context": 2}}),
    "PP 2 x DP 2": ("llama", 4, {"parallel": {"pipeline": 2}}),
    "LoRA, TP 2 x DP 2": ("llama", 4, {"parallel": {"tensor": 2}, "model": LORA}),
    "more replicas than pairs": ("llama", 4, {}),
    "PP 2 x VPP 2 x EP 2": (
        "qwen3_moe_normed",
        4,
        {"parallel": {"pipeline": 2, "virtual_pipeline": 2, "expert": 2}},
    ),
    # Beta multiplies the margins' float32 rounding into the pairs' weights. The gradient of this
    # model's gates nearly cancels between pairs, which magnifies that, so it gets the default beta.
    "recurrent layers, CP 2": (
        "qwen3_5",
        2,
        {"parallel": {"context": 2}, "loss": {"dpo_beta": 0.1}},
    ),
}
SLOW_CASES = list(CASES)[-3:]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW_CASES)) for case in CASES],
)
def test_dpo_matches_the_oracle(case, tiny_model, pair_file, tmp_path):
    design, ranks, changes = CASES[case]
    config = dpo_config(tiny_model(design), pair_file, tmp_path, **changes)
    (history,) = check_runs(ranks, config)
    assert history.layout["sequence_parallel"] == (config.parallel.tensor > 1)
    assert all(abs(step["dpo/margin"]) > 1e-3 for step in history.metrics)


def test_pairs_whose_prompt_is_a_trunk_match_the_oracle(tiny_model, tmp_path):
    rng = np.random.default_rng(0)
    prompt, *responses = (rng.integers(5, 90, length).tolist() for length in [150] + [25] * 6)
    rows = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for chosen, rejected in zip(responses[:3], responses[3:], strict=True)
    ]
    pairs = rollouts.write(tmp_path / "pairs.jsonl", rows * 2)
    changes = {"rollout": {"groups_per_step": 3}}
    changes["train"] = {"micro_batch_tokens": 180, "minibatches": 1}
    (history,) = check_runs(1, dpo_config(tiny_model(), pairs, tmp_path / "run", **changes))
    assert history.metrics[0]["backward_tokens"] == 149 + 3 + 6 * 24


def test_a_prompt_is_computed_once_and_only_a_split_pair_costs_another_pass(tiny_model, tmp_path):
    rows = [
        {"prompt_ids": [5] * 20, "chosen_ids": [6] * 5, "rejected_ids": [7] * 4},
        {"prompt_ids": [8] * 10, "chosen_ids": [9] * 19, "rejected_ids": [10] * 21},
    ]
    pairs = rollouts.write(tmp_path / "pairs.jsonl", rows)
    config = dpo_config(tiny_model(), pairs, tmp_path, train={"micro_batch_tokens": 32})
    (passes,) = run_ranks(1, sizes_of_forward_passes, config)
    # A response's last token is only a target, so it takes no position.
    whole_pair = 20 + 4 + 3
    longer = 10 + 20
    shorter = 10 + 18
    reference = [(whole_pair, False), (longer, False), (shorter, False)]
    first_update = [(whole_pair, True)]
    second_update = [(shorter, False), (longer, True), (shorter, True)]
    assert passes == reference + first_update + second_update


@pytest.mark.parametrize("model", [{}, LORA], ids=["full", "lora"])
def test_a_resumed_run_keeps_the_starting_model_as_its_reference(
    model, tiny_model, pair_file, tmp_path
):
    def config(name, steps):
        changes = {"model": model, "train": {"steps": steps}, "checkpoint": {"every": 1}}
        return dpo_config(tiny_model(), pair_file, tmp_path / name, **changes)

    run_ranks(1, train_all, [config("whole", 2), config("resumed", 1), config("resumed", 2)])
    whole, resumed = (read_metrics(tmp_path / name)[-1] for name in ("whole", "resumed"))
    for name in ("step", "loss", "grad_norm", "dpo/margin", "dpo/accuracy"):
        assert resumed[name] == whole[name]
    assert_tensors_match(
        read_weights(tmp_path / "resumed"), read_weights(tmp_path / "whole"), "weights", 0
    )


def test_losses_metrics_and_weights_are_those_of_trls_dpo_trainer(tiny_model, tmp_path):
    rows = [
        {"prompt": f"Is {number} odd?", "chosen": f" It is {number % 2}.", "rejected": " No idea"}
        for number in (3, 14, 159, 2)
    ]
    beta = 0.3
    arguments = trl.DPOConfig(
        output_dir=tmp_path / "trl",
        # TRL turns off only dropout modules, and attention's dropout is not one.
        model_init_kwargs={"dtype": "float32", "attention_dropout": 0.0},
        beta=beta,
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        adam_epsilon=1e-2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trl.DPOTrainer(
        str(tiny_model()), args=arguments, train_dataset=datasets.Dataset.from_list(rows)
    )
    trainer.train()
    trainer.model.save_pretrained(tmp_path / "trl" / "hf")

    config = {
        "output_dir": tmp_path / "ours",
        "model": {"path": tiny_model()},
        "data": {"path": rollouts.write(tmp_path / "pairs.jsonl", rows)},
        "loss": {"policy": "dpo", "dpo_beta": beta},
        "optimizer": {"lr": 3e-3, "eps": 1e-2, "betas": [0.9, 0.999], "weight_decay": 0},
        "train": {"steps": 3},
        "checkpoint": {"every": 0},
    }
    (steps,) = run_ranks(1, megatron_rl.train, config)

    assert steps[0]["loss"] == pytest.approx(math.log(2))
    for step, log in zip(steps, trainer.state.log_history[:-1], strict=True):
        assert step["loss"] == pytest.approx(log["loss"], rel=1e-5)
        assert step["grad_norm"] == pytest.approx(log["grad_norm"], rel=1e-5)
        assert beta * step["dpo/margin"] == pytest.approx(log["rewards/margins"], rel=1e-5)
        assert step["dpo/accuracy"] == log["rewards/accuracies"]
    start = read_model_weights(tiny_model())
    ours, theirs = (
        {name: weight - start[name] for name, weight in read_weights(tmp_path / run).items()}
        for run in ("ours", "trl")
    )
    assert_tensors_match(ours, theirs, "change of the weights", UPDATE_TOLERANCE)
