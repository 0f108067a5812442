"""One rank's view of a pack, on its device."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.data.pack import Pack
from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.model.ops.attention import TreeMask
from megatron_rl.model.ops.segments import Segments
from megatron_rl.parallel.logprobs import Targets
from megatron_rl.parallel.sharding import owned_span, sequence_shard
from megatron_rl.parallel.world import local_device


class MicroBatch:
    """Every index is worked out here, on the host, so that the training loop never waits for one.

    Context-parallel ranks take the positions in turn, which balances attention on any tree.
    """

    def __init__(self, pack: Pack, end_ids: Sequence[int] = ()) -> None:
        """`end_ids` are the tokens that count as the same end of a response, in distillation."""
        tree = pack.tree()
        ranks = parallel_state.get_context_parallel_world_size()
        rank = parallel_state.get_context_parallel_rank()
        self.size, self._tree_depth = pack.size, tree.depth
        self.tokens = _to_device(tree.tokens[rank::ranks])
        self.depth = _to_device(tree.depth[rank::ranks])
        span = owned_span(pack.size // ranks)
        self.shard_positions = np.arange(rank, pack.size, ranks)[span]
        self.padding = _to_device(self.shard_positions[None] >= pack.filled)
        """[1, this rank's sequence shard], for the MoE routers."""
        self.routes = None
        """[that shard, MoE layers, choices], if they are replayed."""
        if pack.routes is not None:
            self.routes = _to_device(pack.routes.take(self.shard_positions, axis=0, mode="clip"))
            self.sharers = _to_device(tree.samples_through()[self.shard_positions])
        self.layer_metrics: dict[int, MetricSums] = {}
        """What each layer found in its latest pass."""
        self.rotations: dict[Any, tuple[Tensor, Tensor]] | None = None
        """RoPE's cosines and sines, which the layers share while a forward pass lasts."""
        is_unbranched = np.array_equal(tree.depth[: pack.filled], np.arange(pack.filled))
        self.mask = TreeMask(
            range(rank, pack.size, ranks),
            _to_device(tree.depth),
            _to_device(tree.subtree_end),
            is_one_sequence=is_unbranched and ranks == 1,
        )
        roots = np.append(np.flatnonzero(tree.depth == 0), pack.size).astype(np.int32)
        self.root_starts, self.longest_root = _to_device(roots), int(np.diff(roots).max())

        # The TP ranks score this CP rank's targets together, and each then keeps its own.
        scored = np.flatnonzero(tree.target_position % ranks == rank)
        position = tree.target_position[scored] // ranks
        positions, row = np.unique(position, return_inverse=True)
        self.scored_positions = _to_device(positions)
        is_scored = np.isin(np.arange(pack.size // ranks), positions)
        shards = parallel_state.get_tensor_model_parallel_world_size()
        by_shard = _true_first(is_scored.reshape(shards, -1))
        self.scored_in_all = _to_device(_true_first(is_scored[None])[0])
        self.scored_in_shard = _to_device(by_shard[parallel_state.get_tensor_model_parallel_rank()])
        """The rows that the last layer must finish, without SP and with it."""
        mask = None if pack.sampling_mask is None else pack.sampling_mask.at(scored)
        token = tree.target_token[scored]
        # Where a target is an end token, all the end tokens are scored, as further targets.
        ends = np.flatnonzero(np.isin(token, end_ids))
        further = np.tile(np.array(end_ids, np.int64), len(ends))
        self.ends = _to_device(ends)
        """Indices into `targets`, of those that are end tokens."""
        alternatives = len(token) + np.arange(len(further)).reshape(len(ends), len(end_ids))
        self.end_alternatives = _to_device(alternatives)
        """[ends, end tokens]: indices into `targets`, of every end token in the same place."""
        if mask is not None:
            mask = SamplingMask.joined([mask, SamplingMask.unrestricted(len(further))])
        row = np.concatenate([row, row[ends].repeat(len(end_ids))])
        self.targets = Targets(row, np.concatenate([token, further]), local_device(), mask)
        owned = np.flatnonzero((span.start <= position) & (position < span.stop))
        self.owned = _to_device(owned)
        """Indices into `targets`."""
        self.owned_in_pack = scored[owned]
        """Indices into the pack's targets."""

        own_samples = tree.target_sample[self.owned_in_pack]
        first_target = np.cumsum(pack.target_counts) - pack.target_counts
        self.traced = np.flatnonzero(pack.trace_slots[own_samples] >= 0)
        """Which owned targets the report shows. `trace_slots` is where each goes."""
        self.trace_slots = (self.owned_in_pack + (pack.trace_slots - first_target)[own_samples])[
            self.traced
        ]

        sample = _to_device(own_samples)
        shard = sequence_shard(torch.ones_like(sample, dtype=torch.bool), sample, len(pack.lengths))
        self.shard = replace(shard, all_trainable=True)
        self.group = _to_device(pack.groups[own_samples])
        """Each owned target's, numbered within the step."""
        self.columns: dict[str, Tensor] = {}
        """Values for each owned target."""
        self.add_columns(pack.columns())

    @functools.cached_property
    def segments(self) -> Segments:
        """Of the whole tree. Only recurrent layers ask."""
        return Segments(self._tree_depth, local_device())

    def add_columns(self, per_target: dict[str, np.ndarray]) -> None:
        for name, values in per_target.items():
            self.columns[name] = _to_device(values[self.owned_in_pack])


@dataclass
class BatchParams(PackedSeqParams):
    """Carries the micro-batch through Megatron's layers to attention, in recomputation too."""

    batch: Any = None


def _true_first(flags: np.ndarray) -> np.ndarray:
    """Where each row is true. Other places pad the rows, since TP gathers only equal sizes."""
    count = max(flags.sum(axis=1).max(), 2)  # or fused kernels would be compiled again
    return np.argsort(~flags, axis=1, kind="stable")[:, :count]


def _to_device(array: Any) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(local_device())
