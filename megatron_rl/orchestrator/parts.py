"""What a run hands to its engine."""

from typing import NamedTuple

import torch

from megatron_rl.batching.rules import PackingRules
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.config import Config
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.parallel.control import Control, OnRankZero


class RunParts(NamedTuple):
    """What a run has set up by the time that its engine starts."""

    config: Config
    control: Control
    loader: OnRankZero[Loader]
    source: ModelSource
    model: Architecture
    dtype: torch.dtype
    rules: PackingRules
    teacher: Architecture | None = None
    """If the ranks hold one."""
    lora: Lora | None = None
