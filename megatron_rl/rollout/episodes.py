"""An episode is one coroutine, which goes at its own pace and returns a `Trajectory`."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_rl.config import RolloutConfig
from megatron_rl.data.prompts import Prompt
from megatron_rl.data.sample import Sample, Trajectory
from megatron_rl.data.tokenizer import Tokenizer, TooLong
from megatron_rl.inference.engine import Engine, Request
from megatron_rl.inference.routing import Affinity
from megatron_rl.rollout.environments import Environments
from megatron_rl.runtime.errors import CallFailed, ProcessLost, UserError
from megatron_rl.runtime.seeds import Seeds


@dataclass(frozen=True)
class Setup:
    """What all episodes of a run have in common."""

    config: RolloutConfig
    engine: Engine
    tokenizer: Tokenizer
    environments: Environments | None
    max_prompt_tokens: int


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

    async def play(self) -> Trajectory:
        """An episode that breaks off is unscored, and keeps the turns that it had."""
        trajectory = Trajectory(prompt=self.prompt.content)
        limit, status = self.setup.config.episode_timeout, {}
        try:
            async with asyncio.timeout(limit):
                if self.setup.environments is None:
                    await self._take_turn(trajectory, self.prompt.ids)
                    return trajectory
                try:
                    await self._converse(trajectory, self.setup.environments, alone=False)
                except ProcessLost as lost:  # most likely to another episode's fault
                    trajectory = Trajectory(prompt=self.prompt.content, replayed_after=str(lost))
                    await self._converse(trajectory, self.setup.environments, alone=True)
            return trajectory
        except CallFailed as failure:
            trajectory.error = str(failure)
        except TimeoutError:
            trajectory.error = f"it was ended after {limit:g} s (rollout.episode_timeout)"
            status = {"exit_status": "Timeout"}
        if not trajectory.turns:  # an empty turn stands for it, so that it is counted
            names: dict[str, Any] = {"group_id": self.prompt.origin, "trajectory_id": self.number}
            trajectory.turns.append(Sample(self.prompt.ids, np.zeros(0), **names))
        trajectory.turns[-1].reward = None
        trajectory.turns[-1].metadata |= status
        return trajectory

    async def _converse(
        self, trajectory: Trajectory, environments: Environments, alone: bool
    ) -> None:
        """A turn's prompt is the last turn's ids and the observation's. None is encoded twice."""
        tokenizer, room = self.setup.tokenizer, self.setup.max_prompt_tokens
        async with environments.open(alone) as environment:
            # A group's episodes are compared with one another, so they must draw the same task.
            row = self.prompt.columns | {"prompt": self.prompt.content}
            trajectory.prompt = await environment.reset(row, self.group_seeds.of("reset"))
            origin = f"the environment's reset for {self.prompt.origin}"
            with _costing_one_episode():
                first = tokenizer.encode_prompt(
                    trajectory.prompt, origin, self.prompt.options, room
                )
                if not first:
                    raise UserError(f"{origin} is empty")
            context = np.array(first, np.int32)
            chat = None if isinstance(trajectory.prompt, str) else self.prompt.options

            for number in range(self.setup.config.max_turns):
                turn = await self._take_turn(trajectory, context)
                ids = turn.response_ids.tolist()
                seed = self.group_seeds.of(self.number, "step", number)
                reply = await environment.step(tokenizer.decode_response(ids), seed)
                turn.reward = reply.reward
                if reply.done:
                    return
                with _costing_one_episode():
                    try:
                        seen = tokenizer.encode_observation(
                            reply.observation,
                            chat,
                            after_eos=tokenizer.ends_with_eos(ids),
                            origin=f"the environment's reply to {turn.origin}",
                            limit=room - len(context) - len(ids),
                        )
                    except TooLong:
                        turn.metadata["exit_status"] = "ContextWindowExceededError"
                        return
                context = np.concatenate([context, turn.response_ids, np.array(seen, np.int32)])
            turn.metadata["exit_status"] = "MaxTurnsReached"

    async def _take_turn(self, trajectory: Trajectory, context: np.ndarray) -> Sample:
        setup, number = self.setup, len(trajectory.turns)
        tokenizer, config = setup.tokenizer, setup.config
        seed = self.group_seeds.of(self.number, "turn", number)
        request = Request(
            context, config.max_new_tokens, self.temperature, tokenizer.eos_ids, seed, config.stop
        )
        completion = await setup.engine.generate(request, self.affinity)
        ids = completion.ids
        has_ended = tokenizer.ends_with_eos(ids) or tokenizer.ends_with_stop(ids, config.stop)
        turn = Sample(
            prompt_ids=context,
            response_ids=np.array(ids),
            rollout_logprobs=np.array(completion.logprobs, dtype=np.float32),
            finish_reason="stop" if has_ended else "length",
            group_id=self.prompt.origin,
            trajectory_id=self.number,
            weights_version=completion.weights_version,
            origin=f"{self.prompt.origin}, response {self.number + 1}, turn {number + 1}",
        )
        trajectory.turns.append(turn)
        return turn


@contextlib.contextmanager
def _costing_one_episode() -> Iterator[None]:
    """What an environment gave is no mistake in the data. If all episodes fail, the run ends."""
    try:
        yield
    except UserError as error:
        raise CallFailed(str(error)) from None
