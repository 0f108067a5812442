"""Before training, hold a few tokens from each server to the trainer's own logprobs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from megatron_rl.batching.batch import Batch
from megatron_rl.batching.rules import PackingRules
from megatron_rl.batching.step_plan import RankValues, ReplicaBatch, StepPlan
from megatron_rl.config import RolloutConfig
from megatron_rl.data.routes import RouteShape
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.runtime.errors import UserError

RESPONSES, TOKENS = 4, 16
# Mean absolute difference of logprobs. 8-bit weights stay well under it.
LARGEST_GAP = 0.15


def probe_temperature(rollout: RolloutConfig) -> float:
    """Far enough from 1 that a server which leaves it out cannot pass. At 1, that does no harm."""
    return 1.0 if rollout.temperature == 1 else 2.0


def probe_requests(
    prompt: np.ndarray, rollout: RolloutConfig, routes: RouteShape | None
) -> list[Request]:
    """For each server. They ask for all that training will replay."""
    tokens, temperature = min(TOKENS, rollout.max_new_tokens), probe_temperature(rollout)
    plain = Request(prompt, tokens, temperature, (), 0, top_p=rollout.top_p, top_k=rollout.top_k)
    return [replace(plain, seed=n, is_replayed=True, routes=routes) for n in range(RESPONSES)]


class Probe:
    """What each server sampled, for the trainer to score."""

    def __init__(
        self,
        prompt: np.ndarray,
        by_url: Mapping[str, Sequence[Completion]],
        rules: PackingRules,
        untempered_remedy: str,
    ) -> None:
        self._urls, self._untempered_remedy = list(by_url), untempered_remedy
        self._by_server = [[each.as_sample(prompt) for each in own] for own in by_url.values()]
        batch = Batch(self._by_server, needs_rewards=False, routes=rules.routes)
        self._plan = StepPlan(batch, 1, rules, "token_mean")

    def replica_batches(self) -> list[ReplicaBatch]:
        return self._plan.replica_batches()

    def judge(self, tempered: Sequence[RankValues], untempered: Sequence[RankValues]) -> None:
        """Given the trainer's logprobs at the probe's temperature, and at 1."""
        gaps = zip(self._urls, self._gaps(tempered), self._gaps(untempered), strict=True)
        for url, gap, untempered_gap in gaps:
            if untempered_gap < gap / 2:
                raise UserError(
                    f"{url} reports logprobs that leave the temperature out, which would make "
                    f"every ratio wrong: {self._untempered_remedy}"
                )
            if not gap <= LARGEST_GAP:
                raise UserError(
                    f"{url} does not serve the same model: with the trainer's weights, its "
                    f"logprobs are off by {gap:.2f} on average. Start it from model.path. If it "
                    "was, it leaves out something that the model's config.json asks for, or "
                    "ties an output layer that the weights do not"
                )

    def _gaps(self, trainer: Sequence[RankValues]) -> list[float]:
        self._plan.take_values(trainer)
        sequences = self._plan.batch.sequences
        return [
            float(
                np.abs(
                    np.concatenate(
                        [sequences[s].per_target["values"] - s.rollout_logprobs for s in own]
                    )
                ).mean()
            )
            for own in self._by_server
        ]
