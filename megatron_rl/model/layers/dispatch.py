"""Sending each token to its experts and summing what comes back, in a fixed number of kernels.

A token becomes one row for each expert that it chose. The rows are sorted by expert. An
all-to-all takes them to the EP rank that holds the expert, and an all-gather gives them to all the
TP ranks that split it. They are then sorted once more, since they arrive grouped by their sender.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megatron_rl.model.permutation import Permutation
from megatron_rl.runtime.fusion import fused


class Dispatch:
    """The way of one micro-batch's tokens through one MoE layer."""

    def __init__(self, experts: Tensor, expert_count: int) -> None:
        """`experts` is [this rank's tokens, experts a token]. This is a collective."""
        # Sixteen bits are sorted in a quarter of the passes that 64 take.
        sorted_experts, order = experts.flatten().to(torch.int16).sort(stable=True)
        self._by_expert = Permutation.of(order)
        self._token_of_row = order // experts.shape[1]
        self._rows_of_token = self._by_expert.inverse.view(experts.shape)
        numbers = torch.arange(expert_count + 1, dtype=torch.int16, device=experts.device)
        self.counts = torch.searchsorted(sorted_experts, numbers).diff()
        """[this rank's experts]: how many rows each gets."""
        self._exchange = None
        if parallel_state.get_expert_tensor_and_model_parallel_group().size() > 1:
            self._exchange = _Exchange(self.counts)
            self.counts = self._exchange.counts

    def send(self, tokens: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows for this rank's experts, sorted by expert, and each row's gate.

        `tokens` is [this rank's tokens, hidden], and `gates` is [tokens, experts a token].
        """
        rows = _CopyToRows.apply(tokens, self._token_of_row, self._rows_of_token)
        gates = self._by_expert.apply(gates.flatten())
        if self._exchange is None:
            return rows, gates
        return self._exchange.send(rows), self._exchange.send(gates)

    def collect(self, outputs: Tensor) -> Tensor:
        """Take the experts' outputs back, and return each token's sum as [tokens, hidden]."""
        if self._exchange is not None:
            outputs = self._exchange.collect(outputs)
        return _SumRows.apply(outputs, self._token_of_row, self._rows_of_token)


class _Sizes(NamedTuple):
    """Numbers of rows, which collectives must be given on the host."""

    sent: list[int]
    """To each EP rank."""
    received: list[int]
    """From each EP rank."""
    gathered: list[int]
    """From each TP rank."""


class _Exchange:
    """The collectives between the ranks that route tokens and the ranks that hold experts."""

    def __init__(self, own_counts: Tensor) -> None:
        """`own_counts` is [all experts]: how many rows this rank has for each."""
        self._expert_group = parallel_state.get_expert_model_parallel_group()
        self._tensor_group = parallel_state.get_expert_tensor_parallel_group()
        expert_rank = self._expert_group.rank()
        tensor_rank = self._tensor_group.rank()
        expert_ranks = self._expert_group.size()
        # [sending EP rank, sending TP rank, receiving EP rank, its experts]
        table = _counts_of_all_ranks(own_counts).view(
            expert_ranks, self._tensor_group.size(), expert_ranks, -1
        )
        # [sender, this rank's experts], in the order in which the senders' rows arrive.
        arriving = table[:, :, expert_rank].transpose(0, 1).flatten(0, 1)
        self.counts = arriving.sum(dim=0)

        totals = _read_on_host(table.sum(dim=3))
        self._sizes = _Sizes(
            sent=totals[expert_rank, tensor_rank].tolist(),
            received=totals[:, tensor_rank, expert_rank].tolist(),
            gathered=totals[:, :, expert_rank].sum(axis=0).tolist(),
        )
        self._by_expert = _order_by_expert(arriving, sum(self._sizes.gathered))

    def send(self, rows: Tensor) -> Tensor:
        sizes = self._sizes
        rows = tensor_parallel.all_to_all(self._expert_group, rows, sizes.received, sizes.sent)
        if self._tensor_group.size() > 1:
            # Each TP rank has a slice of every expert's width, and so needs all of the rows.
            rows = tensor_parallel.gather_from_sequence_parallel_region(
                rows, group=self._tensor_group, output_split_sizes=sizes.gathered
            )
        return self._by_expert.apply(rows)

    def collect(self, rows: Tensor) -> Tensor:
        sizes = self._sizes
        rows = self._by_expert.undo(rows)
        if self._tensor_group.size() > 1:
            # Sums the slices' partial outputs, and leaves each TP rank the rows that it brought.
            rows = tensor_parallel.reduce_scatter_to_sequence_parallel_region(
                rows, group=self._tensor_group, input_split_sizes=sizes.gathered
            )
        return tensor_parallel.all_to_all(self._expert_group, rows, sizes.sent, sizes.received)


def _counts_of_all_ranks(own_counts: Tensor) -> Tensor:
    group = parallel_state.get_expert_tensor_and_model_parallel_group()
    return tensor_parallel.gather_from_sequence_parallel_region(own_counts, group=group)


def _read_on_host(totals: Tensor) -> np.ndarray:
    """This is the one place in a layer at which the host waits for the device."""
    return totals.cpu().numpy()


def _order_by_expert(counts: Tensor, rows: int) -> Permutation:
    """Sort rows by expert that are sorted by sender and then by expert.

    `counts` is [senders, experts], and holds the length of each run of rows.
    """
    starts = (counts.flatten().cumsum(0) - counts.flatten()).view_as(counts)
    lengths = counts.t().flatten()
    new_ends = lengths.cumsum(0)
    shifts = starts.t().flatten() - (new_ends - lengths)
    positions = torch.arange(rows, device=counts.device)
    return Permutation.of(positions + shifts[torch.searchsorted(new_ends, positions, right=True)])


@fused(token_arguments=2)
def _sum_rows(rows_of_token: Tensor, rows: Tensor) -> Tensor:
    picked = rows.index_select(0, rows_of_token.flatten())
    return picked.view(*rows_of_token.shape, -1).sum(dim=1)


class _CopyToRows(torch.autograd.Function):
    """Copy each token to its rows. The backward pass sums them by a gather, without atomics."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(rows_of_token)
        return tokens.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows_of_token,) = ctx.saved_tensors
        return _sum_rows(rows_of_token, gradients[0]), None, None


class _SumRows(torch.autograd.Function):
    """Sum each token's rows. This is the transpose of `_CopyToRows`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return _sum_rows(rows_of_token, rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return gradients[0].index_select(0, *ctx.saved_tensors), None, None
