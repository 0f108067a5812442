"""`Shortlist`, the k token ids at each position whose logprobs top-k distillation needs."""

import torch
from torch import Tensor

# Adding this to a logit leaves its token with no probability. A far larger number would make
# rounding errors overflow in `exp` if a tile holds nothing but such logits.
REMOVED = -(2.0**15)


class Shortlist:
    """Some token ids for each row of hidden states, which are scored apart from all other ids.

    The loss needs the probability of all unlisted tokens together. Subtracting the listed tokens'
    probabilities from 1 would leave only rounding error once those hold nearly everything. So the
    listed logits are taken out of each tile of the vocabulary, and the tile's log-sum-exp is that
    of the rest. The ids are never read on the host, so nothing here waits for a GPU.

    Args:
        ids: [rows, k] The ids, which are distinct within a row.
        vocab_size: The size of the model's vocabulary. A teacher may list ids beyond it.

    Attributes:
        ids: [rows, k] The same ids, as int64.
        exists: [rows, k + 1] Whether each id is in the vocabulary, and then whether the
            vocabulary has any id that the row does not list.
    """

    def __init__(self, ids: Tensor, vocab_size: int) -> None:
        self.ids = ids.long()
        is_known = self.ids < vocab_size
        has_rest = is_known.sum(dim=1, keepdim=True) < vocab_size
        self.exists = torch.cat([is_known, has_rest], dim=1)

    def take_from_tile(self, logits: Tensor, tile_ids: range, listed: Tensor) -> Tensor:
        """Remove the listed logits from a tile in place, and return `listed` with them filled in.

        Args:
            logits: [rows, tile] The logits of the token ids `tile_ids`.
            tile_ids: The tile's range of the vocabulary.
            listed: [rows, k] The listed logits that earlier tiles held.
        """
        columns, is_in_tile = self._columns(tile_ids)
        listed = torch.where(is_in_tile, logits.gather(1, columns), listed)
        self.remove_from_tile(logits, tile_ids)
        return listed

    def remove_from_tile(self, logits: Tensor, tile_ids: range) -> None:
        """Lower the listed ids' logits in a [rows, tile] tile, until they have no probability."""
        self.add_to_tile(logits, tile_ids, logits.new_full((), REMOVED))

    def add_to_tile(self, tile: Tensor, tile_ids: range, values: Tensor) -> None:
        """Add [rows, k] values in place to the listed ids' entries of a [rows, tile] tensor."""
        columns, is_in_tile = self._columns(tile_ids)
        tile.scatter_add_(1, columns, values.where(is_in_tile, 0).to(tile.dtype))

    def restore(self, picked: Tensor, row: Tensor, token: Tensor, listed: Tensor) -> Tensor:
        """Repair logits that were read from the tiles after `take_from_tile` had removed them.

        Args:
            picked: [picks] The logits that were read.
            row: [picks] The row of each.
            token: [picks] The token id of each.
            listed: [rows, k] The listed logits.
        """
        rows = torch.arange(len(self.ids), device=self.ids.device)
        keys, order = (self.ids * len(rows) + rows[:, None]).flatten().sort()
        wanted = token * len(rows) + row
        found = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        restored = listed.flatten().index_select(0, order[found])
        return torch.where(keys[found] == wanted, restored, picked)

    def _columns(self, tile_ids: range) -> tuple[Tensor, Tensor]:
        """Return a column of the tile for each id, and whether the id really is in the tile."""
        offsets = self.ids - tile_ids.start
        columns = offsets % len(tile_ids)
        return columns, columns == offsets
