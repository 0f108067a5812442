"""Find the settings that conflict with a config's loss or with its distillation teacher."""

from collections.abc import Iterator

from megatron_rl.config.corrections import anchor_conflict
from megatron_rl.config.top_level import TopLevel


def objective_conflicts(config: TopLevel) -> Iterator[str]:
    """Yield an error message for each conflict. These hold wherever the samples come from."""
    if conflict := anchor_conflict(config.loss, config.off_policy_correction):
        yield conflict
    if config.loss.is_supervised:
        policy = config.loss.policy
        for name in config.changed("advantage", "distillation"):
            message = f"{policy} reads no advantages, so `{name}` would have no effect"
            if (policy, name) != ("sft", "distillation"):
                yield message
            elif not config.distillation.top_k:
                yield f"{message}: set distillation.top_k, which adds a term to the loss instead"
    if config.loss.compares_pairs and config.off_policy_correction.enabled:
        yield "dpo has no importance ratio, so `off_policy_correction` does not apply to it"
    if config.distillation.teacher_url and config.rollout.temperature != 1:
        yield (
            "a server scores given tokens only at a temperature of 1: set rollout.temperature "
            "to 1, or give distillation.teacher as a model"
        )
