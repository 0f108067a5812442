"""Find the settings that conflict with a config's loss or with its distillation teacher."""

from collections.abc import Iterator

from megatron_rl.config.corrections import anchor_conflict
from megatron_rl.config.top_level import TopLevel


def objective_conflicts(config: TopLevel) -> Iterator[str]:
    """Yield an error message for each conflict. These hold wherever the samples come from."""
    if conflict := anchor_conflict(config.loss, config.off_policy_correction):
        yield conflict
    if config.loss.policy == "sft":
        for name in config.changed("advantage", "distillation"):
            yield f"sft reads no advantages, so `{name}` would have no effect"
    if config.distillation.teacher_url and config.rollout.temperature != 1:
        yield (
            "a server scores given tokens only at a temperature of 1: set rollout.temperature "
            "to 1, or give distillation.teacher as a model"
        )
