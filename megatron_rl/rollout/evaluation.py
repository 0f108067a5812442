"""The episodes of an evaluation: their metrics, and the rows that are saved of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from megatron_rl.config import EvalConfig
from megatron_rl.config.prompts import UNNAMED_SET
from megatron_rl.data.sample import Trajectory
from megatron_rl.rollout.metrics import episode_metrics, finite_mean, reward_metrics
from megatron_rl.sources.saved_rows import as_line

FORMAT_VERSION = 1

Scores = dict[str, dict[str, float]]
"""Metrics by set. Those under `UNNAMED_SET` are of all prompts together."""


@dataclass(frozen=True)
class Evaluation:
    """The scored episodes of all held-out sets, from one version of the weights."""

    config: EvalConfig
    sets: Mapping[str, list[list[Trajectory]]]
    """For each set, the episodes of each prompt."""

    def scores(self) -> Scores:
        together = [group for groups in self.sets.values() for group in groups]
        sets = {UNNAMED_SET: together, **self.sets}
        return {name: self._metrics(groups) for name, groups in sets.items()}

    def lines(self) -> Iterator[str]:
        """An episode a line."""
        for name, groups in self.sets.items():
            for episode in (each for group in groups for each in group):
                yield as_line({"set": name or "eval"} | _row(episode))

    def _metrics(self, groups: list[list[Trajectory]]) -> dict[str, float]:
        episodes, samples = [each for group in groups for each in group], self.config.samples
        # An unscored episode has NaN, and so does not pass.
        passed = [sum(each.reward >= self.config.pass_reward for each in group) for group in groups]
        sizes = [2**power for power in range(samples.bit_length())] + [samples]
        return {
            "prompts": len(groups),
            **episode_metrics(episodes),
            **{f"pass@{k}": finite_mean([pass_at(k, samples, c) for c in passed]) for k in sizes},
            **reward_metrics([each.turns for each in episodes]),
        }


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of a prompt's samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def as_metrics(scores: Scores, prefix: str = "") -> dict[str, float]:
    """Under the names that a run logs: `eval/reward_mean`, `eval/NAME/pass@4` and so on."""
    return {
        "/".join(filter(None, ["eval", name, prefix + metric])): value
        for name, metrics in scores.items()
        for metric, value in metrics.items()
    }


def _row(episode: Trajectory) -> dict[str, Any]:
    last = episode.turns[-1]
    row = {
        "prompt": episode.prompt,
        "response": episode.response,
        "reward": episode.reward,
        "rewards": last.metadata.get("rewards", {}),
        "finish_reason": last.finish_reason,
        "exit_status": episode.exit_status,
        "origin": last.group_id,
        "format_version": FORMAT_VERSION,
    }
    return row | ({"transcript": episode.transcript} if len(episode.turns) > 1 else {})
