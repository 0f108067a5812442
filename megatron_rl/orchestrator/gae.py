"""PPO's advantages, which rank 0 can compute only after the ranks have run the critic."""

from collections.abc import Sequence

from megatron_rl.batching.step_plan import Columns, RankValues
from megatron_rl.config import Config
from megatron_rl.orchestrator.stream import StepBatch


def add_gae_advantages(
    batch: StepBatch, values: Sequence[RankValues], config: Config
) -> list[Columns]:
    """Compute generalized advantage estimates and returns, and add the critic's metric to `batch`.

    Args:
        batch: The step's batch.
        values: The critic's value of each token, as `TrainEngine.values` returns them.
        config: The run's config.

    Returns:
        Each replica's `advantages` and `returns`, for `TrainEngine.add_columns`.
    """
    plan = batch.plan
    assert plan is not None
    plan.take_values(values)
    plan.batch.add_advantages(config.advantage)
    batch.has_signal = plan.batch.has_signal() or not config.learns_from_advantages_alone
    returns = plan.batch.column("returns")
    if len(returns) and returns.var() > 0:
        unexplained = (returns - plan.batch.column("values")).var() / returns.var()
        batch.metrics["critic/explained_variance"] = 1 - unexplained
    return plan.columns("advantages", "returns")
