"""RL post-training for language models, as an extension of Megatron-Core.

What `__all__` lists is public. Each name is imported on first use, so that the command line
can answer without loading torch.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_rl.algorithms.advantages import compute_advantages
    from megatron_rl.config import (
        AdvantageConfig,
        Config,
        LossConfig,
        OffPolicyCorrection,
        load_config,
    )
    from megatron_rl.errors import RunError, UserError
    from megatron_rl.library.loader import RolloutLoader
    from megatron_rl.library.loss import PolicyLoss
    from megatron_rl.library.megatron_loss import ShardedLoss
    from megatron_rl.library.tokens import TokenBatch
    from megatron_rl.parallel.cpu import adapt_megatron_to_cpu
    from megatron_rl.rollout.environments import Environment
    from megatron_rl.rollout.filters import (
        drop_truncated,
        drop_zero_advantage,
        mask_token_truncated,
        mask_truncated,
    )
    from megatron_rl.samples.files import RolloutFiles
    from megatron_rl.samples.record import Sample
    from megatron_rl.samples.validation import validate_rollout_for_grpo_training_step
    from megatron_rl.train import train

__version__ = "0.1.0"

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
    "errors": "RunError UserError",
    "library.loader": "RolloutLoader",
    "library.loss": "PolicyLoss",
    "library.megatron_loss": "ShardedLoss",
    "library.tokens": "TokenBatch",
    "parallel.cpu": "adapt_megatron_to_cpu",
    "rollout.environments": "Environment",
    "rollout.filters": "drop_truncated drop_zero_advantage mask_token_truncated mask_truncated",
    "samples.files": "RolloutFiles",
    "samples.record": "Sample",
    "samples.validation": "validate_rollout_for_grpo_training_step",
    "train": "train",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `train` would hide the function of that name.
        if not (name in __all__ and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
