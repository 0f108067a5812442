"""GRPO written by hand, on the quick start's task: python examples/own_loop/grpo.py"""

import random

import numpy as np

from megatron_rl import Sample, Trainer, quickstart_rows

CONFIG = {
    "output_dir": "runs/own_grpo",
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"max_new_tokens": 8},
    "optimizer": {"lr": 1e-5},
}


def reward(sample: Sample, row: dict) -> float:
    return float(sample.metadata["text"].strip() == row["answer"])


def grpo_step(trainer: Trainer, rows: list[dict]) -> dict[str, float]:
    groups = trainer.sample([row["prompt"] for row in rows], n=8)
    for group, row in zip(groups, rows, strict=True):
        rewards = np.array([reward(sample, row) for sample in group])
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
        for sample, score, advantage in zip(group, rewards, advantages, strict=True):
            sample.reward = score  # The loss does not read this, but the metrics do.
            sample.advantages = advantage
            sample.remove_sample = sample.truncated
    trainer.forward_backward(groups)
    return trainer.optim_step()


def held_out_reward(trainer: Trainer) -> float:
    rows = quickstart_rows(held_out=True)
    groups = trainer.sample([row["prompt"] for row in rows], temperature=0)
    return np.mean([reward(sample, row) for (sample,), row in zip(groups, rows, strict=True)])


if __name__ == "__main__":
    rows = quickstart_rows()
    with Trainer(CONFIG) as trainer:
        print(f"held-out reward before: {held_out_reward(trainer):.3f}")
        while trainer.step < 16:
            metrics = grpo_step(trainer, random.Random(trainer.step).sample(rows, 4))
            print(f"step {trainer.step}: reward {metrics['reward_mean']:.3f}")
        print(f"held-out reward after: {held_out_reward(trainer):.3f}")
        trainer.export("runs/own_grpo/model")
