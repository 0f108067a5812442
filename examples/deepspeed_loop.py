"""Train with `RolloutLoader` and `PolicyLoss` under DeepSpeed ZeRO, with gradient accumulation.

deepspeed --num_gpus 2 examples/deepspeed_loop.py MODEL ROLLOUTS.jsonl --save CHECKPOINT
"""

import argparse
from collections.abc import Iterator
from typing import Any

import deepspeed
import torch
from transformers import AutoModelForCausalLM

import megatron_rl as rl


def build_engine(model_path: str) -> Any:
    """Load a Hugging Face model, and wrap it in a DeepSpeed engine with ZeRO stage 2."""
    model = AutoModelForCausalLM.from_pretrained(
        model_path, dtype=torch.float32, attention_dropout=0.0
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    config = {"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": 2}}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine: Any, rollouts: str, temperature: float = 1.0) -> Iterator[dict[str, float]]:
    """Train on the rollout file `rollouts`, sampled at `temperature`. Yield each step's metrics."""
    groups = rl.RolloutFiles(rollouts) if engine.global_rank == 0 else None
    loader = rl.RolloutLoader(
        groups, groups_per_step=4, micro_batch_size=3, filters=["mask_truncated"]
    )
    masks = rl.OffPolicyCorrection(token_mask_eps_low=0.2, token_mask_eps_high=0.28)
    loss = rl.PolicyLoss(rl.LossConfig(), masks, temperature=temperature)

    for step in loader:
        batches = [batch.to(engine.device) for batch in step.micro_batches]
        # ZeRO reduces gradients during backward, so the denominator must be known before that.
        # It depends on the off-policy masks, which need this extra forward pass. Most loops make
        # such a pass anyway, for the old logprobs.
        with torch.no_grad():
            sums = [loss(engine(batch.tokens).logits, batch) for batch in batches]
        denominator = loss.denominator(sums)
        metrics = step.metrics | loss.metrics(sums)
        if metrics["kept_tokens"]:
            for batch in batches:
                engine.set_gradient_accumulation_boundary(batch is batches[-1])
                engine.backward(loss(engine(batch.tokens).logits, batch).total / denominator)
                engine.step()
        yield metrics


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("rollouts")
    parser.add_argument("--save", help="a folder for a ZeRO checkpoint")
    parser.add_argument("--local_rank", help="added by the launcher")
    arguments = parser.parse_args()
    engine = build_engine(arguments.model)
    for metrics in train(engine, arguments.rollouts):
        if engine.global_rank == 0:
            shown = ("loss", "kept_tokens", "token_mask_ratio")
            print({name: round(metrics[name], 4) for name in shown})
    if arguments.save:
        engine.save_checkpoint(arguments.save)
