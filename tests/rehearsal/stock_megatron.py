"""Measure the tensor-parallel traffic of Megatron's own GPT model, as a baseline for ours."""

from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron_rl.model.architecture import Architecture
from tests.rehearsal.rehearsed_runs import tensor_parallel_traffic


def tensor_parallel_bytes(config, positions, world_size):
    """Return the bytes that Megatron's model and loss gather and scatter for one micro-batch.

    Args:
        config: The run whose model shape and tensor-parallel size are used.
        positions: The number of tokens in the micro-batch.
        world_size: The number of ranks in the job, of which this process acts as rank 0.
    """
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    parallel_state.initialize_model_parallel(
        config.parallel.tensor, create_gloo_process_groups=False
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    shape = Architecture.read(Path(config.model.path))
    attention = shape.layers[0].mixer
    settings = TransformerConfig(
        num_layers=len(shape.layers),
        hidden_size=shape.hidden,
        num_attention_heads=attention.heads,
        tensor_model_parallel_size=config.parallel.tensor,
        sequence_parallel=True,
        params_dtype=torch.bfloat16,
        bf16=True,
        add_bias_linear=False,
        perform_initialization=False,
        hidden_dropout=0,
    )
    # Megatron's torch norms refuse sequence parallelism, and its unfused attention would not fit
    # in memory. Neither communicates, so both can be left out.
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = IdentityOp
    layer.submodules.pre_mlp_layernorm = IdentityOp
    layer.submodules.self_attention.submodules.core_attention = _NoAttention
    layers = TransformerBlockSubmodules([layer] * len(shape.layers), layer_norm=IdentityOp)
    model = GPTModel(
        settings, layers, shape.vocab, positions, position_embedding_type="none"
    ).cuda()
    tokens = torch.zeros(1, positions, dtype=torch.int64, device="cuda")
    with tensor_parallel_traffic() as sizes:
        model(tokens, tokens, None, labels=tokens).sum().backward()
    return sum(sizes)


class _NoAttention(IdentityOp):
    def forward(self, query, *_, **__):
        """Return the queries with their heads merged, which is the shape of attention's output."""
        return query.flatten(2)
