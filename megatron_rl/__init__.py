"""RL post-training for language models, as an extension of Megatron-Core.

What `__all__` lists is public. Each name is imported on first use, so that the command line
can answer without loading torch.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from megatron_rl.runtime.messages import WarningHandler

if TYPE_CHECKING:
    from megatron_rl.algorithms.advantages import compute_advantages
    from megatron_rl.batching.filters import (
        drop_truncated,
        drop_zero_advantage,
        mask_token_truncated,
        mask_truncated,
    )
    from megatron_rl.config import (
        AdvantageConfig,
        Config,
        LossConfig,
        OffPolicyCorrection,
        load_config,
    )
    from megatron_rl.data.sample import Sample
    from megatron_rl.data.validation import validate_rollout_for_grpo_training_step
    from megatron_rl.library.loader import RolloutLoader
    from megatron_rl.library.loss import PolicyLoss
    from megatron_rl.library.megatron_loss import ShardedLoss
    from megatron_rl.library.tokens import TokenBatch
    from megatron_rl.library.train import train
    from megatron_rl.parallel.cpu import adapt_megatron_to_cpu
    from megatron_rl.rollout.environments import Environment
    from megatron_rl.runtime.errors import RunError, UserError
    from megatron_rl.sources.rollout_files import RolloutFiles

__version__ = "0.1.0"

logging.getLogger(__name__).addHandler(WarningHandler())

__all__ = [
    "AdvantageConfig",
    "Config",
    "Environment",
    "LossConfig",
    "OffPolicyCorrection",
    "PolicyLoss",
    "RolloutFiles",
    "RolloutLoader",
    "RunError",
    "Sample",
    "ShardedLoss",
    "TokenBatch",
    "UserError",
    "adapt_megatron_to_cpu",
    "compute_advantages",
    "drop_truncated",
    "drop_zero_advantage",
    "load_config",
    "mask_token_truncated",
    "mask_truncated",
    "train",
    "validate_rollout_for_grpo_training_step",
]

_HOMES = {
    "algorithms.advantages": "compute_advantages",
    "config": "AdvantageConfig Config LossConfig OffPolicyCorrection load_config",
    "runtime.errors": "RunError UserError",
    "library.loader": "RolloutLoader",
    "library.loss": "PolicyLoss",
    "library.megatron_loss": "ShardedLoss",
    "library.tokens": "TokenBatch",
    "parallel.cpu": "adapt_megatron_to_cpu",
    "rollout.environments": "Environment",
    "batching.filters": "drop_truncated drop_zero_advantage mask_token_truncated mask_truncated",
    "sources.rollout_files": "RolloutFiles",
    "data.sample": "Sample",
    "data.validation": "validate_rollout_for_grpo_training_step",
    "library.train": "train",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
