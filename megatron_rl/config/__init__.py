"""The run's settings. Importable without torch."""

from megatron_rl.config.hooks import Hook, Reward
from megatron_rl.config.loading import load_config
from megatron_rl.config.objective import (
    AdvantageConfig,
    DistillationConfig,
    LossConfig,
    OffPolicyCorrection,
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
