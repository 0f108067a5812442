"""Logprobs and entropy from a vocabulary that is split over ranks, without the full logits.

Each rank reduces its slice of the vocabulary, a tile at a time, to a log-sum-exp and an
entropy per position. Slices merge by the same rule as tiles. Backward recomputes the tiles.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

# Logits alive at once: a GPU wants large products, a CPU wants them to stay in its cache.
TILE_ELEMENTS = {"cuda": 2**26, "cpu": 2**21}
# The log-sum-exp of no logits. Finite, so that its weight of 0 gives 0 and not NaN.
EMPTY = -1e30


class Targets(NamedTuple):
    """Tokens to score. Several may share a row."""

    row: Tensor
    token: Tensor


class Scores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor


def vocab_parallel_scores(
    inputs: Tensor, weight: Tensor | None, targets: Targets, vocab_size: int, temperature: float
) -> Scores:
    """Score targets under softmax(inputs @ weight.T / temperature), alike on every TP rank.

    `inputs` is [rows, hidden] and `weight` this rank's [vocabulary / TP, hidden]. With no
    weight, `inputs` is this rank's logits. Ids from `vocab_size` up are padding. A rank may
    take its loss from any subset of the results.
    """
    width = inputs.shape[1] if weight is None else len(weight)
    first = parallel_state.get_tensor_model_parallel_rank() * width
    real = min(max(vocab_size - first, 0), width)
    local = _SliceStatistics.apply(
        inputs, weight, targets.row, targets.token - first, real, temperature
    )
    # The backward of this gather sums over TP. It must: each rank holds the loss of its own
    # tokens only, and every slice of the vocabulary needs the gradient of all of them.
    slices = tensor_parallel.gather_from_sequence_parallel_region(
        torch.cat(local)[None], tensor_parallel_output_grad=True
    )
    log_sums, entropies, target_logits = slices.split([len(part) for part in local], dim=1)
    log_sum, entropy = _merge(log_sums, entropies)
    return Scores(target_logits.sum(dim=0) - log_sum[targets.row], entropy[targets.row])


def _merge(log_sums: Tensor, entropies: Tensor) -> tuple[Tensor, Tensor]:
    """From [parts, rows] of a vocabulary to [rows] for the whole."""
    log_share = log_sums.log_softmax(dim=0)
    return log_sums.logsumexp(dim=0), (log_share.exp() * (entropies - log_share)).sum(dim=0)


class _SliceStatistics(torch.autograd.Function):
    """The slice's log-sum-exp and entropy per row, and each target's logit if it is here."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor | None,
        row: Tensor,
        column: Tensor,
        real: int,
        temperature: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_sum = inputs.new_full((len(inputs),), EMPTY, dtype=torch.float64)
        entropy = torch.zeros_like(log_sum)
        target_logit = inputs.new_zeros(len(row), dtype=torch.float32)
        for span, logits in _tiles(inputs, weight, real, temperature):
            here, index = _locate(column, span)
            target_logit += logits[row, index].where(here, 0)
            top = logits.amax(dim=1)
            exp = logits.sub_(top[:, None]).exp()
            total = exp.sum(dim=1)
            tile_entropy = total.log() - exp.mul_(logits).sum(dim=1) / total
            log_sum, entropy = _merge(
                torch.stack([log_sum, top.double() + total.log()]),
                torch.stack([entropy, tile_entropy.double()]),
            )
        log_sum, entropy = log_sum.float(), entropy.float()
        ctx.save_for_backward(inputs, weight, row, column, log_sum, entropy)
        ctx.real, ctx.temperature = real, temperature
        return log_sum, entropy, target_logit

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, row, column, log_sum, entropy = ctx.saved_tensors
        d_log_sum, d_entropy, d_target = (gradient / ctx.temperature for gradient in gradients)
        d_inputs = torch.zeros_like(inputs, dtype=None if weight is None else torch.float32)
        d_weight = None
        if weight is not None:
            d_weight = torch.empty_like(weight)
            d_weight[ctx.real :] = 0  # the tiles write every other row
        # d log_sum / d logit = p, and d entropy / d logit = -p (log p + entropy).
        offset, slope = (d_log_sum - d_entropy * entropy)[:, None], -d_entropy[:, None]
        for span, logits in _tiles(inputs, weight, ctx.real, ctx.temperature):
            log_p = logits.sub_(log_sum[:, None])
            d_logits = torch.addcmul(offset, slope, log_p).mul_(log_p.exp_())
            here, index = _locate(column, span)
            d_logits.index_put_((row, index), d_target.where(here, 0), accumulate=True)
            d_logits = d_logits.to(inputs.dtype)
            if d_weight is None:
                d_inputs[:, span] = d_logits
            else:
                d_inputs += d_logits @ weight[span]
                torch.mm(d_logits.t(), inputs, out=d_weight[span])
        return d_inputs.to(inputs.dtype), d_weight, None, None, None, None


def _tiles(
    inputs: Tensor, weight: Tensor | None, real: int, temperature: float
) -> Iterator[tuple[slice, Tensor]]:
    """Tempered float32 logits, a run of the vocabulary at a time, free to be overwritten."""
    width = max(TILE_ELEMENTS[inputs.device.type] // max(len(inputs), 1), 1)
    if width > 64:
        width -= width % 64
    for start in range(0, real, width):
        span = slice(start, min(start + width, real))
        if weight is None:
            logits = inputs[:, span].to(torch.float32, copy=True)
        else:
            logits = (inputs @ weight[span].t()).float()
        yield span, logits if temperature == 1 else logits.div_(temperature)


def _locate(column: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """Whether each column is in the tile, and an index that is valid either way."""
    index = column.clamp(span.start, span.stop - 1)
    return index == column, index - span.start
