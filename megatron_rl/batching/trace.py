"""A few groups of a step, token by token, with what the trainer computed for each."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_rl.algorithms.corrections import MASKS
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.filters import FilterCounts
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.sample import (
    Group,
    Sample,
    Trajectory,
    common_length,
    reward_scores,
    trajectories,
)

FORMAT_VERSION = 2
# Whatever is longer keeps its start and its end.
EPISODES_A_GROUP, TURNS_AN_EPISODE, TOKENS_AN_EPISODE = 16, 64, 2048
TOKENS_A_RESPONSE, TOKENS_A_PROMPT = 1024, 512
# Some templates end a prompt with a few tokens, such as `<think>`, that history does not keep.
_TOKENS_OF_AN_OPENING = 4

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
            episodes = trajectories(group)
            chosen = most_telling_first([_plain(each.reward) for each in episodes])
            samples = [
                {"trajectory": index + 1} | turn
                for index in sorted(chosen[:EPISODES_A_GROUP])
                for turn in self._describe(episodes[index], counts, batch, tokenizer)
            ]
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
        self, episode: Trajectory, counts: FilterCounts, batch: Batch, tokenizer: Tokenizer
    ) -> list[dict[str, Any]]:
        shown = _both_ends(len(episode.turns), TURNS_AN_EPISODE)
        turns = {int(index) + 1: episode.turns[index] for index in shown}
        room = min(TOKENS_AN_EPISODE // len(turns), TOKENS_A_RESPONSE)
        reward = episode.reward
        outcome = {
            "reward": _plain(reward),
            "rewards": {
                name: _plain(score) for name, score in reward_scores(episode.turns[-1]).items()
            },
            "exit_status": episode.exit_status,
        }
        described = []
        for number, turn in turns.items():
            parent, shared = _parent(turn, {n: each for n, each in turns.items() if n < number})
            described.append(
                {"turn": number, "parent": parent, "finish_reason": turn.finish_reason}
                | outcome
                | _prompt(turn.prompt_ids[shared:], tokenizer)
                | self._response(
                    turn, room, _fates(turn, turn in batch.sequences, counts), batch, tokenizer
                )
            )
        return described

    def _response(
        self, sample: Sample, room: int, fates: np.ndarray, batch: Batch, tokenizer: Tokenizer
    ) -> dict[str, Any]:
        logprobs, shown = sample.rollout_logprobs, _both_ends(len(sample.response_ids), room)
        texts = tokenizer.spell(sample.response_ids[shown])
        tokens = {
            index: {
                "text": text,
                "fate": fates[index],
                "rollout_logprob": None if logprobs is None else _plain(logprobs[index]),
            }
            for index, text in zip(shown.tolist(), texts, strict=True)
        }
        if (sequence := batch.sequences.get(sample)) is not None:
            sequence.trace_slot = len(self._slots)
            self._slots += map(tokens.get, sequence.trainable_positions - len(sample.prompt_ids))
        left_out = len(sample.response_ids) - len(tokens)
        gap_at = len(tokens) // 2 if left_out else len(tokens)
        return {"tokens": list(tokens.values()), "tokens_left_out": left_out, "gap_at": gap_at}


def most_telling_first(rewards: Sequence[float | None]) -> list[int]:
    """The places of the best episode, the worst, one that is unscored, and then the others."""
    scored = {place: reward for place, reward in enumerate(rewards) if reward is not None}
    first = [pick(scored, key=scored.__getitem__) for pick in (max, min) if scored]
    first += [place for place in range(len(rewards)) if place not in scored][:1]
    return list(dict.fromkeys([*first, *range(len(rewards))]))


def _both_ends(length: int, most: int) -> np.ndarray:
    places, half = np.arange(length), most // 2
    return places if length <= most else np.concatenate([places[:half], places[-half:]])


def _parent(turn: Sample, earlier: dict[int, Sample]) -> tuple[int | None, int]:
    """The turn that this one continues, if any, and how many tokens it takes over from that."""
    parent, most = None, 0
    for number, each in earlier.items():
        shared = common_length(np.append(each.prompt_ids, each.response_ids), turn.prompt_ids)
        continues = shared + _TOKENS_OF_AN_OPENING >= len(each.prompt_ids)
        if continues and len(turn.prompt_ids) > len(each.prompt_ids) and shared >= max(most, 1):
            parent, most = number, shared
    return parent, most


def _prompt(ids: np.ndarray, tokenizer: Tokenizer) -> dict[str, Any]:
    left_out = max(len(ids) - TOKENS_A_PROMPT, 0)
    start = TOKENS_A_PROMPT // 2 if left_out else 0
    return {
        "prompt_start": tokenizer.decode(ids[:start]),
        "prompt_tokens_left_out": left_out,
        "prompt": tokenizer.decode(ids[start + left_out :]),
    }


def _fates(sample: Sample, is_trained: bool, counts: FilterCounts) -> np.ndarray:
    """Each token's. The trainer reports on the trainable ones, except in the critic's warm-up."""
    untrained = "critic_warm_up" if is_trained else "unscored"
    fates = np.where(sample.trainable, untrained, "loss_mask").astype(object)
    for name, tokens in counts.by_sample.get(sample, {}).items():
        fates[tokens] = name
    return fates


def _plain(number: float) -> float | None:
    return round(float(number), 6) if math.isfinite(number) else None
