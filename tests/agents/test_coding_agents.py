"""The real Codex and Claude Code programs play episodes on a model that follows a script.

`make test-coding-agents` installs them from npm, and runs these tests in a network namespace.
"""

import asyncio
import json
import os
import socket
from unittest import mock

import pytest

from megatron_rl import RunError
from megatron_rl.rollout.agents import endpoint
from megatron_rl.rollout.agents.calls import Calls
from megatron_rl.runtime.seeds import Seeds
from tests.agents.conftest import Speaker
from tests.support import commands
from tests.support.scripted import STATE, first_prompts

pytestmark = [pytest.mark.slow, pytest.mark.extra]

COMMAND = "expr 6 '*' 7"
CALLS = {
    "codex": {"name": "exec_command", "arguments": {"cmd": COMMAND}},
    "claude_code": {"name": "Bash", "arguments": {"command": COMMAND}},
}


@pytest.fixture(autouse=True)
def fresh_programs(monkeypatch):
    """Put the freshly installed programs first on the path, if there is no network to reach."""
    programs = commands.ROOT / ".venv-coding-agents" / "node_modules" / ".bin"
    assert (programs / "codex").exists(), "run `make test-coding-agents`"
    assert (programs / "claude").exists(), "run `make test-coding-agents`"
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-coding-agents`"
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")


@pytest.fixture
def play_program(agent_generator, tmp_path):
    """Return a function that plays one episode of a program, and returns it."""

    def play_program(program, respond, context, seconds=0, **options):
        agent = {f"{commands.ROOT}/examples/agent/coding_agents.py:{program}": options}
        closing_generator, tokenizer = agent_generator(agent, context=context)
        with closing_generator as generator:
            generator.use(Speaker(tokenizer, [respond], seconds))
            rollouts = generator.tasks[""].roll_out(
                first_prompts(generator), 1, 0.7, Seeds(0), STATE
            )
            return asyncio.run(rollouts).episodes[0][0]

    return play_program


@pytest.mark.parametrize("program", CALLS)
def test_the_program_runs_a_command_and_its_next_prompt_extends_the_sample(
    program, play_program, monkeypatch
):
    """Each response takes three times as long as Codex waits for the next event of a stream."""

    def respond(_, prompt):
        if "<tool_response>" in prompt:
            return "<think>\nSo.\n</think>\n\nIt is 42."
        call = f"<tool_call>\n{json.dumps(CALLS[program])}\n</tool_call>"
        return f"<think>\nHm.\n</think>\n\nOne moment.\n{call}"

    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.1)
    options = {"idle_timeout_ms": 1000} if program == "codex" else {}
    with mock.patch.object(Calls, "open", autospec=True, side_effect=Calls.open) as requests:
        episode = play_program(program, respond, 100_000, seconds=3, **options)
    assert episode.error is None
    assert requests.call_count == 2  # A program that had timed out would have asked again.
    first, second = episode.turns
    sampled = [*first.prompt_ids, *first.response_ids]
    assert second.prompt_ids[: len(sampled)].tolist() == sampled
    (result,) = [message for message in episode.transcript if message["role"] == "tool"]
    assert result["content"].split()[-1] == "42"
    assert episode.transcript[-1]["content"] == "It is 42."


def test_claude_code_carries_on_after_the_result_of_its_tool_search_is_refused(play_program):
    def respond(_, prompt):
        call = {"name": "ToolSearch", "arguments": {"query": "select:NotebookEdit"}}
        search = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
        return "Done." if "<tool_response>" in prompt else search

    episode = play_program("claude_code", respond, 100_000)
    assert episode.transcript[-1]["content"] == "Done."


@pytest.mark.parametrize(
    ("program", "words"),
    [("codex", "ran out of room"), ("claude_code", "Prompt is too long")],
)
def test_the_program_recognizes_a_full_context(program, words, play_program):
    with pytest.raises(RunError, match=words):
        play_program(program, "Hello", 4000)
