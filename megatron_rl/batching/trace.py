"""A few groups of a step, token by token, with what the trainer computed for each."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_rl.algorithms.corrections import MASKS
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.filters import FilterCounts
from megatron_rl.data.sample import Group, Sample, trajectories
from megatron_rl.data.tokenizer import Tokenizer

FORMAT_VERSION = 1
SAMPLES_PER_GROUP, RESPONSE_TOKENS, PROMPT_TOKENS = 16, 1024, 128

Traced = tuple[np.ndarray, np.ndarray]
"""One rank's slots, and for each: logprob, old logprob, advantage and `Correction.masked_by`."""


class Trace:
    """Gives each traced sequence a run of slots, which the ranks that own its tokens fill."""

    def __init__(
        self,
        groups: Sequence[Group],
        counts: FilterCounts,
        batch: Batch,
        tokenizer: Tokenizer,
    ) -> None:
        self._groups: list[dict[str, Any]] = []
        self._slots: list[dict[str, Any] | None] = []
        for group in groups:
            samples: list[dict[str, Any]] = []
            for number, trajectory in enumerate(trajectories(group), 1):
                reward, room = trajectory.reward, SAMPLES_PER_GROUP - len(samples)
                for turn, sample in enumerate(trajectory.turns[:room], 1):
                    described = self._describe(
                        sample, _fates(sample, reward, counts), batch, tokenizer
                    )
                    samples.append(
                        {"trajectory": number, "turn": turn, "reward": _plain(reward)} | described
                    )
            self._groups.append({"id": str(group[0].group_id), "samples": samples})

    def filled(self, reports: Sequence[Traced], histogram: list[int] | None) -> dict[str, Any]:
        for slots, rows in reports:
            for slot, (logprob, old, advantage, masked_by) in zip(
                slots, rows.tolist(), strict=True
            ):
                if (token := self._slots[slot]) is not None:
                    token |= {
                        "logprob": _plain(logprob),
                        "old_logprob": _plain(old),
                        "advantage": _plain(advantage),
                    }
                    token["fate"] = ("kept", *MASKS)[int(masked_by)]
        return {"format_version": FORMAT_VERSION, "histogram": histogram, "groups": self._groups}

    def _describe(
        self, sample: Sample, fates: np.ndarray, batch: Batch, tokenizer: Tokenizer
    ) -> dict[str, Any]:
        logprobs = sample.rollout_logprobs
        tokens = [
            {
                "text": text,
                "fate": fates[index],
                "rollout_logprob": None if logprobs is None else _plain(logprobs[index]),
            }
            for index, text in enumerate(tokenizer.spell(sample.response_ids[:RESPONSE_TOKENS]))
        ]
        if (sequence := batch.sequences.get(sample)) is not None:
            sequence.trace_slot = len(self._slots)
            positions = sequence.trainable_positions - len(sample.prompt_ids)
            self._slots += [tokens[index] if index < len(tokens) else None for index in positions]
        return {
            "prompt": "".join(tokenizer.spell(sample.prompt_ids[-PROMPT_TOKENS:])),
            "prompt_tokens_left_out": max(len(sample.prompt_ids) - PROMPT_TOKENS, 0),
            "finish_reason": sample.finish_reason,
            "tokens": tokens,
            "tokens_left_out": len(sample.response_ids) - len(tokens),
        }


def _fates(sample: Sample, reward: float, counts: FilterCounts) -> np.ndarray:
    """Each token's. The trainer reports on the trainable ones, except in the critic's warm-up."""
    untrained = "unscored" if math.isnan(reward) else "critic_warm_up"
    fates = np.where(sample.trainable, untrained, "loss_mask").astype(object)
    for name, tokens in counts.by_sample.get(sample, {}).items():
        fates[tokens] = name
    return fates


def _plain(number: float) -> float | None:
    return round(float(number), 6) if math.isfinite(number) else None
