"""The schema of a run's config, and the function that loads one from YAML.

This package can be imported without torch. The docstring under each config key is its entry in
`docs/configuration.md`, which `tools/config_docs.py` generates.
"""

from megatron_rl.config.corrections import OffPolicyCorrection
from megatron_rl.config.hooks import Hook, Reward
from megatron_rl.config.loading import load_config
from megatron_rl.config.objective import (
    AdvantageConfig,
    DistillationConfig,
    LossConfig,
)
from megatron_rl.config.prompts import DataConfig, EvalConfig
from megatron_rl.config.rollouts import RolloutConfig, ServerConfig
from megatron_rl.config.schema import Config
from megatron_rl.config.training import CriticConfig, OptimizerConfig, ParallelConfig, TrainConfig

__all__ = [
    "AdvantageConfig",
    "Config",
    "CriticConfig",
    "DataConfig",
    "DistillationConfig",
    "EvalConfig",
    "Hook",
    "LossConfig",
    "OffPolicyCorrection",
    "OptimizerConfig",
    "ParallelConfig",
    "Reward",
    "RolloutConfig",
    "ServerConfig",
    "TrainConfig",
    "load_config",
]
