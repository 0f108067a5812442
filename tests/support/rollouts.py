"""Rollout files that try the awkward cases."""

import json

import numpy as np
import torch

from megatron_rl.data.sample import Sample
from megatron_rl.engine.verification.reference import load_reference, score_fully
from megatron_rl.model.architecture import Architecture
from tests.support.models import VOCAB

TEMPERATURE = 0.8


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make(kind, model_folder):
    rng, model = np.random.default_rng(1), load_reference(model_folder)
    rows = list(KINDS[kind](rng))
    for number, row in enumerate(rows):
        sample = Sample(
            row["prompt_ids"], row["response_ids"], sampling_mask=row.get("sampling_mask")
        )
        with torch.no_grad():
            *_, exact = score_fully(model, sample, TEMPERATURE)
        noise = rng.normal(row.pop("bias", 0), 0.2 if number % 3 else 0.02, len(exact))
        row["rollout_logprobs"] = np.minimum(exact.numpy() + noise, 0).tolist()
        if number % 7 == 3 and len(exact):
            row["rollout_logprobs"][-1] = None
        if kind in ("replayed", "flat") and hasattr(model.config, "num_experts_per_tok"):
            row["routed_experts"] = _routes(
                rng, row, Architecture.of(model.config).route_shape, leaves_last_out=number % 2
            )
    return rows


def _routes(rng, row, shape, leaves_last_out):
    """At random, so that samples disagree on every prefix that they share."""
    positions = len(row["prompt_ids"]) + len(row["response_ids"]) - leaves_last_out
    scores = rng.random((positions, shape.layers, shape.experts))
    return scores.argsort()[..., : shape.choices].tolist()


def _ids(rng, low, high):
    return rng.integers(VOCAB, size=rng.integers(low, high + 1)).tolist()


def _row(rng, group, prompt, response, **fields):
    mask = (rng.random(len(response)) < 0.8).astype(int).tolist()
    row = {"group_id": group, "prompt_ids": prompt, "response_ids": response, "loss_mask": mask}
    return row | {"reward": rng.random()} | fields


def _single_turn(rng):
    """Three steps of four groups."""
    system = _ids(rng, 3, 3)
    for group in range(12):
        prompt = system + _ids(rng, 0, 9) if group % 4 else _ids(rng, 1, 1)
        first = _ids(rng, 6, 12)
        yield _row(rng, group, prompt, first)
        yield _row(rng, group, prompt, first[:4] + _ids(rng, 1, 8))
        yield _row(rng, group, prompt, first if group % 2 else first[:3])
        yield _row(
            rng, group, prompt, _ids(rng, 1, 12), finish_reason="length" if group % 2 else "stop"
        )
        yield _row(
            rng,
            group,
            prompt,
            *([_ids(rng, 2, 5)] if group % 3 else [[]]),
            **({"reward": None} if group % 3 == 1 else {}),
        )


def _sparse(rng):
    """Four steps of four groups, in which most ranks and shards have nothing to do."""
    for group in range(16):
        step, prompt = group // 4, _ids(rng, 4, 4)
        last_only = {"loss_mask": [0, 0, 0, 0, 1], "bias": 0.0}
        if group == 0:  # one trainable token in the whole step
            yield _row(rng, group, prompt, _ids(rng, 5, 5), **last_only)
        elif step == 2:  # every token falls to the token mask
            yield _row(rng, group, prompt, _ids(rng, 5, 5), loss_mask=[0, 1, 1, 0, 0], bias=-2.0)
        elif step == 3:
            yield _row(rng, group, prompt, _ids(rng, 1, 6))
        yield _row(rng, group, prompt, _ids(rng, 3, 3), finish_reason="length")


def _multi_turn(rng):
    """Two steps of four groups. Each turn's prompt is the episode so far, and a tool's reply."""
    for group in range(8):
        task = _ids(rng, 2, 6)
        for trajectory in range(3):
            prompt, turns = task, 1 + (group + trajectory) % 3
            for turn in range(turns):
                response = _ids(rng, 3, 9)
                row = _row(rng, group, prompt, response, trajectory_id=trajectory)
                if turn < turns - 1:
                    row["reward"] = [None, 0.25][group % 2]
                if (group + turn + trajectory) % 7 == 2:
                    row["loss_mask"] = [0] * len(response)
                if (group, trajectory, turn) == (1, 1, 1):
                    row["finish_reason"] = "length"
                if (group, trajectory, turn) == (2, 2, turns - 1):
                    row["reward"] = None
                yield row
                prompt = prompt + response + _ids(rng, 1, 3)


def _replayed(rng):
    """Those turns after a common start, with sampling masks and each reward function's score."""
    system = _ids(rng, 2, 2)
    for number, row in enumerate(_multi_turn(rng)):
        row["prompt_ids"] = system + row["prompt_ids"]
        row["metadata"] = {"rewards": {"style": rng.random()}}
        if number % 5:
            row["sampling_mask"] = [
                [*_ids(rng, 0, 6), token] if rng.random() < 0.8 else None
                for token in row["response_ids"]
            ]
        yield row


def _unrewarded(rng):
    """Those turns with advantages, for each sample or for each token, in place of rewards."""
    for number, row in enumerate(_multi_turn(rng)):
        del row["reward"]
        yield row | {
            "advantages": rng.normal(size=len(row["response_ids"]) if number % 2 else ()).tolist()
        }


def _flat(rng):
    """Three steps of four groups, of which three, all four and one have equal rewards."""
    system = _ids(rng, 2, 2)
    for group in range(12):
        task = system + _ids(rng, 2, 6)
        # In the other groups one reward is the mean, so that it has no advantage either.
        for trajectory, reward in enumerate([0, 0.5, 1] if group in (2, 8, 9, 11) else [1, 1, 1]):
            first = _ids(rng, 6, 12)
            yield _row(rng, group, task, first, trajectory_id=trajectory, reward=reward)
            if group % 3 == 0:
                prompt = task + first + _ids(rng, 1, 3)
                yield _row(rng, group, prompt, _ids(rng, 3, 6), trajectory_id=trajectory, reward=0)


KINDS = {
    "flat": _flat,
    "single_turn": _single_turn,
    "sparse": _sparse,
    "multi_turn": _multi_turn,
    "replayed": _replayed,
    "unrewarded": _unrewarded,
}
