"""An episode is one coroutine, which goes at its own pace and returns a `Trajectory`.

There are three kinds: a single turn, a conversation with an environment, and an agent's run.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_rl.chat.tokenizer import Tokenizer, TooLong
from megatron_rl.config import RolloutConfig
from megatron_rl.data.messages import as_messages
from megatron_rl.data.routes import RouteShape
from megatron_rl.data.sample import Sample, Trajectory
from megatron_rl.inference.engine import Engine, Request
from megatron_rl.inference.routing import Affinity
from megatron_rl.rollout.agents.calls import Calls, Policy
from megatron_rl.rollout.agents.endpoint import Endpoint
from megatron_rl.rollout.agents.host import AgentHost
from megatron_rl.rollout.agents.requests import MODEL
from megatron_rl.rollout.conversation import next_prompt, prefill_of, prepare_chat, read_reply
from megatron_rl.rollout.environments import EnvironmentHost
from megatron_rl.rollout.hosts import Hosts
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, ProcessLost, UserError
from megatron_rl.runtime.event_loop import task_group
from megatron_rl.runtime.seeds import Seeds
from megatron_rl.sources.prompts import Prompt

CONTEXT_IS_FULL = "ContextWindowExceededError"
# A crashed agent may leave threads and processes behind. Its process is replaced, but not for
# each crash of a step, since a new one has to import the agent again.
SECONDS_OF_USE_AFTER_A_CRASH = 60


class NoModelCall(CallFailed):
    """An agent has ended, and left nothing to train on."""

    kind = "NoModelCall"


@dataclass(frozen=True)
class Setup:
    """What all episodes of a step have in common."""

    config: RolloutConfig
    engine: Engine
    tokenizer: Tokenizer
    max_prompt_tokens: int
    hosts: Hosts | None
    """With an environment or an agent."""
    endpoint: Endpoint | None = None
    """With an agent."""
    routes: RouteShape | None = None
    """If they are replayed."""


@dataclass
class Episode:
    """One try at one prompt."""

    setup: Setup
    prompt: Prompt
    number: int
    """Its place in its group."""
    temperature: float
    group_seeds: Seeds
    affinity: Affinity
    held_out: bool = False

    async def play(self) -> Trajectory:
        """An episode that breaks off is unscored, and keeps the turns that it had."""
        config, trajectory = self.setup.config, Trajectory(prompt=self.prompt.content)
        in_process = self._run_agent if config.agent else self._converse
        try:
            if not config.has_turns:
                await self._respond(trajectory)
            else:
                try:
                    await in_process(trajectory, alone=False)
                except ProcessLost as lost:  # most likely to another episode's fault
                    trajectory = Trajectory(prompt=self.prompt.content, replayed_after=str(lost))
                    await in_process(trajectory, alone=True)
        except CallFailed as failure:
            trajectory.error = str(failure)
            if not trajectory.turns:  # an empty turn stands for it, so that it is counted
                trajectory.turns.append(Sample(self.prompt.ids, np.zeros(0)))
            trajectory.turns[-1].reward = None
            trajectory.turns[-1].metadata["exit_status"] = failure.kind
        for number, turn in enumerate(trajectory.turns):
            turn.group_id, turn.trajectory_id = self.prompt.origin, self.number
            turn.origin = self._origin_of_turn(number)
        last_ids = trajectory.turns[-1].response_ids.tolist()
        trajectory.response = self.setup.tokenizer.decode_response(last_ids)
        return trajectory

    async def _respond(self, trajectory: Trajectory) -> None:
        trajectory.transcript += as_messages(self.prompt.content)
        async with self._time_limit():
            await self._take_turn(trajectory, self.prompt.ids)

    async def _converse(self, trajectory: Trajectory, alone: bool) -> None:
        """Play an environment's episode. Each prompt extends the last, which is not re-encoded."""
        setup = self.setup
        seeds = self.group_seeds
        options = self.prompt.options
        assert setup.hosts is not None
        async with setup.hosts.open(alone) as environment, self._time_limit():
            # A group's episodes are compared with one another, so they must draw the same task.
            prompt = await environment.ask(EnvironmentHost.reset, self._row(), seeds.of("reset"))
            with _costing_one_episode():
                context = self._encode_first_prompt(prompt)
            trajectory.prompt = prompt
            trajectory.transcript = as_messages(prompt)
            chat = None if isinstance(prompt, str) else options

            for number in range(setup.config.max_turns):
                turn = await self._take_turn(trajectory, context)
                text = trajectory.transcript[-1]["content"]
                prefill = prefill_of(prompt, options) if number == 0 else ""
                reply = read_reply(setup.tokenizer, turn, text, options, prefill)
                seed = seeds.of(self.number, "step", number)
                message = reply.as_message(seed)
                step = await environment.ask(EnvironmentHost.step, text, message, seed)
                turn.reward = step.reward
                if step.done:
                    return
                origin = f"the environment's reply to {self._origin_of_turn(number)}"
                limit = setup.max_prompt_tokens
                with _costing_one_episode():
                    try:
                        context = next_prompt(
                            setup.tokenizer, turn, step.observation, chat, origin, limit
                        )
                    except TooLong:
                        turn.metadata["exit_status"] = CONTEXT_IS_FULL
                        return
                trajectory.transcript += as_messages(step.observation)
            turn.metadata["exit_status"] = "MaxTurnsReached"

    def _encode_first_prompt(self, prompt: Any) -> np.ndarray:
        """Encode what an environment's `reset` returned, with the row's tools."""
        tokenizer = self.setup.tokenizer
        options = self.prompt.options
        origin = f"the environment's reset for {self.prompt.origin}"
        prompt, options = prepare_chat(tokenizer, prompt, options, origin)
        ids = tokenizer.encode_prompt(prompt, origin, options, self.setup.max_prompt_tokens)
        if not ids:
            raise UserError(f"{origin} is empty")
        return np.array(ids, np.int32)

    async def _run_agent(self, trajectory: Trajectory, alone: bool) -> None:
        """The agent decides what each call sees. What it returns is its last call's reward."""
        setup, config = self.setup, self.setup.config
        assert setup.hosts is not None
        assert setup.endpoint is not None
        limits = setup.max_prompt_tokens + config.max_new_tokens, config.max_new_tokens
        policy = Policy(self._generate, setup.tokenizer, *limits, self.prompt.options.variables)
        async with setup.hosts.open(alone) as agent, task_group() as tasks:
            calls = Calls(policy, self.group_seeds.within(self.number, "call"), trajectory, tasks)
            with setup.endpoint.base_url_for(calls) as base_url:
                arguments = self._row() | {"base_url": base_url, "model": MODEL}
                seed = self.group_seeds.of("agent")  # the group's, as for a reset
                try:
                    reward = await agent.ask(
                        AgentHost.run, arguments, seed, timeout=config.episode_timeout
                    )
                except CallFailed as failure:
                    agent.retire_within(SECONDS_OF_USE_AFTER_A_CRASH)
                    if calls.context_is_full and type(failure) is CallFailed:
                        failure.kind = CONTEXT_IS_FULL
                    raise
        if not trajectory.turns:
            raise NoModelCall("the agent ended before any call to its `base_url` was answered")
        trajectory.turns[-1].reward = reward

    async def _take_turn(self, trajectory: Trajectory, context: np.ndarray) -> Sample:
        seed = self.group_seeds.of(self.number, "turn", len(trajectory.turns))
        turn = await self._generate(context, seed, self.setup.config.max_new_tokens, ())
        text = self.setup.tokenizer.decode_response(turn.response_ids.tolist())
        trajectory.turns.append(turn)
        trajectory.transcript.append({"role": "assistant", "content": text})
        return turn

    async def _generate(
        self, context: np.ndarray, seed: int, max_new_tokens: int, more_stops: Sequence[str]
    ) -> Sample:
        config, tokenizer = self.setup.config, self.setup.tokenizer
        stop = [*config.stop, *more_stops]
        request = Request(
            context,
            max_new_tokens,
            self.temperature,
            tokenizer.eos_ids,
            seed,
            stop,
            top_p=config.top_p,
            top_k=config.top_k,
            is_replayed=not self.held_out,
            routes=None if self.held_out else self.setup.routes,
        )
        completion = await self.setup.engine.generate(request, self.affinity)
        ids = completion.ids
        has_ended = tokenizer.ends_with_eos(ids) or tokenizer.ends_with_stop(ids, stop)
        return completion.as_sample(context, "stop" if has_ended else "length")

    @contextlib.asynccontextmanager
    async def _time_limit(self) -> AsyncIterator[None]:
        limit = self.setup.config.episode_timeout
        try:
            async with asyncio.timeout(limit):
                yield
        except TimeoutError:
            message = f"it was ended after {limit:g} s (rollout.episode_timeout)"
            raise CallTimedOut(message) from None

    def _row(self) -> dict[str, Any]:
        return self.prompt.columns | {"prompt": self.prompt.content}

    def _origin_of_turn(self, number: int) -> str:
        return f"{self.prompt.origin}, response {self.number + 1}, turn {number + 1}"


@contextlib.contextmanager
def _costing_one_episode() -> Iterator[None]:
    """What an environment gave is no mistake in the data. If all episodes fail, the run ends."""
    try:
        yield
    except UserError as error:
        raise CallFailed(str(error)) from None
