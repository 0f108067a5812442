"""From our names of tensors to those in a published folder or a live Transformers model, and back.

Ours are those of a text-only model in which each expert has matrices of its own.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from megatron_rl.model.shapes import GATE_UP_DOWN
from megatron_rl.model.weights import HF_HEAD, Named

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(weight|bias)")
_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_bias)?")
# A model that is saved without its head has no `model.`.
_PREFIXES = ("model.language_model.", "language_model.model.", "model.", "")


class InStack(NamedTuple):
    """Where an expert's tensor lies in the one that stacks a layer's experts."""

    name: str
    expert: int
    part: int
    parts: int
    """2 where gate and up are joined."""


@dataclass(frozen=True)
class Storage:
    """How a family's folders are published."""

    prefix: str = "model."
    head: str = HF_HEAD
    live_prefixes: tuple[str, ...] = ("model.",)
    """What stands for ours in each Transformers class that loads it. PEFT's names are those."""
    untrained: str = "(?!)"
    """Matches the names of the tensors that only pass through: a vision tower, other heads."""
    mlp_name: str = "mlp"
    expert_names: tuple[str, str, str] = GATE_UP_DOWN
    stacks_experts: bool = False
    """As Transformers always does in memory."""
    is_unstacked: bool = False
    """This folder has them one by one all the same, and so will its exports."""
    transposed: bool = False
    """In a stack, each matrix is [inputs, outputs], and gate and up take the outputs in turn."""

    def spellings(self, name: str) -> Iterator[str]:
        """What one of our names may be called by whoever saved it, the published way first."""
        for each in dict.fromkeys([name, self.in_memory(name)]):
            if each == HF_HEAD:
                yield from (self.head, HF_HEAD)
            else:
                rest = each.removeprefix("model.")
                yield from (prefix + rest for prefix in (self.prefix, *_PREFIXES))

    def in_memory(self, name: str) -> str:
        """A live Transformers model calls the MLP `mlp`, whatever its folder does."""
        return name.replace(f".{self.mlp_name}.", ".mlp.")

    def our_name(self, name: str) -> str:
        for prefix in _PREFIXES[:2]:
            name = name.replace(prefix, "model.")
        return name.replace(".mlp.", f".{self.mlp_name}.")

    def in_stack(self, name: str) -> InStack | None:
        if not (found := _EXPERT.fullmatch(name)):
            return None
        place = self.expert_names.index(found[3])
        joined, part, parts = ("down_proj", 0, 1) if place == 2 else ("gate_up_proj", place, 2)
        suffix = "_bias" * (found[4] == "bias")
        return InStack(f"{found[1]}.{joined}{suffix}", int(found[2]), part, parts)

    def shape_in_stack(self, shape: Sequence[int], parts: int) -> list[int]:
        """That of one expert's share of a stack."""
        joined = [parts * shape[0], *shape[1:]]
        return joined[::-1] if self.transposed else joined

    def view(self, expert: Tensor, part: int, parts: int) -> Tensor:
        """Our tensor within one expert's share of a stack."""
        return self.rows(expert.t() if self.transposed else expert, part, parts)

    def rows(self, joined: Tensor, part: int, parts: int) -> Tensor:
        return joined[part::parts] if self.transposed else joined.chunk(parts)[part]

    def views(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A live Transformers model's tensors under our names."""
        views = {}
        for name, tensor in state.items():
            if not (stack := _STACK.fullmatch(name := self.our_name(name))):
                views[name] = tensor
                continue
            parts = self.expert_names[2:] if stack[2] == "down_proj" else self.expert_names[:2]
            kind = "bias" if stack[3] else "weight"
            for number, expert in enumerate(tensor.contiguous()):
                for part, own in enumerate(parts):
                    views[f"{stack[1]}.{number}.{own}.{kind}"] = self.view(expert, part, len(parts))
        return views

    def published(self, tensors: Named, experts: int) -> Named:
        """Ours, in the order of the table, as a folder or a server expects them."""
        stacks: dict[str, Tensor] = {}
        for name, tensor in tensors:
            if self.stacks_experts and not self.is_unstacked and (place := self.in_stack(name)):
                name, expert, part, parts = place
                if name not in stacks:
                    shape = self.shape_in_stack(tensor.shape, parts)
                    stacks[name] = tensor.new_empty(experts, *shape)
                self.view(stacks[name][expert], part, parts).copy_(tensor)
                if (expert + 1, part + 1) != (experts, parts):
                    continue
                tensor = stacks.pop(name)
            yield next(self.spellings(name)), tensor
