"""Playing episodes. A turn's prompt is the ids of the last turn, and the observation's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from megatron_rl.data.prompts import Prompt
from megatron_rl.data.sample import Sample
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.rollout.environments import Environments, Reply, Text
from megatron_rl.runtime.hooks import Failures

Generate = Callable[[Sequence[Request], int], list[Completion]]
"""Given the requests and the turn's number."""


@dataclass(eq=False)
class Episode:
    prompt: Prompt
    group: int
    number: int
    """Within its group."""
    context: np.ndarray
    """What the model sees next."""
    opening: Text
    """The first prompt, as text."""
    steps: list[Sample] = field(default_factory=list)
    error: str | None = None

    def take_turn(self, completion: Completion, stop_ids: Sequence[int]) -> None:
        sample = Sample(
            prompt_ids=self.context,
            response_ids=np.array(completion.ids),
            rollout_logprobs=np.array(completion.logprobs, dtype=np.float32),
            finish_reason="stop" if completion.ids[-1] in stop_ids else "length",
            group_id=self.prompt.origin,
            trajectory_id=self.number,
            origin=f"{self.prompt.origin}, response {self.number + 1}, turn {len(self.steps) + 1}",
        )
        self.steps.append(sample)


def take_turns(
    episodes: Sequence[Episode], generate: Generate, tokenizer: Tokenizer, turn: int = 0
) -> None:
    requests = [Request(episode.context, episode.group) for episode in episodes]
    for episode, completion in zip(episodes, generate(requests, turn), strict=True):
        episode.take_turn(completion, tokenizer.eos_ids)


@dataclass(frozen=True)
class Player:
    environments: Environments
    tokenizer: Tokenizer
    max_turns: int
    max_prompt_tokens: int
    failures: Failures = field(default_factory=lambda: Failures("the environment", "episode"))

    def play(self, episodes: Sequence[Episode], generate: Generate, seed: int) -> None:
        rows = [episode.prompt.columns | {"prompt": episode.prompt.content} for episode in episodes]
        replies = self.environments.reset(rows, seed)
        running = {
            n: episode for n, episode in enumerate(episodes) if self._begin(episode, replies[n])
        }
        for turn in range(self.max_turns):
            if not running:
                break
            take_turns(list(running.values()), generate, self.tokenizer, turn)
            said = {
                n: self.tokenizer.decode_response(e.steps[-1].response_ids.tolist())
                for n, e in running.items()
            }
            answered = zip(running.items(), self.environments.step(said), strict=True)
            running = {
                n: episode for (n, episode), reply in answered if self._continue(episode, reply)
            }
        for episode in running.values():
            episode.steps[-1].metadata["exit_status"] = "MaxTurnsReached"
        self._report_errors(episodes)

    def _begin(self, episode: Episode, reply: Reply) -> bool:
        episode.error = reply.error
        if reply.error is None:
            episode.opening = reply.observation
            origin = f"the environment's reset for {episode.prompt.origin}"
            episode.context = np.array(self.tokenizer.encode_prompt(reply.observation, origin))
            if len(episode.context) > self.max_prompt_tokens:
                episode.error = f"{origin} gave over {self.max_prompt_tokens} tokens"
        if episode.error:
            # An empty step stands for it, so that it is counted as unscored.
            episode.steps.append(
                Sample(episode.prompt.ids, np.zeros(0), group_id=episode.prompt.origin)
            )
        return episode.error is None

    def _continue(self, episode: Episode, reply: Reply) -> bool:
        last = episode.steps[-1]
        last.reward, episode.error = reply.reward, reply.error
        if reply.done:
            return False
        seen = self.tokenizer.encode_observation(
            reply.observation,
            chat=not isinstance(episode.opening, str),
            after_eos=not last.truncated,
            origin=f"the environment's reply to {last.origin}",
        )
        episode.context = np.concatenate(
            [last.prompt_ids, last.response_ids, np.array(seen, np.int32)]
        )
        if len(episode.context) > self.max_prompt_tokens:
            last.metadata["exit_status"] = "ContextWindowExceededError"
            return False
        return True

    def _report_errors(self, episodes: Sequence[Episode]) -> None:
        errors = [episode.error for episode in episodes if episode.error]
        self.failures.note(errors, len(episodes), len({episode.group for episode in episodes}))
