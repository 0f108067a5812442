"""A judge reads the calls and results of an episode with tools, and none of its reasoning."""

import re

import pytest

from tests.support import judges
from tests.support.commands import ROOT

EXAMPLES = ROOT / "examples" / "agent"
CALL = '{"name": "calculate", "arguments": {"expression": "6 * 7"}}'


@pytest.mark.parametrize(
    ("agent", "rollout"),
    [
        (None, {"tools": [f"{EXAMPLES}/arithmetic.py:calculate"]}),
        pytest.param(f"{EXAMPLES}/with_openai.py:solve", {}, marks=pytest.mark.slow),
    ],
)
def test_the_judge_is_shown_calls_and_results(agent, rollout, play, tmp_path):
    def respond(_, prompt):
        reply = "It is 42." if "<tool_response>\n42" in prompt else f"<tool_call>{CALL}</tool_call>"
        return f"<think>\nplan\n</think>\n\n{reply}"

    (tmp_path / "rubric.txt").write_text("{transcript} {response} {answer}")
    with judges.serving() as server:
        rewards = [{"judge": server.options(tmp_path / "rubric.txt")}]
        episodes = play(agent, respond, rewards=rewards, **rollout)
    assert [episode.reward for episode in episodes] == [0.9, 0.9]
    text = server.requests[0].text
    assert re.findall(r'<message role="(\w+)">(.*)</message>', text) == [
        ("user", "What is 6 times 7?"),
        ("assistant", f"<call>{CALL}</call>"),
        ("tool", "42"),
        ("assistant", "It is 42."),
    ]
    assert "<response>It is 42.</response> <answer>42</answer>" in text
    assert "plan" not in text
