"""RL post-training for language models, as an extension of Megatron-Core.

The names in `__all__` are the public interface. Each is imported on first use, so that the command
line can print its help or a config error without loading torch.

Importing the package sets the environment variable `OMP_WAIT_POLICY=PASSIVE`, unless it is already
set. That keeps training on a CPU fast while other programs use the same cores. torch reads the
variable as it loads, so import `megatron_rl` before torch.
"""

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

from megatron_rl.runtime.imports import keeping_random_state
from megatron_rl.runtime.messages import WarningHandler
from megatron_rl.runtime.version import __version__ as __version__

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
    from megatron_rl.library.trainer import Trainer
    from megatron_rl.parallel.cpu import adapt_megatron_to_cpu
    from megatron_rl.rollout.environments import Environment
    from megatron_rl.runtime.errors import RunError, UserError
    from megatron_rl.sources.quickstart_prompts import quickstart_rows
    from megatron_rl.sources.rollout_files import RolloutFiles

# By default, OpenMP's idle threads spin. When two runs share a CPU, the spinning threads of one
# take the cores from the working threads of the other, and both become several times slower. This
# line runs before any of our modules imports torch, and child processes inherit the variable.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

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
    "Trainer",
    "UserError",
    "adapt_megatron_to_cpu",
    "compute_advantages",
    "drop_truncated",
    "drop_zero_advantage",
    "load_config",
    "mask_token_truncated",
    "mask_truncated",
    "quickstart_rows",
    "train",
    "validate_rollout_for_grpo_training_step",
]

_PUBLIC_NAMES_BY_MODULE = {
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
    "sources.quickstart_prompts": "quickstart_rows",
    "sources.rollout_files": "RolloutFiles",
    "data.sample": "Sample",
    "data.validation": "validate_rollout_for_grpo_training_step",
    "library.train": "train",
    "library.trainer": "Trainer",
}


@keeping_random_state()
def __getattr__(name: str) -> Any:
    """Import a public name from the module that defines it."""
    if name == "rewards":
        return importlib.import_module(f"{__name__}.rewards")
    for module, names in _PUBLIC_NAMES_BY_MODULE.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
