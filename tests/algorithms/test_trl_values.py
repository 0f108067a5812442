"""SFT and SAPO give the same losses, gradient norms and weights as TRL's trainers."""

import os

import numpy as np
import pytest
import trl
from datasets import Dataset

import megatron_rl
from tests.support import models
from tests.support.chats import assistant, user
from tests.support.compare import assert_tensors_match
from tests.support.ranks import run_ranks
from tests.support.runs import read_weights

LR = 0.01
EPSILON = 0.01


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = models.save("llama", tmp_path_factory.mktemp("model"), attention_dropout=0.0)
    tokenizer = models.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role[0] }}:{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<s>a:{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def common_trl_settings(folder, steps):
    return {
        "output_dir": str(folder / "trl"),
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "learning_rate": LR,
        "adam_epsilon": EPSILON,
        "lr_scheduler_type": "constant",
        "max_steps": steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def _sft_trainer(rows, model, folder):
    settings = trl.SFTConfig(
        **common_trl_settings(folder, steps=3),
        per_device_train_batch_size=len(rows),
        assistant_only_loss="messages" in rows[0],
    )
    return trl.SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows))


def _sapo_trainer(rows, model, folder):
    """Build a TRL trainer that makes two passes over one group. We train on two copies of it."""

    def rollouts(*_):
        prompts, responses = (
            [row[f"{name}_ids"] for row in rows] for name in ("prompt", "response")
        )
        return {"prompt_ids": prompts, "completion_ids": responses, "logprobs": None}

    def rewards(**_):
        return [row["reward"] for row in rows]

    rows = rows[:4]
    settings = trl.GRPOConfig(
        **common_trl_settings(folder, steps=2),
        num_generations=4,
        per_device_train_batch_size=4,
        num_iterations=2,
        loss_type="sapo",
        sapo_temperature_pos=2.0,
        sapo_temperature_neg=5.0,
        scale_rewards="none",
    )
    prompts = Dataset.from_dict({"prompt": ["unused"] * 4})
    return trl.GRPOTrainer(model, rewards, settings, prompts, rollout_func=rollouts)


def sapo_rows():
    rng = np.random.default_rng(0)
    group = [
        {"prompt_ids": [5, 6], "response_ids": rng.integers(5, 99, size).tolist(), "reward": size}
        for size in (2, 3, 5, 9)
    ]
    return [row | {"group_id": number} for number in range(2) for row in group]


SFT = {"loss": {"policy": "sft"}, "train": {"steps": 3}}
SAPO = {
    "rollout": {"source": "file"},
    "advantage": {"normalize_std": False},
    "loss": {
        "policy": "sapo",
        "sapo_tau_positive": 2,
        "sapo_tau_negative": 5,
        "reduction": "sequence_mean",
    },
    "train": {"minibatches": 2},
}
CHATS = [
    {"messages": [user("one"), assistant("two"), user("three"), assistant("four!")]},
    {"messages": [user("one"), assistant("five")]},
]
COMPLETIONS = [{"prompt": "one", "completion": " two"}, {"prompt": "three:", "completion": " 4"}]
# Each case has a function that builds TRL's trainer, our settings, and the rows to train on.
CASES = {
    "SFT on chats": (_sft_trainer, SFT, CHATS),
    "SFT on completions": (_sft_trainer, SFT, COMPLETIONS),
    "SAPO": (_sapo_trainer, SAPO, sapo_rows()),
}


def _train_with_both(model, folder):
    """Return our metrics, TRL's metrics and TRL's final weights for each case."""
    optimizer = {"lr": LR, "eps": EPSILON, "betas": [0.9, 0.999], "weight_decay": 0}
    our_metrics = {}
    for case, (_, settings, rows) in CASES.items():
        config = {"output_dir": folder / case, "model": {"path": model}, "optimizer": optimizer}
        our_metrics[case] = megatron_rl.train(config | settings, data=rows)

    # With these variables set, TRL would start a distributed job and open a port.
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    results = {}
    for case, (build_trainer, _, rows) in CASES.items():
        trainer = build_trainer(rows, model, folder / case)
        trainer.train()
        trl_metrics = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
        weights = {name: parameter.data for name, parameter in trainer.model.named_parameters()}
        results[case] = our_metrics[case], trl_metrics, weights
    return results


@pytest.fixture(scope="module")
def runs(model, tmp_path_factory):
    """Train all cases in one process. Return the folder of our runs, and the results by case."""
    folder = tmp_path_factory.mktemp("runs")
    return folder, run_ranks(1, _train_with_both, model, folder)[0]


@pytest.mark.parametrize("case", CASES)
def test_loss_gradient_norm_and_weights_equal_trls(case, runs):
    folder, results = runs
    our_metrics, trl_metrics, trl_weights = results[case]
    for name in ("loss", "grad_norm"):
        actual = np.mean([step[name] for step in our_metrics])
        expected = np.mean([float(step[name]) for step in trl_metrics])
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6), name
    assert_tensors_match(read_weights(folder / case), trl_weights, "weights")
