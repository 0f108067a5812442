"""Live rollouts: prompts become episodes, and a step's trajectories are scored together."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np

from megatron_rl.config import Config
from megatron_rl.data.prompts import Prompt, Prompts
from megatron_rl.data.sample import Group, Trajectory
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.inference.engine import Engine
from megatron_rl.inference.routing import Affinity
from megatron_rl.rollout.environments import Environments
from megatron_rl.rollout.episodes import Episode, Setup
from megatron_rl.rollout.rewards import Rewards
from megatron_rl.runtime.errors import UserError, warn_once
from megatron_rl.runtime.event_loop import on_main_thread, together
from megatron_rl.runtime.hooks import Failures
from megatron_rl.runtime.seeds import Seeds

log = logging.getLogger(__name__)

# Metrics that count the samples with this flag in their metadata.
_COUNTED = {
    "reward_failures": "reward_failed",
    "reward_retries": "reward_retried",
    "reward_not_finite": "reward_not_finite",
    "episode_failures": "episode_failed",
    "episode_retries": "episode_retried",
}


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
        self._room = self._room_in(context)
        try:
            assert config.data.path is not None
            self.prompts = self._load(config.data.path, "train")
            if not tokenizer.eos_ids and not rollout.stop:
                log.warning("the model has no EOS, so every response runs to its limit")
            eval_path = config.data.eval_path
            self._held_out = None if eval_path is None else self._load(eval_path, "eval")
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self.prompts)

    def use(self, engine: Engine) -> None:
        """Sample from this engine, within its context."""
        if engine.context is not None:
            self._room = min(self._room, self._room_in(engine.context))
            for prompts in filter(None, (self.prompts, self._held_out)):
                prompts.shorten_to(self._room)
        rollout = self._config.rollout
        self._setup = Setup(rollout, engine, self._tokenizer, self._environments, self._room)

    def take(self, start: int, count: int) -> tuple[dict[int, Prompt], int]:
        """The next prompts by their place in the endless passes, and the place after them.

        Places whose prompt does not fit are passed over, also those that would come next.
        """
        config, taken = self._config, dict[int, Prompt]()
        epoch, first = divmod(start, len(self))
        order = _order(len(self), config.seed if config.data.shuffle else None, epoch)
        for place, index in enumerate(order[first:], start):
            if prompt := self.prompts.get(index):
                if len(taken) == count:
                    return taken, place
                taken[place] = prompt
        return taken, (epoch + 1) * len(self)

    async def groups(self, prompts: dict[int, Prompt], state: SimpleNamespace) -> list[Group]:
        """For what `take` gave. `state` is for the rewards."""
        rollout, seeds = self._config.rollout, Seeds(self._config.seed, "train")
        return await self.roll_out(prompts, rollout.group_size, rollout.temperature, seeds, state)

    async def held_out_groups(self, state: SimpleNamespace) -> list[Group]:
        seeds = Seeds(self._config.seed, "eval", state.global_step)
        prompts = await on_main_thread(lambda: dict(enumerate(self._held_out or ())))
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
                self._setup, prompt, n, temperature, seeds.within(place), Affinity(homes[place])
            )
            for place, prompt in prompts.items()
            for n in range(size)
        ]
        played = await together(map(play, episodes))
        groups = [played[first : first + size] for first in range(0, len(played), size)]
        self._note_trouble(groups)

        whole = [
            (e.prompt, each) for e, each in zip(episodes, played, strict=True) if not each.error
        ]
        if whole:
            await self._score(whole, state, seeds.of(min(prompts), "rewards"))
        if unscored := [each for _, each in whole if _has_no_reward(each)]:
            log.warning(
                f"{len(unscored)} of {len(played)} episodes got no reward but None, and stay "
                f"unscored (first: {unscored[0].turns[-1].origin})"
            )
        return [[turn for each in group for turn in each.turns] for group in groups]

    def _note_trouble(self, groups: Sequence[Sequence[Trajectory]]) -> None:
        played = [each for group in groups for each in group]
        if replayed := [each for each in played if each.replayed_after]:
            log.warning(
                f"{len(replayed)} of {len(played)} episodes lost their process, and were played "
                f"again with one each:\n{replayed[0].replayed_after}"
            )
        for each in played:
            flags = {"episode_failed": each.error, "episode_retried": each.replayed_after}
            each.turns[-1].metadata |= {name: True for name in flags if flags[name]}
        self._failures.note([each.error for each in played if each.error], len(played), len(groups))
        for group in groups:
            whole = [each for each in group if not each.error]
            if any(each.prompt != whole[0].prompt for each in whole):
                warn_once(
                    "the environment's reset gave one group's episodes different prompts, and "
                    "their rewards are compared: draw tasks from `random` or `numpy.random`",
                    str(whole[0].turns[0].group_id),
                )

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
            flags = {"reward_retried": score.retried, "reward_not_finite": score.not_finite}
            last.metadata |= {name: True for name in flags if flags[name]}
            if score.failed or not np.isnan(score.total):
                last.reward = (last.reward or 0.0) + score.total

    def _room_in(self, context: int) -> int:
        """The longest prompt that leaves room for a response."""
        new_tokens = self._config.rollout.max_new_tokens
        if new_tokens >= context:
            raise UserError(
                f"rollout.max_new_tokens is {new_tokens}, which leaves no room "
                f"for a prompt in a context of {context}"
            )
        return context - new_tokens

    def _load(self, name: str, split: str) -> Prompts:
        data = self._config.data
        limit = min(data.max_prompt_tokens or self._room, self._room)
        prompts = Prompts(name, split, data, self._tokenizer, limit)
        self._rewards.check(prompts.rows, name)
        if self._environments:
            self._environments.check(list(prompts.rows.columns), name)
        return prompts


def _has_no_reward(trajectory: Trajectory) -> bool:
    """Other causes have been warned of already."""
    last = trajectory.turns[-1]
    return last.reward is None and not last.metadata.get("reward_not_finite")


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
    counts = {
        metric: sum(sample.metadata.get(flag, False) for sample in samples)
        for metric, flag in _COUNTED.items()
    }
    return means | counts


def finite_mean(values: Sequence[float]) -> float:
    """NaN if there is no finite value."""
    finite = [value for value in values if np.isfinite(value)]
    return sum(finite) / len(finite) if finite else np.nan
