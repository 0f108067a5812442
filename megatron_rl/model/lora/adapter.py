"""LoRA: which of Hugging Face's matrices get a `W + scale B A`, and the table of those factors."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from megatron_rl.config.training import LoraConfig
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.shapes import GATE_UP_DOWN
from megatron_rl.model.weights import Block, Named, Run, Weight
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.seeds import Seeds

ALL_LINEAR = "all-linear"
GATE_UP = "gate_up_proj"
"""An expert's gate and up as one matrix with one A, which is how a stack of experts has them."""
_MIXER = r"\.self_attn\.[qkvo]_proj$|\.linear_attn\."
_MLP = r"\.mlp\.(gate|up|down)_proj$"


class Pair(NamedTuple):
    """One A and one B."""

    module: str
    covers: tuple[str, ...]
    """The modules of our table whose rows B has: itself, or an expert's gate and up."""
    rank: int
    scale: float


class Adapted(NamedTuple):
    """The factors for one of Megatron's matrices, which may join several of Hugging Face's."""

    base: Weight
    pairs: list[Pair]
    a: Weight
    """Each pair's A, one below another."""
    b: Weight
    """With the rows of `base`. Those that no pair covers stay 0."""


@dataclass(frozen=True)
class Lora:
    """An adapter's shape."""

    modules: Mapping[str, Sequence[Any]]
    """The rank and the scale of each. `experts.*` stands for all of a layer's."""
    peft_config: Mapping[str, Any]
    prefixes: Sequence[str]
    """What PEFT's names of tensors have in place of our `model.`."""

    @classmethod
    def fresh(cls, settings: LoraConfig, model: Architecture, base: str) -> Self:
        spellings = _spellings(model)
        chosen = _targeted(settings.targets, spellings, model)
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": settings.rank,
            "lora_alpha": settings.alpha,
            **_as_pefts_targets(chosen, spellings, model),
        }
        modules = dict.fromkeys(chosen, (settings.rank, settings.alpha / settings.rank))
        return cls(modules, config, _pefts_prefixes(model))

    def for_servers(self, model: Architecture) -> Self | None:
        """In the plainest words, or None if it is not plain: servers skip what they do not know."""
        (rank, scale), *others = set(map(tuple, self.modules.values()))
        is_plain = re.compile(_MIXER if model.experts else f"{_MIXER}|{_MLP}").search
        if others or not all(map(is_plain, self.modules)):
            return None
        ends = sorted(set(map(_end, self.modules)))
        config = {
            "peft_type": "LORA",
            "r": rank,
            "lora_alpha": scale * rank,
            "target_modules": ends,
        }
        return replace(
            self, peft_config=config | {"bias": "none"}, prefixes=_pefts_prefixes(model)[:1]
        )

    def table(self, model: Architecture) -> list[Adapted]:
        pairs = ((weight, self._pairs(weight)) for weight in _matrices(model))
        return [_adapted(weight, own) for weight, own in pairs if own]

    def parameter_count(self, model: Architecture) -> int:
        return sum(
            pair.rank * (base.columns[0] + sum(base.parts[f"{p}.weight"] for p in pair.covers))
            for base, pairs, *_ in self.table(model)
            for pair in pairs
        )

    def _pairs(self, weight: Weight) -> list[Pair]:
        parts = modules_of(weight)
        candidates: dict[str, tuple[str, ...]] = {part: (part,) for part in parts}
        if weight.is_expert and len(parts) == 2:
            candidates[f"{parts[0].rpartition('.')[0]}.{GATE_UP}"] = tuple(parts)
        return [
            Pair(module, covers, *self.modules[for_all_experts(module)])
            for module, covers in candidates.items()
            if for_all_experts(module) in self.modules
        ]


@dataclass(frozen=True)
class Adapter:
    """One to start from."""

    lora: Lora
    factor: Callable[[str, Sequence[int]], Tensor]
    """A tensor of the table by its name, given its shape."""
    is_fresh: bool = False
    """Each B is 0."""

    @classmethod
    def fresh(cls, lora: Lora, seed: int) -> Self:
        """A is drawn as PEFT draws it, from a seed of its own, so no layout changes it."""

        def factor(name: str, shape: Sequence[int]) -> Tensor:
            if name.endswith(".lora_B"):
                return torch.zeros(shape)
            generator = torch.Generator().manual_seed(Seeds(seed).of(name))
            return (2 * torch.rand(shape, generator=generator) - 1) * shape[1] ** -0.5

        return cls(lora, factor, is_fresh=True)

    def read(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            weight = block.weight
            whole = {n: self.factor(n, (rows, *weight.columns)) for n, rows in weight.parts.items()}
            for name, region, view in block.pieces():
                view.copy_(whole[name][region])

    def factors(self, model: Architecture) -> dict[str, Tensor]:
        return {
            name: self.factor(name, (rows, *weight.columns))
            for weight in factor_weights(self.lora.table(model))
            for name, rows in weight.parts.items()
        }


def factor_weights(table: Iterable[Adapted]) -> list[Weight]:
    """Each A and B as a weight of its own, in the order that checkpoints hold them."""
    return [weight for adapted in table for weight in (adapted.a, adapted.b)]


def merged(base: Named, table: Iterable[Adapted], factors: Mapping[str, Tensor]) -> Named:
    """Each sum is taken in float32, and rounded once."""
    pairs = {f"{part}.weight": (p, part) for each in table for p in each.pairs for part in p.covers}
    for name, tensor in base:
        if name in pairs:
            pair, part = pairs[name]
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            a, b = factors[f"{pair.module}.lora_A"], factors[f"{part}.lora_B"][:, : pair.rank]
            delta = b.to(tensor.device, dtype) @ a.to(tensor.device, dtype)
            tensor = delta.mul_(pair.scale).add_(tensor).to(tensor.dtype)
        yield name, tensor


def for_all_experts(module: str) -> str:
    """A module's name with `*` for its expert's number, as `Lora.modules` has it."""
    return re.sub(r"\.experts\.\d+\.", ".experts.*.", module)


def modules_of(weight: Weight) -> list[str]:
    """The names of the Hugging Face linear layers that one of Megatron's matrices joins."""
    return [name.removesuffix(".weight") for name in weight.parts]


def _matrices(model: Architecture) -> Iterator[Weight]:
    return (weight for layer in model.layer_weights for weight in layer if len(weight.columns) == 1)


def _adapted(base: Weight, pairs: list[Pair]) -> Adapted:
    """Its keys name the layer, since not all layers need have one."""
    key = f"lora.{for_all_experts(modules_of(base)[0]).replace('.*', '')}"
    stacked = slice(-1, None) if base.is_expert else slice(0)
    own = replace(base, index=base.index[stacked], stack=base.stack[stacked])
    a_rows = tuple(Run(f"{pair.module}.lora_A", 0, pair.rank) for pair in pairs)
    b_rows = tuple(r._replace(hf_name=r.hf_name.replace(".weight", ".lora_B")) for r in base.runs)
    widest = max(pair.rank for pair in pairs)
    a = replace(own, key=f"{key}.A", runs=a_rows)
    return Adapted(base, pairs, a, replace(own, key=f"{key}.B", runs=b_rows, columns=(widest,)))


def _spellings(model: Architecture) -> dict[str, list[str]]:
    """Each module that can be a target, with the names that it has had in Transformers."""
    found: dict[str, list[str]] = {}
    storage = model.storage
    for weight in _matrices(model):
        if weight.is_expert and weight.index[-1]:
            continue
        for module in modules_of(weight):
            names = [module]
            if place := storage.in_stack(f"{module}.weight"):
                expert, _, own = module.rpartition(".")
                names += [place.name, f"{expert}.{GATE_UP_DOWN[storage.expert_names.index(own)]}"]
                if storage.stacks_experts and place.parts == 2:
                    module = f"{expert}.{GATE_UP}"
            found.setdefault(for_all_experts(module), []).extend(
                spelling for name in names for spelling in storage.spellings(name)
            )
    return found


def _targeted(
    targets: str | Sequence[str], spellings: Mapping[str, list[str]], model: Architecture
) -> list[str]:
    """As in PEFT, a string is a pattern for whole names, and a list holds the ends of names."""
    if targets == ALL_LINEAR:
        router = model.experts and f".{model.storage.mlp_name}.{model.experts.router_name}"
        return [module for module in spellings if not (router and module.endswith(router))]
    patterns = {targets: targets} if isinstance(targets, str) else {}
    patterns = patterns or {end: rf"(.*\.)?{re.escape(end)}" for end in targets}
    chosen: set[str] = set()
    for target, pattern in patterns.items():
        own = {m for m, names in spellings.items() if any(re.fullmatch(pattern, n) for n in names)}
        if not own:
            ends = sorted({_end(module) for module in spellings})
            close = difflib.get_close_matches(target, ends, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]}?" if close else f"these are: {', '.join(ends)}"
            if isinstance(targets, str):
                hint = f"a string is a pattern for whole names. As for a list of ends, {hint}"
            raise UserError(f"model.lora.targets: no matrix of a layer is `{target}`; {hint}")
        chosen |= own
    gate, up, _ = model.storage.expert_names
    experts = [module for module in chosen if ".experts." in module]
    if sum(_end(each) == gate for each in experts) != sum(_end(each) == up for each in experts):
        raise UserError(
            f"model.lora.targets must have both or neither of the experts' {gate} and {up}, "
            "which PEFT loads as one"
        )
    return [module for module in spellings if module in chosen]


def _as_pefts_targets(
    chosen: Sequence[str], spellings: Mapping[str, list[str]], model: Architecture
) -> dict[str, Any]:
    """By the last part of each name where that picks the same, since servers read only those."""
    ends = {_end(module) for module in chosen}
    is_short = len(chosen) == sum(_end(module) in ends for module in spellings)
    modules, parameters = set(), set()
    for module in chosen:
        name = model.storage.in_memory(module.removeprefix("model.").replace(".*", ""))
        is_router = model.experts and name.endswith(f".mlp.{model.experts.router_name}")
        if model.storage.stacks_experts and (is_router or ".experts." in name):
            name = name[name.index("mlp.") :] if is_short else name
            parameters.add(name + ".weight" * bool(is_router))
        else:
            modules.add(_end(name) if is_short else name)
    fields: dict[str, Any] = {"target_modules": sorted(modules)}
    if parameters:
        fields["target_parameters"] = sorted(parameters)
    if model.storage.prefix != "model.":
        fields["exclude_modules"] = f"({model.storage.untrained}).*"
    return fields


def _pefts_prefixes(model: Architecture) -> list[str]:
    """PEFT loads nothing under another class's names, so an adapter has those of each."""
    return [f"base_model.model.{prefix}" for prefix in model.storage.live_prefixes]


def _end(module: str) -> str:
    return module.rpartition(".")[2]
