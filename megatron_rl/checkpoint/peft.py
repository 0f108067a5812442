"""An adapter's folder, as PEFT reads and writes it."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.checkpoint.chat_templates import as_one_template, stored_templates
from megatron_rl.checkpoint.hf import save_tensors
from megatron_rl.checkpoint.peft_config import PeftConfig
from megatron_rl.checkpoint.tensors import StoredTensors
from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import GATE_UP, Adapter, Lora, Pair, for_all_experts
from megatron_rl.model.weights import Named
from megatron_rl.runtime.errors import UserError, read_settings

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
WRAPPER = "base_model.model."
"""What PEFT puts before a module's name in the Transformers model."""
_NAME = re.compile(r"(?P<prefix>.*?)(?P<module>layers\.\d+\..+)\.lora_(?P<factor>[AB])\.weight")


class _Stored(NamedTuple):
    """One A and one B in an adapter's file."""

    pefts_name: str
    """The name that the config's patterns are matched with."""
    a: Tensor
    b: Tensor


def write_adapter(folder: Path, factors: Named, lora: Lora, model: Architecture) -> None:
    """Write our table's factors as a folder that `PeftModel.from_pretrained` loads."""
    tensors = {
        f"{prefix}{name.removeprefix('model.')}.weight": tensor.contiguous().clone()
        for name, tensor in _as_peft_has_them(lora, model, dict(factors))
        for prefix in lora.prefixes
    }
    save_tensors(tensors, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(lora.peft_config, indent=2) + "\n")


def first_adapter(config: Config, model: Architecture, folder: Path | None) -> Adapter | None:
    """`folder` is that of `model.lora.path`."""
    if config.model.lora is None:
        return None
    if folder is not None:
        return read_adapter(folder, model)
    return Adapter.fresh(Lora.fresh(config.model.lora, model, config.model.path), config.seed)


def with_adapters_template(config: Config, hf_assets: Path, folder: Path | None) -> Config:
    """Render chats with the template in the adapter's folder, unless the config gives one.

    An adapter that was trained with another template than its model's is saved with that template.
    """
    template = as_one_template(stored_templates(folder)) if folder else None
    if template is None or template == as_one_template(stored_templates(hf_assets)):
        return config
    variables = {"chat_template": template} | config.data.chat_template_kwargs
    data = config.data.model_copy(update={"chat_template_kwargs": variables})
    return config.model_copy(update={"data": data})


def read_adapter(folder: Path, model: Architecture) -> Adapter:
    """Read an adapter that gives the same logits here as in PEFT, or refuse it with the cause."""
    _require_files(folder)
    fields = read_settings(folder / CONFIG)
    config = PeftConfig.checked(fields, folder / CONFIG)
    prefixes, stored = _by_module(folder, model)
    pairs = dict(_one_by_one(stored, config, model))
    modules = {
        for_all_experts(module): (len(pair.a), config.scale(pair.pefts_name))
        for module, pair in pairs.items()
    }
    lora = Lora(modules, fields, prefixes)
    factors = {}
    for adapted in lora.table(model):
        for pair in adapted.pairs:
            rows = [adapted.base.parts[f"{part}.weight"] for part in pair.covers]
            expected = [[pair.rank, *adapted.base.columns], [sum(rows), pair.rank]]
            if pair.module not in pairs:
                raise UserError(f"{folder} adapts some of a layer's experts, but not {pair.module}")
            name, a, b = pairs.pop(pair.module)
            if (found := [list(a.shape), list(b.shape)]) != expected:
                raise UserError(
                    f"{folder} is an adapter for another model: A and B of {pair.module} have the "
                    f"shapes {found}, and this one needs {expected}"
                )
            _check_against_config(config, folder / CONFIG, name, pair, model)
            factors[f"{pair.module}.lora_A"] = a
            for number, part in enumerate(pair.covers):
                factors[f"{part}.lora_B"] = model.storage.rows(b, number, len(pair.covers))
    if pairs:
        raise UserError(f"{folder} adapts {next(iter(pairs))}, which is no matrix of this model")

    def factor(name: str, shape: Sequence[int]) -> Tensor:
        own = factors.get(name, torch.zeros(shape[0], 0))
        return F.pad(own, (0, shape[1] - own.shape[1]))

    return Adapter(lora, factor)


def _as_peft_has_them(lora: Lora, model: Architecture, factors: Mapping[str, Tensor]) -> Named:
    """For a stack of experts, A is [experts x rank, inputs] and B is [outputs, rank x experts]."""
    named = lora.peft_config.get("target_parameters") or ()
    stacks: dict[str, dict[str, list[Sequence[Tensor]]]] = {}
    for pair in (pair for adapted in lora.table(model) for pair in adapted.pairs):
        own = factors[f"{pair.module}.lora_A"], _joined_b(pair, model, factors)
        expert = re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)", pair.module)
        if expert and any(each.endswith((GATE_UP, "down_proj")) for each in named):
            stacks.setdefault(expert[1], {}).setdefault(expert[2], []).append(own)
        else:
            module = model.storage.in_memory(pair.module) if named else pair.module
            yield from zip((f"{module}.lora_A", f"{module}.lora_B"), own, strict=True)
    for owner, by_matrix in stacks.items():
        for matrix, experts in by_matrix.items():
            # PEFT wraps the experts once for each matrix, and gate and up come first.
            is_inner = matrix == GATE_UP and len(by_matrix) == 2
            module = model.storage.in_memory(owner) + ".base_layer" * is_inner
            yield f"{module}.lora_A", torch.cat([a for a, _ in experts])
            yield f"{module}.lora_B", torch.stack([b for _, b in experts], dim=2).flatten(1)


def _joined_b(pair: Pair, model: Architecture, factors: Mapping[str, Tensor]) -> Tensor:
    parts = [factors[f"{part}.lora_B"][:, : pair.rank] for part in pair.covers]
    joined = torch.cat(parts)
    for number, part in enumerate(parts):
        model.storage.rows(joined, number, len(parts)).copy_(part)
    return joined


def _require_files(folder: Path) -> None:
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).exists():
            pickled = ". Pickled ones are not read" * (folder / "adapter_model.bin").exists()
            raise UserError(f"model.lora.path: {folder} has no {name}{pickled}")


def _check_against_config(
    config: PeftConfig, path: Path, name: str, pair: Pair, model: Architecture
) -> None:
    """PEFT builds an adapter from its config alone, and then skips tensors that have no place."""
    if pair.rank != config.rank(name):
        raise UserError(
            f"{path}: `r` and `rank_pattern` give {name} the rank {config.rank(name)}, and its "
            f"tensors have the rank {pair.rank}"
        )
    is_single_expert = re.search(r"\.experts\.\d+\.", name)
    if is_single_expert and pair.scale != config.lora_alpha / config.r:
        # PEFT joins such experts into stacks, and then gives them another scale.
        raise UserError(
            f"{path}: `use_rslora`, `rank_pattern` and `alpha_pattern` are not supported for "
            f"experts that have a tensor each, such as {name}"
        )
    # PEFT adapts routers and stacks of experts as parameters, whichever field names them.
    is_router = model.experts and name.endswith(f".{model.experts.router_name}")
    is_parameter = is_router or (".experts." in name and not is_single_expert)
    if not is_parameter and (field := config.field_that_leaves_out(name)):
        raise UserError(
            f"{path}: `{field}` leaves out {name}, which has tensors that PEFT would ignore"
        )


def _by_module(folder: Path, model: Architecture) -> tuple[list[str], dict[str, _Stored]]:
    """Return the prefixes of the file's names, and the factors by our name of each module."""
    storage = model.storage
    tensors = StoredTensors([folder / WEIGHTS])
    known_prefixes = [WRAPPER + prefix for prefix in (*storage.live_prefixes, storage.prefix)]
    prefixes = set()
    names: dict[str, str] = {}
    factors: dict[str, dict[str, Tensor]] = {}
    left_out = []
    for name in sorted(tensors.shapes):
        if re.match(storage.untrained, name.removeprefix(WRAPPER)):
            left_out.append(name)
            continue
        found = _NAME.fullmatch(name)
        if not found or len(tensors.shapes[name]) != 2:
            raise UserError(f"{folder} has {name}: only a layer's matrices can have an adapter")
        if found["prefix"] not in known_prefixes:
            raise UserError(
                f"{folder} has {name}, which PEFT would not load into this model: the names must "
                f"begin with {known_prefixes[0]}layers"
            )
        module = storage.our_name(f"model.{found['module']}")
        names[module] = found["prefix"].removeprefix(WRAPPER) + found["module"]
        factors.setdefault(module, {})[found["factor"]] = tensors.whole(name)
        prefixes.add(found["prefix"])
    if left_out:
        log.warning(f"{folder} also adapts what we do not run, which is left out: {left_out[0]}")
    for module in (module for module, pair in factors.items() if len(pair) != 2):
        raise UserError(f"{folder} has only one of A and B for {module}")
    if not factors:
        raise UserError(f"{folder / WEIGHTS} adapts no matrix of the language model")
    stored = {module: _Stored(names[module], f["A"], f["B"]) for module, f in factors.items()}
    return sorted(prefixes), stored


def _one_by_one(
    stored: Mapping[str, _Stored], config: PeftConfig, model: Architecture
) -> Iterator[tuple[str, _Stored]]:
    """Yield the factors of each module, with stacks of experts taken apart."""
    for module, (name, a, b) in stored.items():
        owner = module.removesuffix(".base_layer")
        if not (owner.endswith(".experts") and model.experts):
            yield module, _Stored(name, a, b)
            continue
        count = model.experts.count
        targets_down = any(end.endswith("down_proj") for end in config.target_parameters or ())
        is_down = owner == module and targets_down
        name = f"{name.removesuffix('.base_layer')}.{'down_proj' if is_down else GATE_UP}"
        matrix = model.storage.expert_names[2] if is_down else GATE_UP
        for number, experts_a in enumerate(a.tensor_split(count)):
            yield f"{owner}.{number}.{matrix}", _Stored(name, experts_a, b[:, number::count])
