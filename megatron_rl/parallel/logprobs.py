"""Logprobs and entropy from a vocabulary that is split over ranks, without the full logits.

Each rank reduces its slice of the vocabulary, a tile at a time, to a log-sum-exp and an
entropy per position, and picks out the logits that are asked for. Slices merge by the same rule
as tiles. Backward recomputes the tiles.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.parallel.accumulation import add_product
from megatron_rl.runtime.fusion import empty_gradient, fused, is_fusing

# Logits alive at once: a GPU wants large products, a CPU wants them to stay in its cache.
TILE_ELEMENTS = {"cuda": 2**26, "cpu": 2**19}
# A fused kernel is compiled for one width of tile, and keeps no float32 copy of the tile.
FUSED_TILE_WIDTH = 8192
# The log-sum-exp of no logits. Finite, so that its weight of 0 gives 0 and not NaN.
EMPTY = -1e30


class Targets:
    """Tokens to score, of which several may share a row, and the logits that this takes."""

    def __init__(
        self,
        row: np.ndarray,
        token: np.ndarray,
        device: torch.device,
        sampling_mask: SamplingMask | None = None,
    ) -> None:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device)

        mask = sampling_mask or SamplingMask.unrestricted(0)
        owners, rows = mask.owners(), int(row.max(initial=0)) + 1
        wanted = np.concatenate([token, mask.ids], dtype=np.int64) * rows
        wanted += np.concatenate([row, row[owners]])
        # Each logit is picked once, and those of a tile lie together.
        distinct, pick = np.unique(wanted, return_inverse=True)
        self.pick_token_on_host, pick_row = np.divmod(distinct, rows)
        self.pick_token, self.pick_row = on_device(self.pick_token_on_host), on_device(pick_row)

        self.row = on_device(row)
        self.sampled, self.allowed = on_device(pick).split([len(token), len(owners)])
        """Indices into the picks: of each target, and of each id in the sampling mask."""
        self.allowed_owner = on_device(owners)
        self.is_restricted = None if sampling_mask is None else on_device(mask.sizes > 0)


class Scores(NamedTuple):
    """Each is [targets]."""

    logprobs: Tensor
    entropy: Tensor
    as_sampled: Tensor
    """The logprobs among the ids of the sampling mask. With no mask, `logprobs`."""


def vocab_parallel_scores(
    inputs: Tensor,
    weight: Tensor | None,
    targets: Targets,
    vocab_size: int,
    temperature: float,
    accumulates_in_place: bool = False,
) -> Scores:
    """Score targets under softmax(inputs @ weight.T / temperature), alike on every TP rank.

    `inputs` is [rows, hidden] and `weight` this rank's [vocabulary / TP, hidden]. With no
    weight, `inputs` is this rank's logits. Ids from `vocab_size` up are padding. A rank may
    take its loss from any subset of the results. With `accumulates_in_place`, the weight's
    gradient goes straight into the buffer of Megatron's DDP, if the weight has one.
    """
    width = inputs.shape[1] if weight is None else len(weight)
    first = parallel_state.get_tensor_model_parallel_rank() * width
    ids = range(first, max(min(first + width, vocab_size), first))
    main_grad = getattr(weight, "main_grad", None) if accumulates_in_place else None
    log_sum, entropy, picked = _SliceStatistics.apply(
        inputs, weight, targets, ids, temperature, main_grad
    )
    local = [log_sum, entropy, picked[targets.sampled]]
    if targets.is_restricted is not None:
        local.append(_log_sums_of_sets(picked, targets))

    # The backward of this gather sums over TP. It must: each rank holds the loss of its own
    # tokens only, and every slice of the vocabulary needs the gradient of all of them.
    slices = tensor_parallel.gather_from_sequence_parallel_region(
        torch.cat(local)[None], tensor_parallel_output_grad=True
    )
    log_sums, entropies, logits, *of_sets = slices.split([len(part) for part in local], dim=1)
    log_sum, entropy = _merge(log_sums, entropies)
    logit = logits.amax(dim=0)  # all slices but one hold EMPTY
    logprobs = as_sampled = logit - log_sum[targets.row]
    if targets.is_restricted is not None:
        as_sampled = torch.where(targets.is_restricted, logit - of_sets[0].logsumexp(0), logprobs)
    return Scores(logprobs, entropy[targets.row], as_sampled)


def _merge(log_sums: Tensor, entropies: Tensor) -> tuple[Tensor, Tensor]:
    """From [parts, rows] of a vocabulary to [rows] for the whole."""
    log_share = log_sums.log_softmax(dim=0)
    return log_sums.logsumexp(dim=0), _part_of_entropy(entropies, log_share).sum(dim=0)


def _part_of_entropy(own_entropy: Tensor, log_share: Tensor) -> Tensor:
    """Return what a part of the vocabulary, with this share of the probability, adds to it."""
    return log_share.exp() * (own_entropy - log_share)


def _log_sums_of_sets(picked: Tensor, targets: Targets) -> Tensor:
    """[targets]: the log-sum-exp over this slice's part of each target's sampling mask."""
    logits, owner = picked.index_select(0, targets.allowed), targets.allowed_owner
    top = picked.new_full(targets.row.shape, EMPTY)
    top.scatter_reduce_(0, owner, logits.detach(), "amax")
    # In float64, since thousands of terms are added one after another.
    terms = (logits - top[owner]).exp().double()
    total = terms.new_zeros(top.shape).index_add(0, owner, terms)
    return top + total.where(total > 0, 1).log().float()


class _SliceStatistics(torch.autograd.Function):
    """The slice's log-sum-exp and entropy per row, and each pick's logit, or else EMPTY."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor | None,
        targets: Targets,
        ids: range,
        temperature: float,
        main_grad: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_sum = inputs.new_full((len(inputs),), EMPTY, dtype=torch.float64)
        entropy = torch.zeros_like(log_sum)
        picked = inputs.new_full(targets.pick_row.shape, EMPTY, dtype=torch.float32)
        for tile in _tiles(inputs, weight, targets, ids):
            picked[tile.picks] = tile.logits[tile.places]
            log_sum, entropy = _with_tile(tile.logits, log_sum, entropy, temperature)
        log_sum, entropy = log_sum.float(), entropy.float()
        picked = torch.where(picked == EMPTY, EMPTY, picked / temperature)
        ctx.save_for_backward(inputs, weight, log_sum, entropy, picked)
        ctx.targets, ctx.ids, ctx.temperature = targets, ids, temperature
        ctx.main_grad = main_grad
        return log_sum, entropy, picked

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, log_sum, entropy, picked = ctx.saved_tensors
        d_log_sum, d_entropy, d_picked = (gradient / ctx.temperature for gradient in gradients)
        d_inputs = torch.zeros_like(inputs, dtype=None if weight is None else torch.float32)
        d_weight = None
        if ctx.main_grad is not None:
            d_weight = empty_gradient(weight)
        elif ctx.needs_input_grad[1]:
            d_weight = torch.empty_like(weight)
            d_weight[len(ctx.ids) :] = 0  # the tiles write every other row
        # d log_sum / d logit = p, and d entropy / d logit = -p (log p + entropy).
        offset, slope = d_log_sum - d_entropy * entropy, -d_entropy
        # A pick's two parts nearly cancel if it is likely, so they are added before any rounding.
        row = ctx.targets.pick_row
        log_p = picked - log_sum[row]
        d_picks = (d_picked + (offset[row] + slope[row] * log_p) * log_p.exp()).to(inputs.dtype)
        for tile in _tiles(inputs, weight, ctx.targets, ctx.ids):
            d_logits = _tile_gradient(tile.logits, log_sum, offset, slope, ctx.temperature)
            d_logits[tile.places] = d_picks[tile.picks]
            if weight is None:
                d_inputs[:, tile.columns] = d_logits
            else:
                add_product(d_inputs, d_logits, weight[tile.columns])
            if ctx.main_grad is not None:
                add_product(ctx.main_grad[tile.columns], d_logits.t(), inputs)
            elif d_weight is not None:
                torch.mm(d_logits.t(), inputs, out=d_weight[tile.columns])
        return d_inputs.to(inputs.dtype), d_weight, None, None, None, None


class _Tile(NamedTuple):
    columns: slice
    """Of this rank's slice of the vocabulary."""
    logits: Tensor
    """[rows, columns], not tempered, and free to be overwritten."""
    picks: slice
    places: tuple[Tensor, Tensor]
    """Those picks' rows and columns within `logits`."""


def _tiles(inputs: Tensor, weight: Tensor | None, targets: Targets, ids: range) -> Iterator[_Tile]:
    width = _tile_width(inputs)
    for start in range(0, len(ids), width):
        columns = slice(start, min(start + width, len(ids)))
        logits = inputs[:, columns].clone() if weight is None else inputs @ weight[columns].t()
        own = ids[columns]
        picks = slice(*targets.pick_token_on_host.searchsorted([own.start, own.stop]).tolist())
        places = targets.pick_row[picks], targets.pick_token[picks] - own.start
        yield _Tile(columns, logits, picks, places)


def _tile_width(inputs: Tensor) -> int:
    if is_fusing():
        return FUSED_TILE_WIDTH
    width = max(TILE_ELEMENTS[inputs.device.type] // max(len(inputs), 1), 1)
    return width - width % 64 if width > 64 else width


@fused(token_arguments=3)
def _with_tile(
    logits: Tensor, log_sum: Tensor, entropy: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp and entropy so far, with these logits too."""
    logits = _tempered(logits, temperature)
    top = logits.amax(dim=1)
    exp = logits.sub_(top[:, None]).exp()
    total = exp.sum(dim=1)
    tile_entropy = total.log() - exp.mul_(logits).sum(dim=1) / total
    # This is `_merge` for two parts, without the stacking that would split the fused kernel.
    tile_log_sum = top.double() + total.log()
    merged = torch.logaddexp(log_sum, tile_log_sum)
    earlier_part = _part_of_entropy(entropy, log_sum - merged)
    return merged, earlier_part + _part_of_entropy(tile_entropy, tile_log_sum - merged)


@fused(token_arguments=4)
def _tile_gradient(
    logits: Tensor, log_sum: Tensor, offset: Tensor, slope: Tensor, temperature: float
) -> Tensor:
    log_p = _tempered(logits, temperature).sub_(log_sum[:, None])
    gradient = torch.addcmul(offset[:, None], slope[:, None], log_p).mul_(log_p.exp_())
    return gradient.to(logits.dtype)


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    """Return float32 logits that may be overwritten. A compiled kernel never stores its copy."""
    logits = logits.to(torch.float32, copy=torch.compiler.is_compiling())
    return logits if temperature == 1 else logits.div_(temperature)
