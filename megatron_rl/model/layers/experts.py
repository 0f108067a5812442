"""A rank's experts as stacked matrices, which one grouped matrix product applies to all tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import apply_swiglu_sharded_factory
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from megatron_rl.model.layers.mlp import gated_activation
from megatron_rl.model.shapes import Mlp
from megatron_rl.parallel.sharding import sum_over_tensor_ranks

# `grouped_mm` takes only matrices whose rows are a multiple of this many bytes long.
ROW_ALIGNMENT = 16


def grouped_linear(inputs: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """Multiply each expert's rows by that expert's matrix.

    Args:
        inputs: [rows, inputs], sorted by expert.
        weight: [experts, outputs, inputs].
        ends: [experts] in int32. Expert e has the rows from `ends[e - 1]` up to `ends[e]`.

    Returns:
        [rows, outputs].
    """
    if not len(inputs):  # the weight must still get a gradient, of zeros
        return F.linear(inputs, weight[0])
    multiple = ROW_ALIGNMENT // inputs.element_size()
    _, outputs, width = weight.shape
    if width % multiple or outputs % multiple:
        inputs = F.pad(inputs, (0, -width % multiple))
        weight = F.pad(weight, (0, -width % multiple, 0, -outputs % multiple))
        return grouped_linear(inputs, weight, ends)[:, :outputs].contiguous()
    return F.grouped_mm(inputs.contiguous(), weight.mT, offs=ends)


class GroupedLinear(torch.nn.Module):
    """One linear layer of all of this rank's experts. TP splits its outputs or its inputs."""

    def __init__(
        self,
        experts: int,
        inputs: int,
        outputs: int,
        bias: bool,
        splits_outputs: bool,
        config: TransformerConfig,
    ) -> None:
        super().__init__()
        self.splits_outputs = splits_outputs
        ranks = config.tensor_model_parallel_size
        shape = (outputs // ranks, inputs) if splits_outputs else (outputs, inputs // ranks)
        self.weight = torch.nn.Parameter(torch.empty(experts, *shape, dtype=config.params_dtype))
        self.bias = torch.nn.Parameter(self.weight.new_empty(experts, shape[0])) if bias else None
        for parameter in self.parameters():
            is_split = splits_outputs or parameter is self.weight
            vars(parameter)["tensor_model_parallel"] = is_split
            # False tells DDP to sum the gradient only over the ranks that hold these experts.
            vars(parameter)["allreduce"] = config.expert_model_parallel_size == 1
            if not is_split:
                sum_over_tensor_ranks(parameter)

    def forward(self, inputs: Tensor, ends: Tensor, bias_scales: Tensor | None = None) -> Tensor:
        """See `grouped_linear`. Each row gets its expert's bias, times `bias_scales` if given."""
        outputs = grouped_linear(inputs, self.weight, ends)
        if self.bias is None:
            return outputs
        scales = inputs.new_ones(len(inputs)) if bias_scales is None else bias_scales
        # As a product, whose backward pass sums each expert's rows in float32 and without atomics.
        biases = grouped_linear(scales.to(inputs.dtype)[:, None], self.bias[..., None], ends)
        return outputs.add_(biases)

    def shards_of_expert(self, expert: int, prefix: str, offsets: Any) -> dict[str, Any]:
        """Describe where the matrix and bias of one local expert lie in the whole weights."""
        views = {name: stack.detach()[expert] for name, stack in self.named_parameters()}
        shards = make_sharded_tensors_for_checkpoint(
            views,
            prefix,
            {"weight": 0, "bias": 0} if self.splits_outputs else {"weight": 1},
            offsets,
            tp_group=parallel_state.get_expert_tensor_parallel_group(),
            dp_cp_group=parallel_state.get_expert_data_parallel_group(),
        )
        if not self.splits_outputs:
            return shards
        # Each rank's first matrix holds a slice of the gate's rows, and then one of up's.
        return {key: apply_swiglu_sharded_factory(shard, offsets) for key, shard in shards.items()}


class GroupedExperts(torch.nn.Module):
    """This rank's experts, with the interface that Megatron's MoE layer expects of them."""

    def __init__(self, count: int, config: TransformerConfig, shape: Mlp, **_: Any) -> None:
        super().__init__()
        self._count = count
        self._config = config
        self._activation = shape.activation
        hidden = config.hidden_size
        self.linear_fc1 = GroupedLinear(count, hidden, 2 * shape.width, shape.bias, True, config)
        self.linear_fc2 = GroupedLinear(count, shape.width, hidden, shape.bias, False, config)

    def forward(self, rows: Tensor, counts: Tensor, gates: Tensor) -> tuple[Tensor, None]:
        """Return this TP rank's part of each row's output, already scaled by its gate.

        Args:
            rows: [rows, hidden], sorted by expert.
            counts: [this rank's experts]: how many rows each has.
            gates: [rows]: the router's weight for each.
        """
        ends = counts.to(rows.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        # Scaling before the second matrix spares the backward pass from keeping its output.
        activated = gated_activation(self.linear_fc1(rows, ends), gates, self._activation)
        bias_scales = None
        if self.linear_fc2.bias is not None:  # TP sums the outputs, so each rank adds a share
            bias_scales = gates / self._config.tensor_model_parallel_size
        return self.linear_fc2(activated, ends, bias_scales), None

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        """Use Megatron-LM's keys, under which the experts of all ranks are stacked."""
        first = parallel_state.get_expert_model_parallel_rank() * self._count
        shards = {}
        for expert in range(self._count):
            place = len(sharded_offsets), first + expert, self._config.num_moe_experts
            for name, linear in self.named_children():
                assert isinstance(linear, GroupedLinear)
                own = linear.shards_of_expert(
                    expert, f"{prefix}experts.{name}.", (*sharded_offsets, place)
                )
                shards |= {f"{key}.{expert}": shard for key, shard in own.items()}
        return shards
