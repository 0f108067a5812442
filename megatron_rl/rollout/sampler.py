"""Live rollouts: prompts become episodes, and a step's trajectories are scored together."""

import asyncio
import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from megatron_rl.config import Config
from megatron_rl.data.prompts import Prompt, load_prompts
from megatron_rl.data.sample import Group, Trajectory
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.inference.engine import Engine
from megatron_rl.inference.routing import Affinity
from megatron_rl.rollout.environments import Environments
from megatron_rl.rollout.episodes import Episode, Setup
from megatron_rl.rollout.rewards import Rewards
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.event_loop import together
from megatron_rl.runtime.hooks import Failures
from megatron_rl.runtime.seeds import Seeds


class Sampler:
    """Building it checks the prompts and the hooks, so an engine need only start afterwards."""

    def __init__(self, config: Config, tokenizer: Tokenizer, context: int) -> None:
        self._config, self._tokenizer, rollout = config, tokenizer, config.rollout
        self._rewards = Rewards(config.rewards, rollout.hook_timeout)
        self._environments: Environments | None = None
        if rollout.environment:
            self._environments = Environments(
                rollout.environment, rollout.hook_timeout, rollout.max_concurrent_episodes
            )
        self._failures = Failures(
            "the environment" if rollout.environment else "sampling", "episode"
        )
        self._open_episodes = asyncio.Semaphore(rollout.max_concurrent_episodes)
        self._fit_to(context)

    def __len__(self) -> int:
        return len(self.prompts)

    def use(self, engine: Engine) -> None:
        """Sample from this engine, within its context."""
        if engine.context is not None and engine.context < self._context:
            self._fit_to(engine.context)
        rollout = self._config.rollout
        self._setup = Setup(rollout, engine, self._tokenizer, self._environments, self._room)

    async def groups(self, positions: range, state: SimpleNamespace) -> list[Group]:
        """For these places in the endless passes over the data. `state` is for the rewards."""
        config, rollout = self._config, self._config.rollout
        epoch, first = divmod(positions.start, len(self))
        order = _order(len(self), config.seed if config.data.shuffle else None, epoch)
        indices = order[first : first + len(positions)]
        prompts = {place: self.prompts[i] for place, i in zip(positions, indices, strict=True)}
        seeds = Seeds(config.seed, "train")
        return await self.roll_out(prompts, rollout.group_size, rollout.temperature, seeds, state)

    async def held_out_groups(self, state: SimpleNamespace) -> list[Group]:
        seeds = Seeds(self._config.seed, "eval", state.global_step)
        prompts = dict(enumerate(self._held_out))
        return await self.roll_out(prompts, 1, self._config.eval.temperature, seeds, state)

    def close(self) -> None:
        self._rewards.close()
        if self._environments:
            self._environments.close()

    async def roll_out(
        self,
        prompts: dict[int, Prompt],
        size: int,
        temperature: float,
        seeds: Seeds,
        state: SimpleNamespace,
    ) -> list[Group]:
        """`size` episodes for each prompt, by its place."""

        async def play(episode: Episode) -> Trajectory:
            async with self._open_episodes:
                return await episode.play()

        homes = {place: Affinity() for place in prompts}
        episodes = [
            Episode(
                self._setup, prompt, n, temperature, seeds.within(place, n), Affinity(homes[place])
            )
            for place, prompt in prompts.items()
            for n in range(size)
        ]
        played = await together(map(play, episodes))
        self._failures.note(
            [each.error for each in played if each.error], len(played), len(prompts)
        )

        whole = [
            (e.prompt, each) for e, each in zip(episodes, played, strict=True) if not each.error
        ]
        if whole:
            await self._score(whole, state, seeds.of(min(prompts), "rewards"))
        return [
            [turn for trajectory in played[first : first + size] for turn in trajectory.turns]
            for first in range(0, len(played), size)
        ]

    async def _score(
        self, played: Sequence[tuple[Prompt, Trajectory]], state: SimpleNamespace, seed: int
    ) -> None:
        """The functions judge an episode's last response, and add to what the environment gave."""
        prompts, trajectories = zip(*played, strict=True)
        ids = [trajectory.turns[-1].response_ids.tolist() for trajectory in trajectories]
        texts = map(self._tokenizer.decode_response, ids)
        columns = {
            "prompts": [trajectory.prompt for trajectory in trajectories],
            "completions": [
                text if isinstance(each.prompt, str) else [{"role": "assistant", "content": text}]
                for each, text in zip(trajectories, texts, strict=True)
            ],
            "completion_ids": ids,
            **{name: [each.columns[name] for each in prompts] for name in prompts[0].columns},
        }
        scores = await self._rewards.score(columns, state, seed)
        for trajectory, score in zip(trajectories, scores, strict=True):
            last = trajectory.turns[-1]
            last.metadata |= score.extra | {"rewards": score.parts, "reward_failed": score.failed}
            if score.failed or not np.isnan(score.total):
                last.reward = (last.reward or 0.0) + score.total

    def _fit_to(self, context: int) -> None:
        """Load the prompts that leave room for a response."""
        rollout, data = self._config.rollout, self._config.data
        self._context, self._room = context, context - rollout.max_new_tokens
        if self._room < 1:
            raise UserError(
                f"rollout.max_new_tokens is {rollout.max_new_tokens}, which leaves no room "
                f"for a prompt in a context of {context}"
            )
        self.prompts = self._load(data.path, "train")
        self._held_out = self._load(data.eval_path, "eval")

    def _load(self, name: str | None, split: str) -> list[Prompt]:
        if name is None:
            return []
        data = self._config.data
        limit = min(data.max_prompt_tokens or self._room, self._room)
        prompts = load_prompts(
            name, data.prompt_key, self._tokenizer, limit, split, data.system_prompt
        )
        columns = dict.fromkeys(column for prompt in prompts for column in prompt.columns)
        self._rewards.check(columns, name)
        if self._environments:
            self._environments.check(list(columns), name)
        for prompt in prompts:
            prompt.columns.update(columns | prompt.columns)
        return prompts


@functools.lru_cache(maxsize=1)
def _order(size: int, seed: int | None, epoch: int) -> np.ndarray:
    """That of one pass over the prompts. With no seed, the file's."""
    order = np.arange(size)
    if seed is not None:
        np.random.default_rng([seed, epoch]).shuffle(order)
    return order


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Each function's mean, unweighted, over the responses that it scored."""
    scores: dict[str, list[float]] = {}
    samples = [sample for group in groups for sample in group]
    for sample in samples:
        for name, score in sample.metadata.get("rewards", {}).items():
            scores.setdefault(name, []).append(score)
    means = {f"reward/{name}": finite_mean(values) for name, values in scores.items()}
    return means | {"reward_failures": sum(s.metadata.get("reward_failed", False) for s in samples)}


def finite_mean(values: Sequence[float]) -> float:
    """NaN if there is no finite value."""
    finite = [value for value in values if np.isfinite(value)]
    return sum(finite) / len(finite) if finite else np.nan
