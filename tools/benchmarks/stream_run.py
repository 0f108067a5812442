"""The training process that `stream.py` starts, with the environments and the reward that it uses.

    python stream_run.py CONFIG SECONDS

This trains with the config file, sleeps for SECONDS in each update's forward and backward pass, and
prints the time at which each update ends.
"""

import asyncio
import itertools
import sys
import time
from typing import Any

TURNS = 8
SLOW_SECONDS = 2.0
QUICK_SECONDS = 0.1


class OneSlowTurn:
    """An environment of eight turns, in which successive episodes are slow at different turns."""

    episode_numbers = itertools.count()

    def reset(self, prompt: str) -> str:
        """Start an episode, choose its slow turn, and return the prompt unchanged."""
        self.slow_turn = next(self.episode_numbers) % TURNS
        self.turn = 0
        return prompt

    def step(self, response: str) -> tuple[str, float, bool]:
        """Sleep for one turn, and return an observation, a reward and whether the episode ended."""
        time.sleep(SLOW_SECONDS if self.turn == self.slow_turn else QUICK_SECONDS)
        self.turn += 1
        return "a", float(self.slow_turn), self.turn == TURNS


class Tool:
    """An environment that answers quickly, and goes on until `rollout.max_turns` ends it."""

    async def reset(self, prompt: str) -> str:
        """Start an episode, and return the prompt unchanged."""
        return prompt

    async def step(self, response: str) -> tuple[str, float, bool]:
        """Sleep briefly, and return an observation, a reward of 0, and False for "not done"."""
        await asyncio.sleep(QUICK_SECONDS)
        return "a", 0.0, False


def length(completions: list[str]) -> list[float]:
    """Reward each response with its length, so that advantages differ and every step trains."""
    return [len(text) for text in completions]


def main() -> None:
    """Train with the config that the command line names, with every update delayed."""
    import megatron_rl
    from megatron_rl.engine.trainable import Trainable

    config_path, update_delay = sys.argv[1:]
    add_gradient = Trainable.add_gradient
    apply = Trainable.apply

    # The delay goes where a real model spends its time, because the servers' probe runs meanwhile.
    def slow_add_gradient(*arguments: Any, **options: Any) -> Any:
        time.sleep(float(update_delay))
        return add_gradient(*arguments, **options)

    def apply_and_print(*arguments: Any) -> None:
        apply(*arguments)
        print("updated at", time.monotonic())

    Trainable.add_gradient = slow_add_gradient
    Trainable.apply = apply_and_print
    megatron_rl.train(megatron_rl.load_config(config_path))


if __name__ == "__main__":
    main()
