"""One contender of `stream.py`: `python stream_run.py CONFIG SECONDS`, and its environments.

It trains with whichever megatron_rl is first on the path. Each update takes that much longer,
and prints when it ended.
"""

import asyncio
import itertools
import sys
import time
from typing import Any

TURNS, SLOW_SECONDS, QUICK_SECONDS = 8, 2.0, 0.1


class OneSlowTurn:
    """Each of eight episodes has its slow turn at another point."""

    numbers = itertools.count()

    def reset(self, prompt: str) -> str:
        self.slow, self.turn = next(self.numbers) % TURNS, 0
        return prompt

    def step(self, response: str) -> tuple[str, float, bool]:
        time.sleep(SLOW_SECONDS if self.turn == self.slow else QUICK_SECONDS)
        self.turn += 1
        return "a", float(self.slow), self.turn == TURNS


class Tool:
    """Answers in a moment, for as long as `rollout.max_turns` lets it."""

    async def reset(self, prompt: str) -> str:
        return prompt

    async def step(self, response: str) -> tuple[str, float, bool]:
        await asyncio.sleep(QUICK_SECONDS)
        return "a", 0.0, False


def length(completions: list[str]) -> list[float]:
    """A reward that tells responses apart, so that every update is made."""
    return [len(text) for text in completions]


if __name__ == "__main__":
    import megatron_rl
    from megatron_rl.engine.trainable import Trainable

    apply = Trainable.apply

    def slow_apply(*arguments: Any) -> None:
        time.sleep(float(sys.argv[2]))
        apply(*arguments)
        print("updated at", time.monotonic())

    Trainable.apply = slow_apply
    megatron_rl.train(megatron_rl.load_config(sys.argv[1]))
