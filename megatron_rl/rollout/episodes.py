"""An episode is one coroutine, which goes at its own pace and returns a `Trajectory`."""

import asyncio
from dataclasses import dataclass

import numpy as np

from megatron_rl.config import RolloutConfig
from megatron_rl.data.prompts import Prompt
from megatron_rl.data.sample import Sample, Trajectory
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.inference.engine import Engine, Request
from megatron_rl.inference.routing import Affinity
from megatron_rl.rollout.environments import Environments
from megatron_rl.runtime.seeds import Seeds
from megatron_rl.runtime.worker import CallFailed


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
    seeds: Seeds
    affinity: Affinity

    async def play(self) -> Trajectory:
        """An episode that breaks off is unscored, and keeps the turns that it had."""
        trajectory, limit = (
            Trajectory(prompt=self.prompt.content),
            self.setup.config.episode_timeout,
        )
        status = {}
        try:
            async with asyncio.timeout(limit):
                if self.setup.environments is None:
                    await self._take_turn(trajectory, self.prompt.ids)
                else:
                    await self._converse(trajectory, self.setup.environments)
            return trajectory
        except CallFailed as failure:
            trajectory.error = str(failure)
        except TimeoutError:
            trajectory.error = f"it was ended after {limit:g} s (rollout.episode_timeout)"
            status = {"exit_status": "Timeout"}
        if not trajectory.turns:  # an empty turn stands for it, so that it is counted
            empty = Sample(self.prompt.ids, np.zeros(0), group_id=self.prompt.origin)
            trajectory.turns.append(empty)
        trajectory.turns[-1].reward = None
        trajectory.turns[-1].metadata |= status
        return trajectory

    async def _converse(self, trajectory: Trajectory, environments: Environments) -> None:
        """A turn's prompt is the last turn's ids and the observation's. None is encoded twice."""
        tokenizer, room = self.setup.tokenizer, self.setup.max_prompt_tokens
        async with environments.open() as environment:
            row = self.prompt.columns | {"prompt": self.prompt.content}
            trajectory.prompt = await environment.reset(row, self.seeds.of("reset"))
            origin = f"the environment's reset for {self.prompt.origin}"
            context = np.array(tokenizer.encode_prompt(trajectory.prompt, origin), np.int32)
            if len(context) > room:
                raise CallFailed(f"{origin} gave over {room} tokens")

            for number in range(self.setup.config.max_turns):
                turn = await self._take_turn(trajectory, context)
                response = tokenizer.decode_response(turn.response_ids.tolist())
                reply = await environment.step(response, self.seeds.of("step", number))
                turn.reward = reply.reward
                if reply.done:
                    return
                seen = tokenizer.encode_observation(
                    reply.observation,
                    chat=not isinstance(trajectory.prompt, str),
                    after_eos=not turn.truncated,
                    origin=f"the environment's reply to {turn.origin}",
                )
                context = np.concatenate([context, turn.response_ids, np.array(seen, np.int32)])
                if len(context) > room:
                    turn.metadata["exit_status"] = "ContextWindowExceededError"
                    return
            turn.metadata["exit_status"] = "MaxTurnsReached"

    async def _take_turn(self, trajectory: Trajectory, context: np.ndarray) -> Sample:
        setup, number = self.setup, len(trajectory.turns)
        stop_ids, seed = setup.tokenizer.eos_ids, self.seeds.of("turn", number)
        request = Request(context, setup.config.max_new_tokens, self.temperature, stop_ids, seed)
        completion = await setup.engine.generate(request, self.affinity)
        turn = Sample(
            prompt_ids=context,
            response_ids=np.array(completion.ids),
            rollout_logprobs=np.array(completion.logprobs, dtype=np.float32),
            finish_reason="stop" if completion.ids[-1] in stop_ids else "length",
            group_id=self.prompt.origin,
            trajectory_id=self.number,
            weights_version=completion.weights_version,
            origin=f"{self.prompt.origin}, response {self.number + 1}, turn {number + 1}",
        )
        trajectory.turns.append(turn)
        return turn
