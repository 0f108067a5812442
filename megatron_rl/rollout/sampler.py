"""Prompts, an engine, an environment and reward functions together make groups of samples."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np

from megatron_rl.config import Config
from megatron_rl.data.prompts import Prompt, load_prompts
from megatron_rl.data.sample import Group
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.inference.engine import Completion, Engine, Request, Sampling
from megatron_rl.rollout.environments import Environments
from megatron_rl.rollout.episodes import Episode, Player, take_turns
from megatron_rl.rollout.rewards import Rewards
from megatron_rl.runtime.errors import UserError


class Sampler:
    def __init__(
        self, config: Config, tokenizer: Tokenizer, context: int, start_engine: Callable[[], Engine]
    ) -> None:
        self._config, self._tokenizer, rollout = config, tokenizer, config.rollout
        self._rewards = Rewards(config.rewards, rollout.hook_timeout)
        self._environments = rollout.environment and Environments(
            rollout.environment, rollout.hook_timeout
        )
        self._fit_to(context)
        self._engine = start_engine()
        if self._engine.context is not None and self._engine.context < context:
            self._fit_to(self._engine.context)

    def sample(self, indices: Sequence[int], state: SimpleNamespace, seed: int) -> list[Group]:
        """`state` reaches the reward functions as `trainer_state`."""
        rollout = self._config.rollout
        prompts = [self.prompts[index] for index in indices]
        return self._roll_out(prompts, rollout.group_size, rollout.temperature, state, seed)

    def sample_held_out(self, state: SimpleNamespace, seed: int) -> list[Group]:
        return self._roll_out(self._held_out, 1, self._config.eval.temperature, state, seed)

    def close(self) -> None:
        self._rewards.close()
        if self._environments:
            self._environments.close()

    def _fit_to(self, context: int) -> None:
        """Load the prompts that leave room for a response."""
        rollout, data = self._config.rollout, self._config.data
        self._room = context - rollout.max_new_tokens
        if self._room < 1:
            raise UserError(
                f"rollout.max_new_tokens is {rollout.max_new_tokens}, which leaves no room "
                f"for a prompt in a context of {context}"
            )
        self.prompts, self._held_out = (
            self._load(data.path, "train"),
            self._load(data.eval_path, "eval"),
        )
        self._player = self._environments and Player(
            self._environments, self._tokenizer, rollout.max_turns, self._room
        )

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

    def _roll_out(
        self,
        prompts: Sequence[Prompt],
        size: int,
        temperature: float,
        state: SimpleNamespace,
        seed: int,
    ) -> list[Group]:
        def generate(requests: Sequence[Request], turn: int) -> list[Completion]:
            limit, stop_ids = self._config.rollout.max_new_tokens, self._tokenizer.eos_ids
            return self._engine.generate(
                requests, Sampling(limit, temperature, stop_ids, seed + turn)
            )

        episodes = [
            Episode(prompt, group, number, prompt.ids, prompt.content)
            for group, prompt in enumerate(prompts)
            for number in range(size)
        ]
        if self._player:
            self._player.play(episodes, generate, seed)
        else:
            take_turns(episodes, generate, self._tokenizer)
        self._score([episode for episode in episodes if not episode.error], state, seed)
        groups: list[Group] = [[] for _ in prompts]
        for episode in episodes:
            groups[episode.group] += episode.steps
        return groups

    def _score(self, episodes: Sequence[Episode], state: SimpleNamespace, seed: int) -> None:
        """The functions judge an episode's last response, and add to what the environment gave."""
        if not episodes:
            return
        ids = [episode.steps[-1].response_ids.tolist() for episode in episodes]
        texts = map(self._tokenizer.decode_response, ids)
        columns = {
            "prompts": [episode.opening for episode in episodes],
            "completions": [
                text
                if isinstance(episode.opening, str)
                else [{"role": "assistant", "content": text}]
                for episode, text in zip(episodes, texts, strict=True)
            ],
            "completion_ids": ids,
            **{
                name: [e.prompt.columns[name] for e in episodes]
                for name in episodes[0].prompt.columns
            },
        }
        for episode, score in zip(episodes, self._rewards.score(columns, state, seed), strict=True):
            last = episode.steps[-1]
            last.metadata |= score.extra | {"rewards": score.parts, "reward_failed": score.failed}
            if score.failed or not np.isnan(score.total):
                last.reward = (last.reward or 0.0) + score.total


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
    finite = [value for value in values if np.isfinite(value)]
    return sum(finite) / len(finite) if finite else np.nan
