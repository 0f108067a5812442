"""Random rollout files that contain the awkward cases, such as empty or unscored responses."""

import json

import numpy as np
import torch

from megatron_rl.data.sample import Sample
from megatron_rl.engine.verification.reference import score_with_mask
from megatron_rl.engine.verification.reference_model import load_reference
from megatron_rl.model.architecture import Architecture
from tests.support.designs import VOCAB

TEMPERATURE = 0.8
KINDS_WITH_ROUTES = ("replayed", "flat", "large_trees")


def write(path, rows):
    """Write dicts to a JSON Lines file, and return its path."""
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make(kind, model_folder):
    """Return the rows of one of `KINDS`, with logprobs as if a model had sampled them off-policy.

    The `rollout_logprobs` are the model's plus noise, whose mean is the row's `bias` if it has one.
    A few are missing. For an MoE model, the `KINDS_WITH_ROUTES` also get random routes.
    """
    rng = np.random.default_rng(1)
    model = load_reference(model_folder)
    route_shape = Architecture.of(model.config).route_shape
    rows = list(KINDS[kind](rng))
    for number, row in enumerate(rows):
        sample = Sample(
            row["prompt_ids"], row["response_ids"], sampling_mask=row.get("sampling_mask")
        )
        with torch.no_grad():
            *_, exact = score_with_mask(model, sample, TEMPERATURE)
        noise = rng.normal(row.pop("bias", 0), 0.2 if number % 3 else 0.02, len(exact))
        row["rollout_logprobs"] = np.minimum(exact.numpy() + noise, 0).tolist()
        if number % 7 == 3 and len(exact):
            row["rollout_logprobs"][-1] = None
        if kind in KINDS_WITH_ROUTES and route_shape.layers:
            row["routed_experts"] = _routes(rng, row, route_shape, leaves_last_out=number % 2)
    return rows


def pairs():
    """Return 12 preference pairs of token ids, in which every third pair has the same prompt."""
    rng = np.random.default_rng(0)

    def ids(most):
        return rng.integers(5, VOCAB, rng.integers(1, most + 1)).tolist()

    common_prompt = ids(12)
    rows = [
        {
            "prompt_ids": ids(24) if number % 3 else common_prompt,
            "chosen_ids": ids(14),
            "rejected_ids": ids(14),
        }
        for number in range(12)
    ]
    rows[1]["rejected_ids"] = rows[1]["chosen_ids"] + [7, 8]
    rows[2]["rejected_ids"] = [rows[2]["chosen_ids"][0], 9]
    rows[4]["rejected_ids"] = rows[4]["chosen_ids"]
    return rows


def _routes(rng, row, shape, leaves_last_out):
    """Return random expert choices, so that samples disagree even on a prefix that they share."""
    positions = len(row["prompt_ids"]) + len(row["response_ids"]) - leaves_last_out
    scores = rng.random((positions, shape.layers, shape.experts))
    return scores.argsort()[..., : shape.choices].tolist()


def _ids(rng, low, high):
    """Return between `low` and `high` random token ids, both included."""
    return rng.integers(VOCAB, size=rng.integers(low, high + 1)).tolist()


def _row(rng, group, prompt, response, **fields):
    mask = (rng.random(len(response)) < 0.8).astype(int).tolist()
    row = {"group_id": group, "prompt_ids": prompt, "response_ids": response, "loss_mask": mask}
    return row | {"reward": rng.random()} | fields


def _single_turn(rng):
    """Yield three steps of four groups, whose responses branch from, repeat or cut one another."""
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
        if group % 3 == 0:
            yield _row(rng, group, prompt, [])
        elif group % 3 == 1:
            yield _row(rng, group, prompt, _ids(rng, 2, 5), reward=None)
        else:
            yield _row(rng, group, prompt, _ids(rng, 2, 5))


def _sparse(rng):
    """Yield four steps of four groups, in which most ranks and shards have nothing to do."""
    for group in range(16):
        step = group // 4
        prompt = _ids(rng, 4, 4)
        last_only = {"loss_mask": [0, 0, 0, 0, 1], "bias": 0.0}
        if group == 0:  # The whole step has one trainable token.
            yield _row(rng, group, prompt, _ids(rng, 5, 5), **last_only)
        elif step == 2:  # The token mask removes every token.
            yield _row(rng, group, prompt, _ids(rng, 5, 5), loss_mask=[0, 1, 1, 0, 0], bias=-2.0)
        elif step == 3:
            yield _row(rng, group, prompt, _ids(rng, 1, 6))
        yield _row(rng, group, prompt, _ids(rng, 3, 3), finish_reason="length")


def _multi_turn(rng):
    """Yield two steps of four groups. A turn's prompt is the episode so far and a tool's reply."""
    for group in range(8):
        task = _ids(rng, 2, 6)
        for trajectory in range(3):
            prompt = task
            turns = 1 + (group + trajectory) % 3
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
    """Yield multi-turn rows with a common system prompt, sampling masks and a `style` score."""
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
    """Yield multi-turn rows that have advantages, per sample or per token, instead of rewards."""
    for number, row in enumerate(_multi_turn(rng)):
        del row["reward"]
        yield row | {
            "advantages": rng.normal(size=len(row["response_ids"]) if number % 2 else ()).tolist()
        }


def _flat(rng):
    """Yield three steps of four groups. Three, then four, then one of them have equal rewards."""
    system = _ids(rng, 2, 2)
    for group in range(12):
        task = system + _ids(rng, 2, 6)
        # Where rewards differ, one equals the mean, so that its advantage is zero too.
        for trajectory, reward in enumerate([0, 0.5, 1] if group in (2, 8, 9, 11) else [1, 1, 1]):
            first = _ids(rng, 6, 12)
            yield _row(rng, group, task, first, trajectory_id=trajectory, reward=reward)
            if group % 3 == 0:
                prompt = task + first + _ids(rng, 1, 3)
                yield _row(rng, group, prompt, _ids(rng, 3, 6), trajectory_id=trajectory, reward=0)


def _large_trees(rng):
    """Yield two steps of four groups, of which three are far too large for 64 positions.

    The first two groups have a long prompt, and the second has equal rewards. The third is an
    episode whose history keeps only the end of each response, so its tree is a comb.
    """
    for first in (0, 4):
        system = _ids(rng, 3, 3)
        for group, fields in [(first, {}), (first + 1, {"reward": 1.0})]:
            prompt = system + _ids(rng, 70, 90)
            start = _ids(rng, 4, 4)
            for number in range(6):
                yield _row(rng, group, prompt, start * (number % 2) + _ids(rng, 20, 30), **fields)
        prompt = system + _ids(rng, 5, 5)
        for _ in range(20):
            response = _ids(rng, 8, 16)
            yield _row(rng, first + 2, prompt, response, trajectory_id=0)
            prompt = prompt + response[-2:] + _ids(rng, 1, 3)
        yield _row(rng, first + 2, prompt[:8], _ids(rng, 3, 6), trajectory_id=1)
        # This sample follows the history, but is trained from its start, so it reads no trunk.
        yield _row(rng, first + 2, prompt[:1], prompt[1:30], trajectory_id=2, loss_mask=[1] * 29)
        for _ in range(2):
            yield _row(rng, first + 3, system, _ids(rng, 3, 6))


KINDS = {
    "large_trees": _large_trees,
    "flat": _flat,
    "single_turn": _single_turn,
    "sparse": _sparse,
    "multi_turn": _multi_turn,
    "replayed": _replayed,
    "unrewarded": _unrewarded,
}
