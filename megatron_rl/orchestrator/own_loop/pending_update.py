"""What rank 0 knows of the calls that a user's loop has made since its last optimizer step."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from megatron_rl.batching.step_plan import Cost
from megatron_rl.config import LossConfig
from megatron_rl.data.sample import Group, Trajectory, trajectories
from megatron_rl.monitor.throughput import throughput
from megatron_rl.rollout.metrics import episode_metrics, reward_std
from megatron_rl.runtime.errors import UserError


class PendingUpdate:
    """The samples, work and time behind the gradient that the ranks are adding up."""

    def __init__(self) -> None:
        self._mean_over: str | None = None
        self._group_ids: set[Hashable] = set()
        self._episodes: list[Trajectory] = []
        self._costs: list[Cost] = []
        self._seconds = defaultdict[str, float](float)

    def check_can_add(self, groups: Sequence[Group], loss: LossConfig) -> None:
        """Raise a `UserError` if a call cannot share one mean with the earlier ones."""
        if self._mean_over not in (None, _mean_over(loss)):
            raise UserError(
                f"one update is one mean, but this call's loss averages as {_mean_over(loss)} and "
                f"an earlier call's as {self._mean_over}. Call optim_step between them"
            )
        for sample in (sample for group in groups for sample in group):
            if loss.reduction == "prompt_mean" and sample.group_id in self._group_ids:
                raise UserError(
                    f"{sample.origin}: an earlier call of this update had the group_id "
                    f"{sample.group_id!r}, and with prompt_mean a group must lie within one call"
                )

    def add(self, groups: Sequence[Group], loss: LossConfig, cost: Cost) -> None:
        """Note a call of `forward_backward` that has added to the gradient."""
        self._mean_over = _mean_over(loss)
        self._group_ids |= {sample.group_id for group in groups for sample in group} - {None}
        self._episodes += [episode for group in groups for episode in trajectories(group)]
        self._costs.append(cost)

    @contextlib.contextmanager
    def timing(self, metric: str) -> Iterator[None]:
        """Add the seconds that a block takes to a metric, such as `time_train`."""
        started = time.perf_counter()
        yield
        self._seconds[metric] += time.perf_counter() - started

    def metrics(self, world_size: int) -> dict[str, float]:
        """Return the metrics of the samples and of the work. Call it after the optimizer step."""
        cost = Cost(*map(sum, zip(*self._costs, strict=True)))
        of_samples = episode_metrics(self._episodes) | {"reward_std": reward_std(self._episodes)}
        del of_samples["unscored_trajectories"]  # A sample needs no reward here.
        tokens = sum(
            len(turn.prompt_ids) + len(turn.response_ids)
            for episode in self._episodes
            for turn in episode.turns
        )
        return {
            **of_samples,
            "computed_tokens": cost.computed_tokens,
            "backward_tokens": cost.backward_tokens,
            "tokens_saved_ratio": 1 - cost.computed_tokens / tokens if tokens else 0.0,
            "time_rollout": self._seconds["time_rollout"],
            "time_train": self._seconds["time_train"],
            **throughput(cost.computed_tokens, cost.flops, self._seconds["time_train"], world_size),
        }


def _mean_over(loss: LossConfig) -> str:
    return "dpo's mean over pairs" if loss.compares_pairs else loss.reduction
