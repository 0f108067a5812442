"""`RolloutFiles` reads the rollouts that slime, miles and SkyRL save."""

import json
from pathlib import Path

import pytest
import torch

from megatron_rl import RolloutFiles, UserError
from megatron_rl.data.sample import trajectories

SLIME = {
    "group_index": 3,
    "tokens": [5, 6, 7, 8, 9],
    "response_length": 2,
    "prompt": "ignored",
    "response": "ignored",
    "reward": 1.0,
    "loss_mask": None,
    "rollout_log_probs": [-0.5, -1.0],
    "status": "completed",
    "remove_sample": False,
    "metadata": {"exit_status": "Submitted"},
}


def save_dump(path, *samples):
    torch.save({"rollout_id": 0, "samples": list(samples)}, path)
    return path


def test_a_slime_dump_gives_its_ids_rewards_statuses_and_masks(tmp_path):
    changes = [
        {},
        {"status": "truncated", "reward": {"score": 0.5}},
        {"remove_sample": True, "loss_mask": [1, 1]},
        {"status": "aborted"},
    ]
    path = save_dump(tmp_path / "0.pt", *(SLIME | change for change in changes))
    ((first, second, third, fourth),) = RolloutFiles(path)
    assert (first.prompt_ids.tolist(), first.response_ids.tolist()) == ([5, 6, 7], [8, 9])
    assert (first.rollout_logprobs.tolist(), first.metadata) == ([-0.5, -1], SLIME["metadata"])
    assert (second.truncated, second.reward, fourth.reward) == (True, 0.5, None)
    assert (first.trainable.tolist(), third.trainable.tolist()) == ([True, True], [False, False])


def test_a_dictionary_of_rewards_needs_a_key(tmp_path):
    path = save_dump(tmp_path / "0.pt", SLIME | {"reward": {"score": -1, "acc": False}})
    with pytest.raises(UserError, match=r"sample 1: .*score, acc: set rollout.reward_key"):
        RolloutFiles(path)
    assert RolloutFiles(path, reward_key="score")[0][0].reward == -1


def test_a_dump_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(UserError, match="more than plain data"):
        RolloutFiles(save_dump(tmp_path / "0.pt", SLIME | {"metadata": Payload()}))
    assert not (tmp_path / "ran").exists()


SKYRL = {
    "prompt_token_ids": [[1], [1, 2, 3], [1], [4]],
    "response_ids": [[2], [4, 5], [6], [7]],
    "rewards": [[0.0], [0.25, 0.75], [0.0], [0.5]],
    "loss_masks": [[1], [0, 1], [1], [1]],
    "stop_reasons": ["stop", "stop", "length", "stop"],
    "rollout_metrics": {"ignored": 1},
    "rollout_logprobs": None,
    "is_last_step": [False, True, True, True],
}


@pytest.mark.parametrize(
    "ids",
    [
        ["q_a_0", "q_a_0", "q_a_1", "q_b_0"],
        [
            {"instance_id": name, "repetition_id": int(n)}
            for name, n in zip("aaab", "0010", strict=True)
        ],
    ],
)
def test_skyrl_output_is_split_into_groups_and_episodes(ids, tmp_path):
    (tmp_path / "out.json").write_text(json.dumps(SKYRL | {"trajectory_ids": ids}, indent=1))
    first, second = RolloutFiles(tmp_path / "out.json")
    assert [episode.turn_rewards for episode in trajectories(first)] == [[0, 1], [0]]
    assert (first[1].loss_mask.tolist(), first[2].truncated, len(second)) == ([0, 1], True, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({}, "needs trajectory_ids"), ({"rewards": [1]}, "lists of one length")],
)
def test_skyrl_output_that_cannot_be_grouped_is_refused(changes, message, tmp_path):
    (tmp_path / "out.json").write_text(json.dumps(SKYRL | changes))
    with pytest.raises(UserError, match=message):
        RolloutFiles(tmp_path / "out.json")
