"""Finding what a run starts from, so that all ranks have the same."""

import functools
from pathlib import Path

from megatron_rl.checkpoint.peft import first_adapter
from megatron_rl.checkpoint.source import ModelSource, commit_of
from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Adapter
from megatron_rl.parallel.control import Control
from megatron_rl.runtime import launcher


def find_model(name: str, control: Control, weights: bool = True) -> ModelSource:
    """One rank on each node downloads, while the others wait. All take the same commit."""
    commit = control.on_rank_zero(lambda: commit_of(name))
    find = functools.partial(ModelSource.find, name, weights=weights, commit=commit)
    downloads = launcher.placement().local_rank == 0
    source = control.on_all_ranks(lambda: find() if downloads else None)
    return control.on_all_ranks(lambda: source or find(download=False))


def find_adapter(
    config: Config, model: Architecture, control: Control
) -> tuple[Adapter | None, Path | None]:
    """The one that the run starts with, and its folder if it has one."""
    path = config.model.lora.path if config.model.lora else None
    folder = find_model(path, control).folder if path else None
    return control.on_all_ranks(lambda: first_adapter(config, model, folder)), folder
