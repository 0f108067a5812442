"""Live rollouts: prompts become episodes, and a step's trajectories are scored together."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config import Config, RolloutConfig
from megatron_rl.config.prompts import Source
from megatron_rl.data.routes import RouteShape
from megatron_rl.data.sample import EPISODE_REWARD, Group, Text, Trajectory
from megatron_rl.inference.engine import Engine
from megatron_rl.inference.routing import Affinity
from megatron_rl.rollout.agents.endpoint import Endpoint, prepare_to_serve
from megatron_rl.rollout.agents.host import AgentHost
from megatron_rl.rollout.builtin_rewards import Boundaries
from megatron_rl.rollout.environments import EnvironmentHost
from megatron_rl.rollout.episodes import Episode, Setup
from megatron_rl.rollout.evaluation import Evaluation
from megatron_rl.rollout.grading.reasoning import opens_reasoning
from megatron_rl.rollout.hosts import Hosts
from megatron_rl.rollout.reward_functions import BOUNDARIES, TRANSCRIPTS
from megatron_rl.rollout.rewards import Rewards
from megatron_rl.runtime.errors import UserError, warn_once
from megatron_rl.runtime.event_loop import on_main_thread, together
from megatron_rl.runtime.hooks import Failures
from megatron_rl.runtime.seeds import Seeds, shuffled_order
from megatron_rl.sources.prompts import Prompt, Prompts

log = logging.getLogger(__name__)


class Rollouts(NamedTuple):
    """Scored episodes, by prompt."""

    episodes: list[list[Trajectory]]
    reward_seconds: float

    @property
    def groups(self) -> list[Group]:
        return [[turn for each in group for turn in each.turns] for group in self.episodes]


class Sampler:
    """Building it checks the prompts and the hooks, so an engine need only start afterwards."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer, context: int, trains: bool = True
    ) -> None:
        self._config, self._tokenizer, rollout = config, tokenizer, config.rollout
        self._room = self._room_in(context)
        self._open_episodes = asyncio.Semaphore(rollout.max_concurrent_episodes)
        with contextlib.ExitStack() as stack:
            self._rewards = Rewards(config.rewards, rollout.hook_timeout)
            stack.callback(self._rewards.close)
            self._hosts = _start_hosts(rollout)
            if self._hosts:
                stack.callback(self._hosts.close)
            self._failures = Failures(self._hosts.name if self._hosts else "sampling", "episode")
            if trains:
                assert config.data.path is not None
                self.prompts = self._load(config.data.path, "train")
            if not tokenizer.eos_ids and not rollout.stop:
                log.warning("the model has no EOS, so every response runs to its limit")
            if config.eval.samples > 1 and not config.eval.temperature:
                log.warning("eval.temperature is 0, so a prompt's eval.samples will all be alike")
            self._held_out = {
                name: self._load(source, "eval") for name, source in config.data.eval_sets.items()
            }
            self.close = stack.pop_all().close
            """End the processes of users' code."""

    def __len__(self) -> int:
        return len(self.prompts)

    def use(self, engine: Engine, routes: RouteShape | None = None) -> None:
        """Sample from this engine, within its context."""
        self.keep_within(engine.context)
        self._setup = Setup(
            self._config.rollout, engine, self._tokenizer, self._room, self._hosts, routes=routes
        )

    def keep_within(self, context: int | None) -> None:
        """A server's limit on a sample's length. Call it before `use`."""
        if context is not None:
            self._room = min(self._room, self._room_in(context))
            for prompts in (
                *([self.prompts] if hasattr(self, "prompts") else []),
                *self._held_out.values(),
            ):
                prompts.shorten_to(self._room)

    def take(self, start: int, count: int) -> tuple[dict[int, Prompt], int]:
        """The next prompts by their place in the endless passes, and the place after them.

        Places whose prompt does not fit are passed over, also those that would come next.
        """
        config, taken = self._config, dict[int, Prompt]()
        epoch, first = divmod(start, len(self))
        order: Sequence[int] | np.ndarray = range(len(self))
        if config.data.shuffle:
            order = shuffled_order(len(self), config.seed, epoch)
        for place, index in enumerate(order[first:], start):
            if prompt := self.prompts.get(index):
                if len(taken) == count:
                    return taken, place
                taken[place] = prompt
        return taken, (epoch + 1) * len(self)

    async def sample(self, prompts: dict[int, Prompt], state: SimpleNamespace) -> Rollouts:
        """For what `take` gave. `state` is for the rewards."""
        rollout, seeds = self._config.rollout, Seeds(self._config.seed, "train")
        return await self.roll_out(prompts, rollout.group_size, rollout.temperature, seeds, state)

    async def evaluate(self, state: SimpleNamespace) -> Evaluation:
        """All held-out sets at once."""
        settings, seeds = self._config.eval, Seeds(self._config.seed, "eval", state.global_step)

        async def on_set(name: str) -> tuple[str, list[list[Trajectory]]]:
            prompts = await on_main_thread(lambda: dict(enumerate(self._held_out[name])))
            own_seeds = seeds.within(name) if name else seeds
            rollouts = await self.roll_out(
                prompts, settings.samples, settings.temperature, own_seeds, state, held_out=True
            )
            return name, rollouts.episodes

        return Evaluation(settings, dict(await together(map(on_set, self._held_out))))

    async def roll_out(
        self,
        prompts: dict[int, Prompt],
        size: int,
        temperature: float,
        seeds: Seeds,
        state: SimpleNamespace,
        held_out: bool = False,
    ) -> Rollouts:
        """`size` episodes for each prompt, by its place."""

        async def play(episode: Episode) -> Trajectory:
            async with self._open_episodes:
                return await episode.play()

        homes = {place: Affinity() for place in prompts}
        async with self._serving_agents() as setup:
            episodes = [
                Episode(
                    setup, prompt, n, temperature, seeds.within(at), Affinity(homes[at]), held_out
                )
                for at, prompt in prompts.items()
                for n in range(size)
            ]
            played = await together(map(play, episodes))
        groups = [played[first : first + size] for first in range(0, len(played), size)]
        self._note_trouble(groups, held_out)

        whole = [
            (e.prompt, each) for e, each in zip(episodes, played, strict=True) if not each.error
        ]
        started = time.perf_counter()
        if whole:
            await self._score(whole, state, seeds.of(min(prompts), "rewards"), held_out)
        unscored = [each for _, each in whole if _has_no_reward(each)]
        if unscored and (self._config.needs_rewards or self._config.rewards or held_out):
            log.warning(
                f"{len(unscored)} of {len(played)} episodes got no reward but None, and stay "
                f"unscored (first: {unscored[0].turns[-1].origin})"
            )
        return Rollouts(groups, time.perf_counter() - started)

    @contextlib.asynccontextmanager
    async def _serving_agents(self) -> AsyncIterator[Setup]:
        """A port is open only while agents run."""
        if self._config.rollout.agent is None:
            yield self._setup
        else:
            async with Endpoint.serving(self._config.rollout.agent_host) as endpoint:
                yield replace(self._setup, endpoint=endpoint)

    def _note_trouble(self, groups: Sequence[Sequence[Trajectory]], held_out: bool) -> None:
        played = [each for group in groups for each in group]
        if replayed := [each for each in played if each.replayed_after]:
            log.warning(
                f"{len(replayed)} of {len(played)} episodes lost their process, and were played "
                f"again with one each:\n{replayed[0].replayed_after}"
            )
        for each in played:
            flags = {"episode_failed": each.error, "episode_retried": each.replayed_after}
            each.turns[-1].metadata |= {name: True for name in flags if flags[name]}
        errors = [each.error for each in played if each.error]
        self._failures.note(errors, len(played), len(groups), held_out)
        for group in groups:
            whole = [each for each in group if not each.error]
            if any(each.prompt != whole[0].prompt for each in whole):
                warn_once(
                    "the environment's reset gave one group's episodes different prompts, and "
                    "their rewards are compared: draw tasks from `random` or `numpy.random`",
                    str(whole[0].turns[0].group_id),
                )

    async def _score(
        self,
        played: Sequence[tuple[Prompt, Trajectory]],
        state: SimpleNamespace,
        seed: int,
        held_out: bool,
    ) -> None:
        """The functions judge an episode's last response, and add to the reward that it has."""
        prompts, trajectories = zip(*played, strict=True)
        columns = {
            "prompts": [each.prompt for each in trajectories],
            "completions": [_completion(each) for each in trajectories],
            "completion_ids": [each.turns[-1].response_ids.tolist() for each in trajectories],
            TRANSCRIPTS: [each.transcript for each in trajectories],
            BOUNDARIES: [_boundaries(episode, self._tokenizer) for episode in trajectories],
            **{name: [each.columns[name] for each in prompts] for name in prompts[0].columns},
        }
        scores = await self._rewards.score(columns, state, seed, held_out)
        for trajectory, score in zip(trajectories, scores, strict=True):
            last = trajectory.turns[-1]
            if not np.isnan(trajectory.reward):
                last.metadata[EPISODE_REWARD] = trajectory.reward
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

    def _load(self, source: Source, split: str) -> Prompts:
        data = self._config.data
        limit = min(data.max_prompt_tokens or self._room, self._room)
        has_agent = self._config.rollout.agent is not None
        has_turns = self._config.rollout.has_turns
        taken = self._hosts.parameters() if self._hosts else ()
        prompts = Prompts(source, split, data, self._tokenizer, limit, has_agent, has_turns, taken)
        self._rewards.check(prompts.rows, str(source))
        if self._hosts:
            self._hosts.check(list(prompts.rows.columns), str(source))
        return prompts


def _start_hosts(rollout: RolloutConfig) -> Hosts | None:
    if rollout.agent:
        prepare_to_serve(rollout.agent_host)
        return Hosts(AgentHost, rollout.agent, rollout)
    return Hosts(EnvironmentHost, rollout.environment, rollout) if rollout.environment else None


def _completion(episode: Trajectory) -> Text:
    """In the prompt's form, as TRL gives it."""
    if isinstance(episode.prompt, str):
        return episode.response
    return [{"role": "assistant", "content": episode.response}]


def _boundaries(episode: Trajectory, tokenizer: Tokenizer) -> Boundaries:
    """Return how the episode's last response began and ended."""
    last_turn = episode.turns[-1]
    # This is enough for a mark of reasoning even if each of its characters is a token.
    prompt_end = tokenizer.decode(last_turn.prompt_ids[-48:])
    prefill = ""
    if len(episode.turns) == 1 and isinstance(episode.prompt, list):
        last_message = episode.prompt[-1]
        prefill = str(last_message.get("content")) if last_message["role"] == "assistant" else ""
    return Boundaries(opens_reasoning(prompt_end, prefill), last_turn.truncated)


def _has_no_reward(trajectory: Trajectory) -> bool:
    """Other causes have been warned of already."""
    last = trajectory.turns[-1]
    return last.reward is None and not last.metadata.get("reward_not_finite")
