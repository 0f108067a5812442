"""Train a stock `GPTModel` in your own Megatron loop, with `RolloutLoader` and `ShardedLoss`.

torchrun --nproc-per-node 2 examples/megatron_loop.py ROLLOUTS.jsonl --tensor 2
"""

import argparse
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import megatron_rl as rl

VOCAB_SIZE = 101
PADDED_VOCAB_SIZE = 128
MAX_LENGTH = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build_model(tensor: int) -> DistributedDataParallel:
    """Build a tiny GPT, split over `tensor` tensor-parallel ranks, in place of your own model.

    The only setting that `ShardedLoss` requires is `calculate_per_token_loss=True`.
    """
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.2,
        use_cpu_initialization=True,
        tensor_model_parallel_size=tensor,
        calculate_per_token_loss=True,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), PADDED_VOCAB_SIZE, MAX_LENGTH)
    return DistributedDataParallel(config, DistributedDataParallelConfig(), model.to(DEVICE))


def train(model: DistributedDataParallel, rollouts: str) -> Iterator[dict[str, float]]:
    """Train on the rollout file `rollouts`, and yield each step's metrics."""
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-4, clip_grad=0.0), [model])

    groups = rl.RolloutFiles(rollouts) if torch.distributed.get_rank() == 0 else None
    loader = rl.RolloutLoader(
        groups, groups_per_step=4, micro_batch_size=3, filters=["mask_truncated"]
    )
    masks = rl.OffPolicyCorrection(token_mask_eps_low=0.2, token_mask_eps_high=0.28)
    loss = rl.ShardedLoss(model.config, VOCAB_SIZE, rl.LossConfig(), masks)

    def forward_step(batches: Iterator[rl.TokenBatch], model: GPTModel) -> Any:
        batch = next(batches).to(DEVICE)
        return model(batch.tokens, batch.position_ids, None), functools.partial(loss, batch=batch)

    for step in loader:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        rows, length = step.micro_batches[0].tokens.shape
        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(step.micro_batches),
            model=model,
            num_microbatches=len(step.micro_batches),
            seq_length=length,
            micro_batch_size=rows,
        )
        metrics = step.metrics | loss.metrics(results)
        if metrics["kept_tokens"]:
            optimizer.step()
        yield metrics


def start(tensor: int) -> None:
    """Connect the ranks, and initialize Megatron with `tensor` tensor-parallel ranks."""
    rl.adapt_megatron_to_cpu()
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    parallel_state.initialize_model_parallel(tensor)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("rollouts")
    parser.add_argument("--tensor", type=int, default=1)
    arguments = parser.parse_args()
    start(arguments.tensor)
    for metrics in train(build_model(arguments.tensor), arguments.rollouts):
        if torch.distributed.get_rank() == 0:
            shown = ("loss", "kept_tokens", "token_mask_ratio")
            print({name: round(metrics[name], 4) for name in shown})
    torch.distributed.destroy_process_group()
