"""The run's settings. Importable without torch."""

from megatron_rl.config.loading import load_config
from megatron_rl.config.objective import AdvantageConfig, LossConfig, OffPolicyCorrection
from megatron_rl.config.schema import (
    Config,
    CriticConfig,
    DataConfig,
    Hook,
    OptimizerConfig,
    ParallelConfig,
    Reward,
)

__all__ = [
    "AdvantageConfig",
    "Config",
    "CriticConfig",
    "DataConfig",
    "Hook",
    "LossConfig",
    "OffPolicyCorrection",
    "OptimizerConfig",
    "ParallelConfig",
    "Reward",
    "load_config",
]
