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


def _train_both(start_trl, settings, rows, model, folder):
    optimizer = {"lr": LR, "eps": EPSILON, "betas": [0.9, 0.999], "weight_decay": 0}
    config = {"output_dir": folder / "ours", "model": {"path": model}, "optimizer": optimizer}
    our_metrics = megatron_rl.train(config | settings, data=rows)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        # With these variables set, TRL would start a distributed job and open a port.
        del os.environ[name]
    trainer = start_trl(rows, model, folder)
    trainer.train()
    trl_metrics = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return (
        our_metrics,
        trl_metrics,
        {name: parameter.data for name, parameter in trainer.model.named_parameters()},
    )


def assert_same_training(start_trl, settings, rows, model, folder):
    ((our_metrics, trl_metrics, weights),) = run_ranks(
        1, _train_both, start_trl, settings, rows, model, folder
    )
    for name in ("loss", "grad_norm"):
        means = [
            np.mean([float(step[name]) for step in steps]) for steps in (our_metrics, trl_metrics)
        ]
        assert means[0] == pytest.approx(means[1], rel=1e-4, abs=1e-6), name
    assert_tensors_match(read_weights(folder / "ours"), weights, "weights")


def _sft_trainer(rows, model, folder):
    settings = trl.SFTConfig(
        **common_trl_settings(folder, steps=3),
        per_device_train_batch_size=len(rows),
        assistant_only_loss="messages" in rows[0],
    )
    return trl.SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows))


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"messages": [user("one"), assistant("two"), user("three"), assistant("four!")]},
            {"messages": [user("one"), assistant("five")]},
        ],
        [{"prompt": "one", "completion": " two"}, {"prompt": "three:", "completion": " 4"}],
    ],
    ids=["messages", "completions"],
)
def test_sft_trains_as_trls_sft_trainer(rows, model, tmp_path):
    settings = {"loss": {"policy": "sft"}, "train": {"steps": 3}}
    assert_same_training(_sft_trainer, settings, rows, model, tmp_path)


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


def test_sapo_trains_as_trls_grpo_trainer(model, tmp_path):
    rng = np.random.default_rng(0)
    group = [
        {"prompt_ids": [5, 6], "response_ids": rng.integers(5, 99, size).tolist(), "reward": size}
        for size in (2, 3, 5, 9)
    ]
    loss = {"policy": "sapo", "sapo_tau_positive": 2, "sapo_tau_negative": 5}
    settings = {
        "rollout": {"source": "file"},
        "advantage": {"normalize_std": False},
        "loss": loss | {"reduction": "sequence_mean"},
        "train": {"minibatches": 2},
    }
    rows = [row | {"group_id": number} for number in range(2) for row in group]
    assert_same_training(_sapo_trainer, settings, rows, model, tmp_path)
