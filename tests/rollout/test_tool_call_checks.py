"""Reward functions that look for tool calls are recognized from their code."""

import pytest

from megatron_rl.rollout.tool_call_checks import looks_for_tool_calls
from tests.support import trl_tools


def _is_result(message):
    return message["role"] in ("tool", "ipython")


class _CountsCalls:
    def __call__(self, completions):
        return [len(messages[0].get("tool_calls", [])) for messages in completions]


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        (lambda completions: [sum(map(_is_result, chat)) for chat in completions], True),
        (_CountsCalls(), True),
        (lambda completions: ["<tool_call>" in chat[0]["content"] for chat in completions], False),
        (trl_tools.records, False),
        (len, False),
    ],
)
def test_a_reward_that_looks_for_tool_calls_is_recognized(reward, expected):
    assert looks_for_tool_calls(reward) is expected
