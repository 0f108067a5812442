"""Prompts, an engine and reward functions together make groups of samples."""

from collections.abc import Callable, Sequence

import numpy as np

from megatron_rl.config import Config
from megatron_rl.errors import UserError
from megatron_rl.rollout.engines import Engine, Sampling
from megatron_rl.rollout.prompts import Prompt, load_prompts
from megatron_rl.rollout.rewards import Rewards
from megatron_rl.samples.record import Group, Sample
from megatron_rl.samples.text import Tokenizer


class Sampler:
    def __init__(
        self, config: Config, tokenizer: Tokenizer, context: int, start_engine: Callable[[], Engine]
    ) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._rewards = Rewards(config.rewards)
        room = context - config.rollout.max_new_tokens
        if room < 1:
            raise UserError(
                f"rollout.max_new_tokens is {config.rollout.max_new_tokens}, which leaves no room "
                f"for a prompt in the model's context of {context}"
            )
        self._max_prompt_tokens = min(config.data.max_prompt_tokens or room, room)
        self.prompts = self._load(config.data.path, "train")
        self._held_out = self._load(config.data.eval_path, "eval")
        self.engine = start_engine()

    def sample(self, indices: Sequence[int], seed: int) -> list[Group]:
        rollout = self._config.rollout
        prompts = [self.prompts[index] for index in indices]
        return self._roll_out(prompts, rollout.group_size, rollout.temperature, seed)

    def sample_held_out(self, seed: int) -> list[Group]:
        return self._roll_out(self._held_out, 1, self._config.eval.temperature, seed)

    def _load(self, name: str | None, split: str) -> list[Prompt]:
        if name is None:
            return []
        key = self._config.data.prompt_key
        prompts = load_prompts(name, key, self._tokenizer, self._max_prompt_tokens, split)
        columns = dict.fromkeys(column for prompt in prompts for column in prompt.columns)
        self._rewards.check(columns, name)
        for prompt in prompts:
            prompt.columns.update(columns | prompt.columns)
        return prompts

    def _roll_out(
        self, prompts: Sequence[Prompt], responses: int, temperature: float, seed: int
    ) -> list[Group]:
        stop_ids = self._tokenizer.eos_ids
        sampling = Sampling(
            responses, self._config.rollout.max_new_tokens, temperature, stop_ids, seed
        )
        generated = self.engine.generate([prompt.ids for prompt in prompts], sampling)
        groups = [
            [
                Sample(
                    prompt_ids=prompt.ids,
                    response_ids=np.array(completion.ids),
                    rollout_logprobs=np.array(completion.logprobs, dtype=np.float32),
                    finish_reason="stop" if completion.ids[-1] in stop_ids else "length",
                    group_id=prompt.origin,
                    origin=f"response {number} to {prompt.origin}",
                )
                for number, completion in enumerate(completions, 1)
            ]
            for prompt, completions in zip(prompts, generated, strict=True)
        ]
        self._score(
            [(p, sample) for p, group in zip(prompts, groups, strict=True) for sample in group]
        )
        return groups

    def _score(self, pairs: Sequence[tuple[Prompt, Sample]]) -> None:
        ids = [sample.response_ids.tolist() for _, sample in pairs]
        texts = map(self._tokenizer.decode_response, ids)
        totals, parts = self._rewards.score(
            {
                "prompts": [prompt.content for prompt, _ in pairs],
                "completions": [
                    text
                    if isinstance(prompt.content, str)
                    else [{"role": "assistant", "content": text}]
                    for (prompt, _), text in zip(pairs, texts, strict=True)
                ],
                "completion_ids": ids,
                **{
                    name: [prompt.columns[name] for prompt, _ in pairs]
                    for name in pairs[0][0].columns
                },
            }
        )
        for index, (_, sample) in enumerate(pairs):
            sample.reward = float(totals[index])
            sample.metadata["rewards"] = {
                name: float(scores[index]) for name, scores in parts.items()
            }


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Each function's mean, unweighted, over the responses that it scored."""
    scores: dict[str, list[float]] = {}
    for group in groups:
        for sample in group:
            for name, score in sample.metadata["rewards"].items():
                scores.setdefault(name, []).append(score)
    return {f"reward/{name}": finite_mean(values) for name, values in scores.items()}


def finite_mean(values: Sequence[float]) -> float:
    finite = [value for value in values if np.isfinite(value)]
    return sum(finite) / len(finite) if finite else np.nan
