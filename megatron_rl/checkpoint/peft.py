"""An adapter's folder, as PEFT reads and writes it."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_rl.checkpoint.hf import save_tensors
from megatron_rl.checkpoint.tensors import StoredTensors
from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora import GATE_UP, Adapter, Lora, Pair, for_all_experts
from megatron_rl.model.weights import Named
from megatron_rl.runtime.errors import UserError, read_settings

log = logging.getLogger(__name__)

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Each would compute something other than `W + scale B A`, or train more.
UNSUPPORTED = (
    *("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "modules_to_save"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"),
)
# The other ways to start an adapter also change the model beneath it.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_NAME = re.compile(r"(?P<prefix>.*?)(?P<module>layers\.\d+\..+)\.lora_(?P<factor>[AB])\.weight")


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


def read_adapter(folder: Path, model: Architecture) -> Adapter:
    """Its tensors say which matrices it adapts and with what rank, and its config the scales."""
    config = _plain_config(folder)
    prefixes, stored = _by_module(folder, model)
    pairs = dict(_one_by_one(stored, config, model))
    modules = {
        for_all_experts(module): (len(a), _scale(config, name, len(a)))
        for module, (name, a, _) in pairs.items()
    }
    lora, factors = Lora(modules, config, prefixes), {}
    for adapted in lora.table(model):
        for pair in adapted.pairs:
            rows = [adapted.base.parts[f"{part}.weight"] for part in pair.covers]
            expected = [[pair.rank, *adapted.base.columns], [sum(rows), pair.rank]]
            if pair.module not in pairs:
                raise UserError(f"{folder} adapts some of a layer's experts, but not {pair.module}")
            _, a, b = pairs.pop(pair.module)
            if (found := [list(a.shape), list(b.shape)]) != expected:
                raise UserError(
                    f"{folder} is an adapter for another model: A and B of {pair.module} have the "
                    f"shapes {found}, and this one needs {expected}"
                )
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


def _plain_config(folder: Path) -> dict[str, Any]:
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).exists():
            pickled = ". Pickled ones are not read" * (folder / "adapter_model.bin").exists()
            raise UserError(f"model.lora.path: {folder} has no {name}{pickled}")
    config = read_settings(folder / CONFIG)
    wrong = [name for name in UNSUPPORTED if config.get(name)]
    wrong += ["peft_type"] * (config.get("peft_type") != "LORA")
    wrong += ["bias"] * (config.get("bias", "none") != "none")
    wrong += ["init_lora_weights"] * (config.get("init_lora_weights", True) not in PLAIN_STARTS)
    alphas = {"lora_alpha": [config.get("lora_alpha", 8)]}
    alphas["alpha_pattern"] = list((config.get("alpha_pattern") or {}).values())
    wrong += [name for name in alphas if not all(isinstance(a, int | float) for a in alphas[name])]
    for name in wrong:
        raise UserError(
            f"{folder / CONFIG} has {name}: {config.get(name)!r}, which is not supported"
        )
    return config


def _by_module(folder: Path, model: Architecture) -> tuple[list[str], dict[str, list[Tensor]]]:
    """The prefixes of its names, and each module's A and B."""
    tensors, prefixes = StoredTensors([folder / WEIGHTS]), set()
    modules: dict[str, dict[str, Tensor]] = {}
    left_out = []
    for name in sorted(tensors.shapes):
        if re.match(model.storage.untrained, name.removeprefix("base_model.model.")):
            left_out.append(name)
        elif (found := _NAME.fullmatch(name)) and len(tensors.shapes[name]) == 2:
            module = model.storage.our_name(f"model.{found['module']}")
            modules.setdefault(module, {})[found["factor"]] = tensors.whole(name)
            prefixes.add(found["prefix"])
        else:
            raise UserError(f"{folder} has {name}: only a layer's matrices can have an adapter")
    if left_out:
        log.warning(f"{folder} also adapts what we do not run, which is left out: {left_out[0]}")
    for module in (module for module, pair in modules.items() if len(pair) != 2):
        raise UserError(f"{folder} has only one of A and B for {module}")
    if not modules:
        raise UserError(f"{folder / WEIGHTS} adapts no matrix of the language model")
    return sorted(prefixes), {module: [pair["A"], pair["B"]] for module, pair in modules.items()}


def _one_by_one(
    stored: Mapping[str, Sequence[Tensor]], config: Mapping[str, Any], model: Architecture
) -> Iterator[tuple[str, tuple[str, Tensor, Tensor]]]:
    """With stacks of experts taken apart. Each comes with the name that PEFT's patterns match."""
    for module, (a, b) in stored.items():
        owner = module.removesuffix(".base_layer")
        if not (owner.endswith(".experts") and model.experts):
            yield module, (model.storage.in_memory(module), a, b)
            continue
        named, count = config.get("target_parameters") or (), model.experts.count
        is_down = owner == module and any(each.endswith("down_proj") for each in named)
        name = f"{model.storage.in_memory(owner)}.{'down_proj' if is_down else GATE_UP}"
        matrix = model.storage.expert_names[2] if is_down else GATE_UP
        for number, own in enumerate(a.tensor_split(count)):
            yield f"{owner}.{number}.{matrix}", (name, own, b[:, number::count])


def _scale(config: Mapping[str, Any], name: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    alpha = next(alphas, config.get("lora_alpha", 8))
    return alpha / (rank**0.5 if config.get("use_rslora") else rank)
