"""Play one episode as a coroutine, and record it as a `Trajectory`.

An episode is one of three things: a single response to a prompt, a conversation with a user's
environment, or one run of a user's agent. No episode waits for another.
"""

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
from megatron_rl.rollout.agents.calls import Calls, CallSettings
from megatron_rl.rollout.agents.endpoint import Endpoint
from megatron_rl.rollout.agents.host import AgentHost
from megatron_rl.rollout.agents.requests import MODEL
from megatron_rl.rollout.conversation import next_prompt, prefill_of, prepare_chat, read_reply
from megatron_rl.rollout.environments import EnvironmentHost
from megatron_rl.rollout.episode_processes import EpisodeProcesses
from megatron_rl.runtime.errors import CallFailed, CallTimedOut, ProcessLost, UserError
from megatron_rl.runtime.event_loop import async_deadline, task_group
from megatron_rl.runtime.seeds import Seeds
from megatron_rl.sources.prompts import Prompt

# This is the `exit_status` of an episode that has filled the model's context.
CONTEXT_IS_FULL = "ContextWindowExceededError"
# A crashed agent may leave threads and processes behind, so its process is replaced. That happens
# after this delay and not after every crash, because a new process has to import the agent again.
SECONDS_OF_USE_AFTER_A_CRASH = 60


class NoModelCall(CallFailed):
    """The error for an agent that returns without having received any reply from the model."""

    kind = "NoModelCall"


@dataclass(frozen=True)
class EpisodeSetup:
    """The settings and resources that all episodes of a step share."""

    config: RolloutConfig
    engine: Engine
    tokenizer: Tokenizer
    max_prompt_tokens: int
    """A prompt of this many tokens just leaves room for a full response in the context."""
    processes: EpisodeProcesses | None
    """These processes run the environment or the agent. Single-turn runs have None."""
    endpoint: Endpoint | None = None
    """The endpoint is the HTTP server that an agent calls. Runs without an agent have None."""
    routes: RouteShape | None = None
    """This is the shape of the MoE routing that the engine must return, if training replays it."""


@dataclass
class Episode:
    """One attempt of the policy at one prompt."""

    setup: EpisodeSetup
    prompt: Prompt
    number: int
    """The number is the episode's index within its group."""
    temperature: float
    group_seeds: Seeds
    """All episodes of a group derive their seeds from this family."""
    affinity: Affinity
    """The affinity keeps the episode's requests on one server, which has their prefix cached."""
    held_out: bool = False
    """This flag is set for an episode of an evaluation."""

    async def play(self) -> Trajectory:
        """Play the episode to its end, and return its turns.

        A failure of users' code or a timeout does not raise. The trajectory then keeps the turns
        that it had, is unscored, and holds the message in `error`.
        """
        config = self.setup.config
        trajectory = Trajectory(prompt=self.prompt.content)
        play_in_worker = self._run_agent if config.agent else self._run_environment
        try:
            if not config.has_turns:
                await self._run_single_turn(trajectory)
            else:
                try:
                    await play_in_worker(trajectory, isolated=False)
                except ProcessLost as lost:
                    # Most likely another episode is to blame. An isolated replay will show that.
                    trajectory = Trajectory(prompt=self.prompt.content, replayed_after=str(lost))
                    await play_in_worker(trajectory, isolated=True)
        except CallFailed as failure:
            trajectory.error = str(failure)
            if not trajectory.turns:  # An empty turn represents the episode in the metrics.
                trajectory.turns.append(Sample(self.prompt.ids, np.zeros(0)))
            trajectory.turns[-1].reward = None
            trajectory.turns[-1].metadata["exit_status"] = failure.kind
        for turn_index, turn in enumerate(trajectory.turns):
            turn.group_id = self.prompt.origin
            turn.trajectory_id = self.number
            turn.origin = self._origin_of_turn(turn_index)
        last_ids = trajectory.turns[-1].response_ids.tolist()
        trajectory.response = self.setup.tokenizer.decode_response(last_ids)
        return trajectory

    async def _run_single_turn(self, trajectory: Trajectory) -> None:
        trajectory.transcript += as_messages(self.prompt.content)
        async with self._episode_deadline():
            await self._take_turn(trajectory, self.prompt.ids)

    async def _run_environment(self, trajectory: Trajectory, isolated: bool) -> None:
        """Alternate the model and the environment. Each prompt extends the last one's token ids."""
        setup = self.setup
        seeds = self.group_seeds
        options = self.prompt.options
        assert setup.processes is not None
        async with setup.processes.open_episode(isolated) as environment, self._episode_deadline():
            # A group's episodes are compared with one another, so they must draw the same task.
            prompt = await environment.ask(EnvironmentHost.reset, self._row(), seeds.of("reset"))
            with _failing_only_the_episode():
                context = self._encode_first_prompt(prompt)
            trajectory.prompt = prompt
            trajectory.transcript = as_messages(prompt)
            chat_options = None if isinstance(prompt, str) else options

            for turn_index in range(setup.config.max_turns):
                turn = await self._take_turn(trajectory, context)
                text = trajectory.transcript[-1]["content"]
                prefill = prefill_of(prompt, options) if turn_index == 0 else ""
                reply = read_reply(setup.tokenizer, turn, text, options, prefill)
                seed = seeds.of(self.number, "step", turn_index)
                message = reply.as_message(seed)
                transition = await environment.ask(EnvironmentHost.step, text, message, seed)
                turn.reward = transition.reward
                if transition.done:
                    return
                observation = transition.observation
                origin = f"the environment's reply to {self._origin_of_turn(turn_index)}"
                limit = setup.max_prompt_tokens
                with _failing_only_the_episode():
                    try:
                        context = next_prompt(
                            setup.tokenizer, turn, observation, chat_options, origin, limit
                        )
                    except TooLong:
                        turn.metadata["exit_status"] = CONTEXT_IS_FULL
                        return
                trajectory.transcript += as_messages(observation)
            turn.metadata["exit_status"] = "MaxTurnsReached"

    def _encode_first_prompt(self, prompt: Any) -> np.ndarray:
        """Encode what an environment's `reset` returned, with the row's tools."""
        tokenizer = self.setup.tokenizer
        origin = f"the environment's reset for {self.prompt.origin}"
        prompt, options = prepare_chat(tokenizer, prompt, self.prompt.options, origin)
        ids = tokenizer.encode_prompt(prompt, origin, options, self.setup.max_prompt_tokens)
        if not ids:
            raise UserError(f"{origin} is empty")
        return np.array(ids, np.int32)

    async def _run_agent(self, trajectory: Trajectory, isolated: bool) -> None:
        """Run the agent once. Each model call becomes a turn, and the last one gets the reward."""
        setup = self.setup
        config = setup.config
        assert setup.processes is not None
        assert setup.endpoint is not None
        policy = CallSettings(
            self._generate,
            setup.tokenizer,
            setup.max_prompt_tokens + config.max_new_tokens,
            config.max_new_tokens,
            self.prompt.options.variables,
        )
        async with setup.processes.open_episode(isolated) as agent, task_group() as tasks:
            calls = Calls(policy, self.group_seeds.within(self.number, "call"), trajectory, tasks)
            with setup.endpoint.base_url_for(calls) as base_url:
                arguments = self._row() | {"base_url": base_url, "model": MODEL}
                # The group shares this seed, so agents that draw a task all draw the same one.
                seed = self.group_seeds.of("agent")
                try:
                    reward = await agent.ask(
                        AgentHost.run, arguments, seed, timeout=config.episode_timeout
                    )
                except CallFailed as failure:
                    agent.retire_process_within(SECONDS_OF_USE_AFTER_A_CRASH)
                    if calls.context_is_full and type(failure) is CallFailed:
                        failure.kind = CONTEXT_IS_FULL
                    raise
        if not trajectory.turns:
            raise NoModelCall("the agent ended before any call to its `base_url` was answered")
        trajectory.turns[-1].reward = reward

    async def _take_turn(self, trajectory: Trajectory, context: np.ndarray) -> Sample:
        """Sample a response to these prompt ids, and append it to the trajectory."""
        seed = self.group_seeds.of(self.number, "turn", len(trajectory.turns))
        turn = await self._generate(context, seed, self.setup.config.max_new_tokens, ())
        text = self.setup.tokenizer.decode_response(turn.response_ids.tolist())
        trajectory.turns.append(turn)
        trajectory.transcript.append({"role": "assistant", "content": text})
        return turn

    async def _generate(
        self, context: np.ndarray, seed: int, max_new_tokens: int, extra_stops: Sequence[str]
    ) -> Sample:
        config = self.setup.config
        tokenizer = self.setup.tokenizer
        stop = [*config.stop, *extra_stops]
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
    async def _episode_deadline(self) -> AsyncIterator[None]:
        limit = self.setup.config.episode_timeout
        try:
            async with async_deadline(limit):
                yield
        except TimeoutError:
            message = f"the episode was ended after {limit:g} s (rollout.episode_timeout)"
            raise CallTimedOut(message) from None

    def _row(self) -> dict[str, Any]:
        return self.prompt.columns | {"prompt": self.prompt.content}

    def _origin_of_turn(self, turn_index: int) -> str:
        return f"{self.prompt.origin}, response {self.number + 1}, turn {turn_index + 1}"


@contextlib.contextmanager
def _failing_only_the_episode() -> Iterator[None]:
    """Turn a `UserError` about an environment's output into a failure of this episode alone.

    A `UserError` would stop the run. It still stops if every episode fails.
    """
    try:
        yield
    except UserError as error:
        raise CallFailed(str(error)) from None
