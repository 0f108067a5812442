"""The `Config` of a run. `top_level.py` has its keys, and `conflicts.py` has its checks."""

from typing import Any, Self

from pydantic import ValidationInfo, model_validator

from megatron_rl.config.conflicts import conflicts_in
from megatron_rl.config.preferences import with_pairs_as_rollout_file
from megatron_rl.config.top_level import TopLevel

ONLY_EVALUATING = "only evaluating"
"""Pass this as the validation context to accept a config that lacks what only training needs."""
ALLOW_CONFLICTS = "allow conflicts"
"""Pass this as the validation context to skip the checks in `conflicts.py`.

Unknown keys and invalid values are still refused. The skipped checks find settings that `train`
cannot use together. A `Trainer` has its own such checks, and a report needs none.
"""


class Config(TopLevel):
    """All the settings of a run, validated and immutable.

    A `Config` has the same structure as the YAML file, with one attribute for each section. Build
    one from keyword arguments, where a section may be a dict, or read one with `load_config`. Then
    pass it to `megatron_rl.train`. `docs/configuration.md` describes every key.

    Raises:
        ValueError: A key is unknown, a value is out of range, or two settings conflict. The message
            names the keys.

    Example:
        >>> config = Config(
        ...     output_dir="runs/gsm8k",
        ...     model={"path": "Qwen/Qwen3-0.6B"},
        ...     data={"path": "prompts.jsonl"},
        ...     rewards=["math"],
        ...     rollout={"group_size": 16},
        ... )
        >>> config.rollout.group_size, config.optimizer.lr
        (16, 1e-06)
    """

    @model_validator(mode="before")
    @classmethod
    def _read_pairs_from_data_path(cls, values: Any) -> Any:
        return with_pairs_as_rollout_file(values)

    @model_validator(mode="after")
    def _refuse_conflicts(self, info: ValidationInfo) -> Self:
        if info.context == ALLOW_CONFLICTS:
            return self
        if conflicts := list(conflicts_in(self, is_training=info.context != ONLY_EVALUATING)):
            raise ValueError("; ".join(conflicts))
        return self
