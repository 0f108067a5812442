"""`validate_rollout_for_grpo_training_step` reports bad samples and warns of untrained ones."""

import doctest
import math

import pytest

from megatron_rl import Sample, validate_rollout_for_grpo_training_step
from megatron_rl.data import sample as sample_module
from megatron_rl.data import validation


def sample(**changes):
    return Sample(**{"prompt_ids": [5, 6], "response_ids": [7, 8], "reward": 1.0} | changes)


def validate(*samples):
    validate_rollout_for_grpo_training_step(samples, vocab_size=10, max_length=6)


PROBLEMS = [
    ({"prompt_ids": []}, "prompt_ids is empty"),
    ({"prompt_ids": [5, 10]}, "prompt_ids[1] is 10, not an integer in [0, 10)"),
    ({"response_ids": [-1, 3]}, "response_ids[0] is -1"),
    ({"response_ids": [1, 2.5]}, "response_ids[1] is 2.5"),
    ({"response_ids": [1, None]}, "response_ids[1] is nan"),
    ({"response_ids": [2**32 + 1]}, "response_ids[0] is 4294967297"),
    ({"response_ids": [True]}, "response_ids[0] is True"),
    ({"response_ids": [[1], [2, 3]]}, "not a list of numbers"),
    ({"response_ids": "12"}, "not a list of numbers"),
    ({"response_ids": None}, "not a list of numbers"),
    ({"loss_mask": [1]}, "loss_mask has 1 entries for 2 response tokens"),
    ({"loss_mask": [1, 0.5]}, "loss_mask[1] is 0.5, not 0 or 1"),
    ({"rollout_logprobs": [-1, -1, -1]}, "rollout_logprobs has 3 entries"),
    ({"rollout_logprobs": [-1, 0.9]}, "rollout_logprobs[1] is 0.9"),
    ({"prompt_ids": [1] * 5}, "7 tokens; the context is 6"),
    ({"reward": "good"}, "reward is 'good'"),
    ({"reward": [1.0]}, "reward is [1.0]"),
]


def test_every_problem_is_named_in_one_error():
    with pytest.raises(ValueError, match="invalid rollouts") as raised:
        validate(sample(), *(sample(**changes) for changes, _ in PROBLEMS))
    lines = str(raised.value).splitlines()[1:]
    for number, (line, (_, message)) in enumerate(zip(lines, PROBLEMS, strict=True), 1):
        assert f"sample {number}: " in line
        assert message in line


def test_convertible_values_and_missing_logprobs_pass_without_a_warning(caplog):
    converted = sample(
        prompt_ids=["5", 6.0], reward="0.5", loss_mask=[True, False], rollout_logprobs=[None, 1e-7]
    )
    validate(
        converted,
        sample(reward=None),
        sample(reward=True),
        sample(rollout_logprobs=[math.inf, -math.inf]),
    )
    assert (converted.prompt_ids.tolist(), converted.reward) == ([5, 6], 0.5)
    assert not caplog.messages


def test_an_unscored_episode_is_not_said_to_count_in_the_baseline(caplog):
    no_reply = sample(response_ids=[], reward=None)
    first_turn = sample(response_ids=[], reward=None, trajectory_id=1)
    validate(no_reply, first_turn, sample(reward=1, trajectory_id=1))
    unscored, scored = caplog.messages
    assert "(first: sample 0)" in unscored
    assert unscored.endswith("their episodes are unscored, so they stay out of the baseline")
    assert scored.endswith("their rewards still count in the baseline")


def test_an_all_zero_mask_warns_once_and_says_whether_a_filter_explains_it(caplog):
    unexplained = [sample(loss_mask=[0, 0]) for _ in range(3)]
    validate(*unexplained, sample(remove_sample=True, loss_mask=[1, 1]), sample(response_ids=[]))
    first, second, third = caplog.messages
    assert "3 of 5 samples have an all-zero loss mask that no filter explains" in first
    assert "1 of 5 samples have an all-zero loss mask because a filter" in second
    assert "an empty response" in third


@pytest.mark.parametrize("module", [sample_module, validation])
def test_the_examples_in_docstrings_give_the_output_that_they_show(module):
    results = doctest.testmod(module)
    assert results.attempted
    assert not results.failed
