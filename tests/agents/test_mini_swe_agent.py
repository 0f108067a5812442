"""The real mini-swe-agent plays the example's episodes, on a model that follows a script."""

import json
from pathlib import Path

import pytest

from tests.support.commands import ROOT

EXAMPLES = ROOT / "examples" / "agent"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def bash(command):
    call = {"name": "bash", "arguments": {"command": command}}
    return f"<tool_call>{json.dumps(call)}</tool_call>"


@pytest.mark.slow
def test_only_the_episode_that_fixes_its_own_copy_is_rewarded(play, monkeypatch, tmp_path):
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    # The second edit tries to skip the check, and its long output fills the model's context.
    edits = ["sed -i 's/a - b/a + b/' program.py", "echo 'exit(0)' >> program.py; seq 1500"]

    def respond(_, prompt):
        results = prompt.count("<tool_response>")
        if results == 0:
            return bash("pwd; cat program.py")
        return bash(edits.pop() if results == 1 else SUBMIT)

    data = {"path": str(EXAMPLES / "bugs.jsonl"), "shuffle": False}
    episodes = play(f"{EXAMPLES}/with_mini_swe_agent.py:solve", respond, data=data)

    failed, fixed = sorted(episodes, key=lambda episode: episode.reward)
    assert [(episode.reward, len(episode.turns)) for episode in (failed, fixed)] == [(0, 2), (1, 3)]
    roles = [message["role"] for message in fixed.transcript]
    assert roles == ["system", "user", *["assistant", "tool"] * 2, "assistant"]
    assert "a + b" in str(fixed.transcript[4])
    outputs = [json.loads(episode.transcript[3]["content"])["output"] for episode in episodes]
    assert all("return a - b" in output for output in outputs)
    folders = {Path(output.splitlines()[0]) for output in outputs}
    assert len(folders) == 2
    assert not any(folder.exists() for folder in folders)
