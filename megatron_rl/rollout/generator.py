"""Generate scored rollouts: play a group of episodes for each prompt, and call the rewards."""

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
from megatron_rl.rollout.episode_processes import EpisodeProcesses
from megatron_rl.rollout.episodes import Episode, EpisodeSetup
from megatron_rl.rollout.evaluation import Evaluation
from megatron_rl.rollout.grading.reasoning import opens_reasoning
from megatron_rl.rollout.reward_function import Response
from megatron_rl.rollout.reward_host import TRANSCRIPTS, Score
from megatron_rl.rollout.rewards import Rewards, StepScorer
from megatron_rl.runtime.errors import UserError, warn_once
from megatron_rl.runtime.event_loop import on_main_thread, run_concurrently
from megatron_rl.runtime.hooks import FailureTracker
from megatron_rl.runtime.seeds import Seeds
from megatron_rl.sources.prompts import Prompt, Prompts

log = logging.getLogger(__name__)

# This many tokens at the end of a prompt hold a marker such as `<think>`, even if each of the
# marker's characters is a token.
_PROMPT_END_TOKENS = 48


class Rollouts(NamedTuple):
    """The scored episodes for a batch of prompts."""

    episodes: list[list[Trajectory]]
    """This has one list of episodes for each prompt."""
    reward_seconds: float
    """This is how long scoring went on after the last episode had ended."""

    @property
    def groups(self) -> list[Group]:
        """Return one flat list of samples for each prompt, with the turns of all its episodes."""
        return [[turn for episode in group for turn in episode.turns] for group in self.episodes]


class RolloutGenerator:
    """The source of a run's live rollouts, which turns prompts into scored episodes.

    The constructor loads the prompts, starts the processes for users' code, and checks that the
    two fit together. It needs no inference engine, so mistakes show before a model is loaded. Call
    `use` before sampling, and `close` at the end.

    Args:
        config: The run's config.
        tokenizer: The policy's tokenizer, with its chat template.
        context: The model's context length in tokens.
        trains: Whether to load the training prompts. If false, only `evaluate` can sample.
    """

    def __init__(
        self, config: Config, tokenizer: Tokenizer, context: int, trains: bool = True
    ) -> None:
        rollout = config.rollout
        self._config = config
        self._tokenizer = tokenizer
        self._max_prompt_tokens = self._longest_prompt_within(context)
        self._loaded_prompts: list[Prompts] = []
        self._episode_slots = asyncio.Semaphore(rollout.max_concurrent_episodes)
        with contextlib.ExitStack() as cleanup:
            self._rewards = Rewards(config.rewards, rollout.hook_timeout)
            cleanup.callback(self._rewards.close)
            self._processes = _start_episode_processes(rollout)
            if self._processes:
                cleanup.callback(self._processes.close)
            subject = self._processes.name if self._processes else "sampling"
            self._failures = FailureTracker(subject, "episode")
            if trains:
                assert config.data.path is not None
                self.prompts = self._load_prompts(config.data.path, "train")
                """These are the training prompts."""
            if not tokenizer.eos_ids and not rollout.stop:
                log.warning("the model has no EOS, so every response runs to its limit")
            if config.eval.samples > 1 and not config.eval.temperature:
                log.warning("eval.temperature is 0, so a prompt's eval.samples will all be alike")
            self._eval_sets = {
                name: self._load_prompts(source, "eval")
                for name, source in config.data.eval_sets.items()
            }
            self._cleanup = cleanup.pop_all()

    def __len__(self) -> int:
        return len(self.prompts)

    def close(self) -> None:
        """Kill the processes that run the reward functions and the agent or environment."""
        self._cleanup.close()

    def use(self, engine: Engine, routes: RouteShape | None = None) -> None:
        """Set the inference engine that generates the responses.

        Args:
            engine: Anything with `generate` and `context`. Prompts are limited to that context.
            routes: The shape of the MoE routing to ask the engine for, if training replays it.
        """
        self.limit_context(engine.context)
        self._setup = EpisodeSetup(
            self._config.rollout,
            engine,
            self._tokenizer,
            self._max_prompt_tokens,
            self._processes,
            routes=routes,
        )

    def limit_context(self, context: int | None) -> None:
        """Leave out the prompts that are too long for a server's context. Call this before `use`.

        Args:
            context: The most tokens of a prompt and its response together, or None for no limit.
        """
        if context is None:
            return
        self._max_prompt_tokens = min(self._max_prompt_tokens, self._longest_prompt_within(context))
        for prompts in self._loaded_prompts:
            prompts.shorten_to(self._max_prompt_tokens)

    async def sample(self, prompts: dict[int, Prompt], state: SimpleNamespace) -> Rollouts:
        """Play and score `rollout.group_size` training episodes for each prompt.

        Args:
            prompts: The prompts by their position in the run's data. Seeds follow from positions.
            state: What reward functions get as `trainer_state`.
        """
        rollout = self._config.rollout
        seeds = Seeds(self._config.seed, "train")
        return await self.roll_out(prompts, rollout.group_size, rollout.temperature, seeds, state)

    async def evaluate(self, state: SimpleNamespace) -> Evaluation:
        """Play and score the episodes of all held-out sets, concurrently.

        Args:
            state: What reward functions get as `trainer_state`. Its `global_step` sets the seeds.
        """
        settings = self._config.eval
        seeds = Seeds(self._config.seed, "eval", state.global_step)

        async def evaluate_set(name: str) -> tuple[str, list[list[Trajectory]]]:
            prompts = await on_main_thread(lambda: dict(enumerate(self._eval_sets[name])))
            set_seeds = seeds.within(name) if name else seeds
            rollouts = await self.roll_out(
                prompts, settings.samples, settings.temperature, set_seeds, state, held_out=True
            )
            return name, rollouts.episodes

        return Evaluation(
            settings, dict(await run_concurrently(map(evaluate_set, self._eval_sets)))
        )

    async def roll_out(
        self,
        prompts: dict[int, Prompt],
        size: int,
        temperature: float,
        seeds: Seeds,
        state: SimpleNamespace,
        held_out: bool = False,
    ) -> Rollouts:
        """Play a group of episodes for each prompt, and score them.

        Rewards that work per group start as soon as a group's episodes have ended. The other
        rewards are called once, after all groups have ended.

        Args:
            prompts: The prompts by their position in the data.
            size: The number of episodes for each prompt.
            temperature: The sampling temperature.
            seeds: The family from which each group's seeds are derived, by its position.
            state: What reward functions get as `trainer_state`.
            held_out: Whether this is an evaluation, whose failures never stop the run.

        Raises:
            RunError: If the episodes or a reward function keep failing on every training prompt.
        """
        scorer = StepScorer(self._rewards, state, held_out)
        last_episode_end = time.perf_counter()

        async def play_and_score(setup: EpisodeSetup, position: int) -> list[Trajectory]:
            nonlocal last_episode_end
            prompt = prompts[position]
            group_seeds = seeds.within(position)
            group = await self._play_group(setup, prompt, size, temperature, group_seeds, held_out)
            last_episode_end = time.perf_counter()
            responses = [self._response(prompt, episode) for episode in _completed(group)]
            if responses:
                await scorer.add_group(position, responses, group_seeds.of("rewards"))
            return group

        async with self._serving_agents() as setup:
            groups = await run_concurrently(play_and_score(setup, position) for position in prompts)
        self._record_failures(groups, held_out)
        _warn_of_differing_prompts(groups)

        scores = await scorer.finish(seeds.of(min(prompts, default=0), "rewards"))
        for position, group in zip(prompts, groups, strict=True):
            for episode, score in zip(_completed(group), scores.get(position, ()), strict=True):
                _add_score(episode, score)
        if self._config.needs_rewards or self._config.rewards or held_out:
            _warn_of_missing_rewards(groups)
        return Rollouts(groups, time.perf_counter() - last_episode_end)

    async def _play_group(
        self,
        setup: EpisodeSetup,
        prompt: Prompt,
        size: int,
        temperature: float,
        seeds: Seeds,
        held_out: bool,
    ) -> list[Trajectory]:
        group_affinity = Affinity()

        async def play(number: int) -> Trajectory:
            affinity = Affinity(group_affinity)
            episode = Episode(setup, prompt, number, temperature, seeds, affinity, held_out)
            async with self._episode_slots:
                return await episode.play()

        return await run_concurrently(map(play, range(size)))

    @contextlib.asynccontextmanager
    async def _serving_agents(self) -> AsyncIterator[EpisodeSetup]:
        """Yield the episodes' setup. With an agent, its endpoint is open only during the block."""
        if self._config.rollout.agent is None:
            yield self._setup
        else:
            async with Endpoint.serving(self._config.rollout.agent_host) as endpoint:
                yield replace(self._setup, endpoint=endpoint)

    def _response(self, prompt: Prompt, episode: Trajectory) -> Response:
        """Collect what reward functions are told about an episode's last response."""
        arguments = {
            "prompts": episode.prompt,
            "completions": _completion(episode),
            "completion_ids": episode.turns[-1].response_ids.tolist(),
            TRANSCRIPTS: episode.transcript,
        }
        return Response(arguments | prompt.columns, _boundaries(episode, self._tokenizer))

    def _record_failures(self, groups: Sequence[Sequence[Trajectory]], held_out: bool) -> None:
        """Flag and report the episodes that failed or were replayed."""
        episodes = [episode for group in groups for episode in group]
        for episode in episodes:
            if episode.error:
                episode.turns[-1].metadata["episode_failed"] = True
            if episode.replayed_after:
                episode.turns[-1].metadata["episode_retried"] = True
        if replayed := [episode for episode in episodes if episode.replayed_after]:
            log.warning(
                f"{len(replayed)} of {len(episodes)} episodes lost their process, and each was "
                f"played again in a separate process:\n{replayed[0].replayed_after}"
            )
        errors = [episode.error for episode in episodes if episode.error]
        self._failures.record(errors, len(episodes), len(groups), held_out)

    def _longest_prompt_within(self, context: int) -> int:
        """Return the most prompt tokens that leave room for a full response in this context."""
        new_tokens = self._config.rollout.max_new_tokens
        if new_tokens >= context:
            raise UserError(
                f"rollout.max_new_tokens is {new_tokens}, which leaves no room "
                f"for a prompt in a context of {context}"
            )
        return context - new_tokens

    def _load_prompts(self, source: Source, split: str) -> Prompts:
        """Load a data set, and check that the rewards and the agent or environment can use it."""
        data = self._config.data
        limit = min(data.max_prompt_tokens or self._max_prompt_tokens, self._max_prompt_tokens)
        has_agent = self._config.rollout.agent is not None
        has_turns = self._config.rollout.has_turns
        hook_parameters = self._processes.parameters() if self._processes else ()
        prompts = Prompts(
            source, split, data, self._tokenizer, limit, has_agent, has_turns, hook_parameters
        )
        self._rewards.check(prompts.rows, str(source))
        if self._processes:
            self._processes.check(list(prompts.rows.columns), str(source))
        self._loaded_prompts.append(prompts)
        return prompts


def _start_episode_processes(rollout: RolloutConfig) -> EpisodeProcesses | None:
    if rollout.agent:
        prepare_to_serve(rollout.agent_host)
        return EpisodeProcesses(AgentHost, rollout.agent, rollout)
    if rollout.environment:
        return EpisodeProcesses(EnvironmentHost, rollout.environment, rollout)
    return None


def _completed(group: Sequence[Trajectory]) -> list[Trajectory]:
    """Return the episodes that did not fail. Only those are passed to reward functions."""
    return [episode for episode in group if not episode.error]


def _completion(episode: Trajectory) -> Text:
    """Return the last response as TRL passes it: a string, or a list of messages for a chat."""
    if isinstance(episode.prompt, str):
        return episode.response
    return [{"role": "assistant", "content": episode.response}]


def _boundaries(episode: Trajectory, tokenizer: Tokenizer) -> Boundaries:
    """Return how the episode's last response began and ended."""
    last_turn = episode.turns[-1]
    prompt_end = tokenizer.decode(last_turn.prompt_ids[-_PROMPT_END_TOKENS:])
    prefill = ""
    if len(episode.turns) == 1 and isinstance(episode.prompt, list):
        last_message = episode.prompt[-1]
        prefill = str(last_message.get("content")) if last_message["role"] == "assistant" else ""
    return Boundaries(opens_reasoning(prompt_end, prefill), last_turn.truncated)


def _add_score(episode: Trajectory, score: Score) -> None:
    """Add the reward functions' score to the reward of the episode's last turn."""
    last_turn = episode.turns[-1]
    if not np.isnan(episode.reward):
        last_turn.metadata[EPISODE_REWARD] = episode.reward
    last_turn.metadata |= score.extra | {"rewards": score.parts, "reward_failed": score.failed}
    if score.retried:
        last_turn.metadata["reward_retried"] = True
    if score.not_finite:
        last_turn.metadata["reward_not_finite"] = True
    # A failed score is NaN, so it leaves the episode unscored even if the episode had a reward.
    if score.failed or not np.isnan(score.total):
        last_turn.reward = (last_turn.reward or 0.0) + score.total


def _warn_of_differing_prompts(groups: Sequence[Sequence[Trajectory]]) -> None:
    for episodes in map(_completed, groups):
        if any(episode.prompt != episodes[0].prompt for episode in episodes):
            warn_once(
                "the environment's reset gave one group's episodes different prompts, and their "
                "rewards are compared with one another. Add a parameter `seed` to reset, and draw "
                "the task from `random.Random(seed)`",
                str(episodes[0].turns[0].group_id),
            )


def _warn_of_missing_rewards(groups: Sequence[Sequence[Trajectory]]) -> None:
    """Warn of episodes that got only None. Failures and NaN have separate warnings."""
    last_turns = [episode.turns[-1] for group in groups for episode in _completed(group)]
    unscored = [
        turn
        for turn in last_turns
        if turn.reward is None and not turn.metadata.get("reward_not_finite")
    ]
    if unscored:
        log.warning(
            f"{len(unscored)} of {sum(map(len, groups))} episodes got no reward but None, and stay "
            f"unscored (first: {unscored[0].origin})"
        )
