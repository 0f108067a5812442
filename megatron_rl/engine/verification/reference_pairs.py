"""A simple, independent implementation of DPO's loss, against which the trainer's is checked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_rl.config import Config
from megatron_rl.engine.verification.reference import Example, score


def dpo_backward(model: Any, examples: Sequence[Example], config: Config) -> tuple[float, int]:
    """Compute the DPO loss of one update, and leave its gradient in the model's `.grad`.

    Args:
        model: A Transformers model, such as one from `load_reference`.
        examples: The chosen and then the rejected example of each pair, with their `ref` logprobs.
        config: The config that sets `loss.dpo_beta`.

    Returns:
        The update's loss, and the number of its trainable tokens.
    """

    def log_ratio(example: Example) -> Tensor:
        assert example.ref is not None
        logprobs, _ = score(model, example.sample, config.rollout.temperature)
        return logprobs.sum() - example.ref.sum()

    pairs = list(zip(examples[::2], examples[1::2], strict=True))
    model.zero_grad()
    loss = 0.0
    for chosen, rejected in pairs:
        margin = log_ratio(chosen) - log_ratio(rejected)
        pair_loss = torch.nn.functional.softplus(-config.loss.dpo_beta * margin) / len(pairs)
        pair_loss.backward()
        loss += pair_loss.item()
    return loss, sum(int(example.sample.trainable.sum()) for example in examples)
