"""Attention over a prefix tree, in memory that grows linearly with the tree's size.

The tree's positions are in depth-first order, and each attends to itself and its ancestors. A GPU
runs FlexAttention, and a CPU works on one block of queries at a time.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from megatron_rl.data.pack import GPU_BLOCK
from megatron_rl.model.ops.cpu_attention import QueryBlock, blockwise_attention
from megatron_rl.runtime.fusion import RECOMPILE_LIMIT

CPU_BLOCK = 128
MAX_CACHED_MASK_SIZE = 8192
MIN_FLEX_HEAD_WIDTH = 16
FLASH_WIDTHS = range(8, 257, 8)


@dataclass
class TreeMask:
    """The attention mask of a prefix tree, from this rank's queries to all of the tree's keys.

    Query q may attend to key k exactly when `k <= q < subtree_end[k]`. In a bidirectional image, q
    also attends to the keys after it, up to `last_visible[q]`.
    """

    queries: range
    """`queries` holds the tree positions of this context-parallel rank's queries."""
    depth: Tensor
    """`depth` is [tree positions]: each token's index within its sequence."""
    subtree_end: Tensor
    """`subtree_end` is [tree positions]: the position after each token's last descendant."""
    is_one_sequence: bool = False
    """`is_one_sequence` says that this rank has all queries of one unbranched, padded sequence."""
    last_visible: Tensor | None = None
    """`last_visible` is [tree positions], and is set only if the tree has a bidirectional image."""
    _block_masks: dict[int | None, BlockMask] = field(default_factory=dict)
    _cpu_blocks: dict[int | None, list[QueryBlock]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # FlexAttention would be compiled again for a range that starts after another trunk.
        self._query_step = self.queries.step
        self._first_query = self.depth.new_full((), self.queries.start)

    def allows(self, query: Tensor, key: Tensor, window: int | None) -> Tensor:
        """Return whether each query may attend to each key, broadcasting the two index tensors.

        Args:
            query: Indices into this rank's queries.
            key: Positions in the tree.
            window: The size of the sliding window in tokens, or None for no window.
        """
        position = self._first_query + query * self._query_step
        allowed = (key <= self._last_key(position)) & (position < self.subtree_end[key])
        if window is not None:
            allowed = allowed & (self.depth[position] - self.depth[key] < window)
        return allowed

    def block_mask(self, window: int | None) -> BlockMask:
        """Return FlexAttention's block mask for a sliding window of this size, or for none.

        It is computed from each block's minimum and maximum, so no [queries, keys] tensor is ever
        built. The result is cached for the other layers.
        """
        if window not in self._block_masks:
            device = self.depth.device
            queries = self.queries
            position = torch.arange(queries.start, queries.stop, queries.step, device=device)
            first, last = (bound[:, None] for bound in _block_bounds(position))
            first_key, last_key = _block_bounds(torch.arange(len(self.depth), device=device))
            earliest_end, latest_end = _block_bounds(self.subtree_end)
            furthest = _block_bounds(self._last_key(position))[1][:, None]
            any_allowed = (first_key <= furthest) & (first < latest_end)
            all_allowed = (last_key <= first) & (last < earliest_end)
            if window is not None:
                shallow, deep = (bound[:, None] for bound in _block_bounds(self.depth[position]))
                shallow_key, deep_key = _block_bounds(self.depth)
                any_allowed &= shallow - deep_key < window
                all_allowed &= deep - shallow_key < window
            self._block_masks[window] = block_mask_of(
                any_allowed, all_allowed, lambda _, __, query, key: self.allows(query, key, window)
            )
        return self._block_masks[window]

    def cpu_blocks(self, window: int | None) -> Iterable[QueryBlock]:
        """Return the blocks of queries for CPU attention, each with its keys and additive mask.

        A small tree's blocks are cached for all layers. A large tree's are made lazily on each
        call, because keeping them would take quadratic memory.
        """
        blocks = (self._block(start, window) for start in range(0, len(self.queries), CPU_BLOCK))
        if len(self.depth) > MAX_CACHED_MASK_SIZE:
            return blocks
        if window not in self._cpu_blocks:
            self._cpu_blocks[window] = list(blocks)
        return self._cpu_blocks[window]

    def _last_key(self, position: Any) -> Any:
        return position if self.last_visible is None else self.last_visible[position]

    def _block(self, start: int, window: int | None) -> QueryBlock:
        rows = slice(start, start + CPU_BLOCK)
        positions = self.queries[rows]
        end = int(self._last_key(positions[-1])) + 1
        for_any = self.subtree_end[:end] > positions[0]
        for_all = (self.subtree_end[:end] > positions[-1]) & (torch.arange(end) <= positions[0])
        if window is not None:
            shallow, deep = self.depth[positions.start : positions.stop : positions.step].aminmax()
            for_any &= shallow - self.depth[:end] < window
            for_all &= deep - self.depth[:end] < window
        masked = (for_any & ~for_all).nonzero()[:, 0]
        allowed = self.allows(torch.arange(start, start + len(positions))[:, None], masked, window)
        keys = torch.cat([for_all.nonzero()[:, 0], masked])
        return QueryBlock(rows, keys, torch.where(allowed, 0.0, -torch.inf)[:, None])


def _block_bounds(values: Tensor) -> tuple[Tensor, Tensor]:
    return values.view(-1, GPU_BLOCK).aminmax(dim=1)


def block_mask_of(any_allowed: Tensor, all_allowed: Tensor, allows: Any) -> BlockMask:
    """Return FlexAttention's block mask.

    Args:
        any_allowed: [query blocks, key blocks]: whether a query of the block may see a key of it.
        all_allowed: [query blocks, key blocks]: whether all of them may see all.
        allows: FlexAttention's `mask_mod`, which decides within the other blocks.
    """
    return BlockMask.from_kv_blocks(
        *_block_lists(any_allowed & ~all_allowed),
        *_block_lists(all_allowed),
        BLOCK_SIZE=GPU_BLOCK,
        mask_mod=allows,
    )


def _block_lists(active: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each block of queries, the number and the indices of its active key blocks."""
    flags = active[None, None].to(torch.int32)
    order = flags.argsort(dim=-1, descending=True, stable=True)
    return flags.sum(dim=-1, dtype=torch.int32), order.to(torch.int32)


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: TreeMask,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute grouped-query attention over a prefix tree, with the best kernel for the device.

    Args:
        query: [this rank's queries, heads, key width].
        key: [tree positions, KV heads, key width].
        value: [tree positions, KV heads, value width].
        mask: The tree's shape.
        window: The size of the sliding window in tokens, or None for no window.
        scale: The factor on the logits.
        sinks: [heads]: an extra logit for each head, which joins its softmax but has no value.

    Returns:
        [this rank's queries, heads, value width].
    """
    if query.is_cpu:
        blocks = functools.partial(mask.cpu_blocks, window)
        return blockwise_attention(query, key, value, blocks, scale, sinks)
    if mask.is_one_sequence and window is None and sinks is None and _suits_flash(query, value):
        return _causal_attention(query, key, value, scale)
    return flex_tree_attention(query, key, value, mask, window, scale, sinks)


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    """Return whether torch has a causal kernel for these heads that keeps no matrix of scores."""
    width = query.shape[-1]
    return width == value.shape[-1] and query.dtype == torch.bfloat16 and width in FLASH_WIDTHS


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend with cuDNN's kernel or FlashAttention's, whichever torch prefers on this device.

    Their backward passes make five matrix products where FlexAttention's makes seven. A sample
    that is long enough to fill a micro-batch spends much of its time in them. The padding sees
    the sequence, which does no harm since nothing reads the padding's outputs.
    """
    query, key, value = (_heads_first(heads.contiguous()) for heads in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scale, enable_gqa=True
    )
    return _tokens_first(output)


def flex_tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: TreeMask,
    window: int | None,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute `tree_attention`, with the same arguments and result, by compiled FlexAttention."""
    return flex_masked_attention(query, key, value, mask.block_mask(window), scale, sinks)


def flex_masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: BlockMask,
    scale: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend by compiled FlexAttention under any mask. The tensors are [tokens, heads, width]."""
    # The output takes the query's layout, so the next product needs no copy of it.
    inputs = (
        _pad_heads(heads, MIN_FLEX_HEAD_WIDTH).contiguous().unflatten(1, (key.shape[1], -1))
        for heads in (query, key, value)
    )
    # Past its recompile limit, torch stops compiling. The limit is set on every call because it is
    # thread-local, and activation recomputation runs on autograd's thread.
    with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
        output = _compiled_flex_attention()(*inputs, blocks, scale, sinks)
    return output[..., : value.shape[-1]]


def _flex_attention(
    query: Tensor, key: Tensor, value: Tensor, blocks: BlockMask, scale: float, sinks: Tensor | None
) -> Tensor:
    """Map tensors of [tokens, KV heads, heads per KV head or 1, d] to [tokens, heads, d].

    They are transposed within the graph, or torch would copy their gradients into another layout.
    """
    # The query heads that share a KV head become a batch, in which each has its own view of that
    # head. With `enable_gqa`, one thread block would sum a key's gradient over all those heads. For
    # a shared prompt, whose keys every query sees, the rest of the GPU would then wait for it.
    key, value = (heads.expand(-1, -1, query.shape[2], -1) for heads in (key, value))
    query, key, value = (heads.transpose(0, 2) for heads in (query, key, value))
    # Every length is a multiple of the block size, which a dynamic-shape kernel cannot infer.
    options: Any = {"IS_DIVISIBLE": True}
    output, extras = flex_attention(
        query,
        key,
        value,
        block_mask=blocks,
        scale=scale,
        return_aux=AuxRequest(lse=sinks is not None),
        kernel_options=options,
    )
    output = output.transpose(0, 2).flatten(1, 2)
    if sinks is None or extras.lse is None:
        return output
    # A sink's logit enlarges the softmax's denominator, which scales the output by this share.
    share = (extras.lse.transpose(0, 2).flatten(1, 2) - sinks).sigmoid()
    return output * share[..., None].to(output.dtype)


def _pad_heads(heads: Tensor, width: int) -> Tensor:
    return heads if heads.shape[-1] >= width else F.pad(heads, (0, width - heads.shape[-1]))


@functools.cache
def _compiled_flex_attention() -> Any:
    return torch.compile(_flex_attention, fullgraph=True)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1)
