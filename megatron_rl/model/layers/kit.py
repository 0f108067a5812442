"""The parts that mixers and MLPs are built from, so that they need know nothing of Megatron."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer import utils as checkpointing
from torch import Tensor

from megatron_rl.model.layers.norms import RMSNorm
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.model.ops.attention import tree_attention
from megatron_rl.parallel.accumulation import whole_linear
from megatron_rl.parallel.sharding import sum_over_sequence_shards, sum_over_tensor_ranks
from megatron_rl.parallel.world import local_device


@runtime_checkable
class OwnMixer(Protocol):
    """A `Mixer` that Megatron lacks."""

    def build(self, kit: "Kit") -> torch.nn.Module:
        """Return a module that takes [the sequence shard, 1, hidden] and the batch.

        Its result is that of a `row_parallel_linear`.
        """


class Kit:
    """TP splits heads. Outside of them, each TP rank has its sequence shard, or without SP all."""

    def __init__(self, config: TransformerConfig) -> None:
        self._config = config
        self.hidden = config.hidden_size
        self.norm_epsilon = config.layernorm_epsilon
        self.norms_are_centred = config.layernorm_zero_centered_gamma
        self._context = parallel_state.get_context_parallel_group()

    def column_parallel_linear(
        self, inputs: int, outputs: int, bias: bool = False
    ) -> torch.nn.Module:
        """A linear layer from the sequence shard to this rank's heads, at all positions."""
        return tensor_parallel.ColumnParallelLinear(
            inputs, outputs, config=self._config, init_method=None, bias=bias
        )

    def row_parallel_linear(self, inputs: int, bias: bool) -> torch.nn.Module:
        """A linear layer from this rank's heads back to the sequence shard.

        It returns the output and a bias that is yet to be added.
        """
        return tensor_parallel.RowParallelLinear(
            inputs,
            self.hidden,
            config=self._config,
            init_method=None,
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=True,
        )

    def whole_linear(self, inputs: int, outputs: int, bias: bool) -> torch.nn.Module:
        return WholeLinear(inputs, outputs, bias, self._config)

    def norm(self, size: int, eps: float) -> torch.nn.Module:
        return RMSNorm(self._config, size, eps)

    def constant(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=local_device())

    def split_by_head(self, rows: int, *columns: int) -> torch.nn.Parameter:
        parameter = self._parameter(rows // self._config.tensor_model_parallel_size, *columns)
        tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        return parameter

    def shared_by_heads(self, size: int) -> torch.nn.Parameter:
        return sum_over_tensor_ranks(self._parameter(size))

    def for_all_heads(self, states: Tensor) -> Tensor:
        """From the sequence shard to all positions. Backward sums over every rank's heads."""
        if self._config.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(states)
        return tensor_parallel.copy_to_tensor_model_parallel_region(states)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        batch: MicroBatch,
        scale: float,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend over the whole tree. Each tensor is [this CP rank's positions, heads, d]."""

        def attend(batch: MicroBatch, query: Tensor, *own: Tensor) -> Tensor:
            context = self.whole_context(*own)
            return tree_attention(query, *context, batch.mask, window, scale, sinks)

        return self.recomputable(attend, batch, query, key, value)

    def whole_context(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Every CP rank's, in tree order. Backward is a reduce-scatter."""
        if (ranks := self._context.size()) == 1:
            return key, value
        # A query's ancestors may lie on any CP rank, so each needs all keys and values:
        # [this CP rank's positions, heads, d] to [the tree, heads, d], in one collective for both.
        by_rank = tensor_parallel.gather_from_sequence_parallel_region(
            torch.cat([key, value], dim=-1), group=self._context
        )
        both = by_rank.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(0, 1)
        key, value = both.split([key.shape[-1], value.shape[-1]], dim=-1)
        return key, value

    def all_positions(self, states: Tensor) -> Tensor:
        """[this CP rank's positions, heads, d] to [the tree, this CP rank's heads, d]."""
        if (ranks := self._context.size()) == 1:
            return states
        by_rank = self._exchanged(states.unflatten(1, (ranks, -1)).transpose(0, 1))
        return by_rank.transpose(0, 1).flatten(0, 1)

    def own_positions(self, states: Tensor) -> Tensor:
        """The way back."""
        if (ranks := self._context.size()) == 1:
            return states
        by_rank = self._exchanged(states.unflatten(0, (-1, ranks)).transpose(0, 1))
        return by_rank.transpose(0, 1).flatten(1, 2)

    def own_heads(self, parameter: Tensor) -> Tensor:
        """Those that `all_positions` leaves here. DDP's sum over CP joins their gradients."""
        if self._context.size() == 1:
            return parameter
        return parameter.chunk(self._context.size())[self._context.rank()]

    def recomputable(
        self, function: Callable[..., Tensor], batch: MicroBatch, *inputs: Tensor
    ) -> Tensor:
        """The part that `recompute: selective` runs again in backward."""
        call = functools.partial(function, batch)
        if self.recomputes("core_attn"):
            return tensor_parallel.checkpoint(call, False, *inputs)
        return call(*inputs)

    def recomputes(self, module: str) -> bool:
        """Return whether selective recomputation covers this one of Megatron's module names."""
        config = self._config
        return config.recompute_granularity == "selective" and module in config.recompute_modules

    def _exchanged(self, by_rank: Tensor) -> Tensor:
        return tensor_parallel.all_to_all(self._context, by_rank.contiguous())

    def _parameter(self, *shape: int) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty(shape, dtype=self._config.params_dtype))


class Placed(torch.nn.Module):
    """A module of ours, which tells Megatron's checkpointing where its parameters lie."""

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        return shards_of(self, prefix, sharded_offsets, metadata)


class WholeLinear(Placed):
    """One that is too small to split."""

    def __init__(self, inputs: int, outputs: int, bias: bool, config: TransformerConfig) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(outputs)) if bias else None
        for parameter in self.parameters():
            sum_over_sequence_shards(parameter, config)

    def forward(self, states: Tensor) -> Tensor:
        outputs = whole_linear(states, self.weight)
        return outputs if self.bias is None else outputs + self.bias


def shards_of(module: torch.nn.Module, prefix: str, offsets: Any, metadata: Any) -> dict[str, Any]:
    """Megatron's `sharded_state_dict` for a module whose own parameters TP splits by rows."""
    group = parallel_state.get_tensor_model_parallel_group()
    parameters = dict(module.named_parameters(recurse=False))
    split = {name: 0 for name in parameters if getattr(parameters[name], "partition_dim", -1) == 0}
    shards = checkpointing.make_sharded_tensors_for_checkpoint(
        parameters, prefix, split, offsets, tp_group=group, dp_cp_group=metadata["dp_cp_group"]
    )
    for name, child in module.named_children():
        shards |= checkpointing.sharded_state_dict_default(
            child, f"{prefix}{name}.", offsets, metadata, tp_group=group
        )
    return shards
