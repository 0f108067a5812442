"""Tell an update's micro-batches which preference pair each of their tokens belongs to."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatron_rl.algorithms.preferences import record_log_ratios
from megatron_rl.algorithms.shard import Pairs
from megatron_rl.batching.pairs import COUNTS_PAIR_COLUMN
from megatron_rl.model.distributed.gpt import TreeGPTModel
from megatron_rl.model.distributed.network import Network
from megatron_rl.model.microbatch import MicroBatch
from megatron_rl.parallel.world import local_device


def link_pairs(batches: Sequence[MicroBatch], groups: int) -> None:
    """Give the micro-batches of one update a common, empty table of their responses' log-ratios.

    Args:
        batches: This rank's micro-batches, as `plan_pairs` packed them.
        groups: The number of groups in the whole step.
    """
    log_ratios = torch.zeros(groups, 2, dtype=torch.float64, device=local_device())
    for batch in batches:
        counts_pair = batch.columns[COUNTS_PAIR_COLUMN] > 0
        pairs = Pairs(batch.group, batch.columns["advantages"], counts_pair, log_ratios)
        batch.shard = replace(batch.shard, pairs=pairs)


def score_in_advance(policy: Network, batches: Sequence[MicroBatch], temperature: float) -> None:
    """Run forward passes that enter these micro-batches' responses in the table of log-ratios.

    A split pair's first response needs that of its second for its backward pass. This is a
    collective. Call it after `link_pairs`, once the micro-batches have the reference's logprobs.
    """

    def record(stage: TreeGPTModel, hidden: Tensor, batch: MicroBatch) -> None:
        logprobs = stage.scores(hidden, batch, temperature).logprobs
        record_log_ratios(logprobs, batch.columns["ref_logprobs"], batch.shard)

    policy.predict(batches, record)
