"""Sending each token to its experts and summing what comes back, in a fixed number of kernels.

A token becomes one row for each expert that it chose. The rows are sorted by expert, and an
all-to-all takes them to the rank that holds the expert. If TP has sliced the experts, an all-gather
then gives the rows to every rank with a slice. The rows arrive grouped by their sender, so they
are sorted once more.
"""

from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megatron_rl.model.permutation import Permutation
from megatron_rl.model.segments import sent
from megatron_rl.runtime.fusion import fused


class Dispatch:
    """The way of one micro-batch's tokens through one MoE layer."""

    def __init__(self, experts: Tensor, expert_count: int, slices: int = 1) -> None:
        """Work out where each row goes. This is a collective.

        Args:
            experts: [this rank's tokens, experts a token].
            expert_count: The number of experts on all ranks together.
            slices: The number of TP ranks that split each expert.
        """
        self._rows_of_token, order, self._token_of_row, counts = _sort(experts, expert_count)
        self._by_expert = Permutation(order, self._rows_of_token.flatten())
        self.counts = counts
        """[this rank's experts]: how many rows each gets."""
        self._exchange = None
        if parallel_state.get_expert_tensor_and_model_parallel_group().size() > 1:
            self._exchange = _Exchange(counts, slices)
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


class _Exchange:
    """The collectives between the ranks that route tokens and the ranks that hold experts."""

    def __init__(self, own_counts: Tensor, slices: int) -> None:
        """`own_counts` is [all experts]: how many rows this rank has for each."""
        senders = parallel_state.get_expert_tensor_and_model_parallel_group()
        self._is_sliced = slices > 1
        self._slice_group = parallel_state.get_expert_tensor_parallel_group()
        # One rank of this group holds each expert, or this rank's slice of it.
        self._holders = parallel_state.get_expert_model_parallel_group() if slices > 1 else senders
        holder, own_slice = divmod(senders.rank(), slices)
        holders = self._holders.size()

        # [sending holder, its slice, receiving holder, that holder's experts]
        table = _read_on_host(own_counts, senders).reshape(holders, slices, holders, -1)
        self._sent = table[holder, own_slice].sum(axis=1).tolist()
        self._received = table[:, own_slice, holder].sum(axis=1).tolist()
        # [slice, sending holder, this rank's experts], which is the order in which rows arrive.
        arriving = table[:, :, holder].swapaxes(0, 1)
        self._gathered = arriving.sum(axis=(1, 2)).tolist()
        arriving = arriving.reshape(senders.size(), -1)
        self.counts = torch.from_numpy(arriving.sum(axis=0))
        orders = np.stack([_transposing_order(arriving), _transposing_order(arriving.T)])
        self._by_expert = Permutation(*sent(orders, own_counts.device))

    def send(self, rows: Tensor) -> Tensor:
        rows = tensor_parallel.all_to_all(self._holders, rows, self._received, self._sent)
        if self._is_sliced:
            # Each TP rank has a slice of every expert's width, and so needs all of the rows.
            rows = tensor_parallel.gather_from_sequence_parallel_region(
                rows, group=self._slice_group, output_split_sizes=self._gathered
            )
        return self._by_expert.apply(rows)

    def collect(self, rows: Tensor) -> Tensor:
        rows = self._by_expert.undo(rows)
        if self._is_sliced:
            # Sums the slices' partial outputs, and leaves each TP rank the rows that it brought.
            rows = tensor_parallel.reduce_scatter_to_sequence_parallel_region(
                rows, group=self._slice_group, input_split_sizes=self._gathered
            )
        return tensor_parallel.all_to_all(self._holders, rows, self._sent, self._received)


def _read_on_host(own_counts: Tensor, senders: Any) -> np.ndarray:
    """Gather every sender's counts. This is a layer's one wait of the host for the device."""
    counts = tensor_parallel.gather_from_sequence_parallel_region(own_counts, group=senders)
    return counts.cpu().numpy()


def _transposing_order(lengths: np.ndarray) -> np.ndarray:
    """Return the order that reads runs of rows column by column, if they lie row by row.

    `lengths` is a matrix that holds the length of each run.
    """
    starts = lengths.cumsum().reshape(lengths.shape) - lengths
    new_lengths = lengths.T.flatten()
    shifts = starts.T.flatten() - (new_lengths.cumsum() - new_lengths)
    return np.arange(lengths.sum()) + shifts.repeat(new_lengths)


@fused(token_arguments=1)
def _sort(experts: Tensor, expert_count: int) -> tuple[Tensor, ...]:
    """Sort the tokens' choices by expert. A counting sort takes half the kernels of `torch.sort`.

    Returns:
        Each choice's row as [tokens, experts a token], each row's choice, each row's token, and
        each expert's number of rows.
    """
    tokens, choices = experts.shape
    numbers = torch.arange(expert_count, device=experts.device)
    hits = sum(experts[:, choice] == numbers[:, None] for choice in range(choices))
    assert isinstance(hits, Tensor)
    so_far = hits.cumsum(dim=1)  # [experts, tokens]
    counts = so_far[:, -1].contiguous()
    starts = counts.cumsum(dim=0) - counts
    # Replayed routes may name an expert twice for a token, and each choice still needs a row.
    place = torch.arange(choices, device=experts.device)
    remaining = sum((experts == experts[:, at, None]) & (place <= at) for at in range(choices))
    token = torch.arange(tokens, device=experts.device)[:, None]
    rows = starts[experts] + so_far[experts, token] - remaining
    choice = torch.arange(tokens * choices, device=experts.device)
    order = torch.empty_like(choice)
    order[rows.flatten()] = choice
    return rows, order, order // choices, counts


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
