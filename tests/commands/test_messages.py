"""Warnings get their prefix, and control characters are escaped before they reach a terminal."""

import io
import json
import logging

import pytest
from rich.console import Console
from typer.testing import CliRunner

from megatron_rl import RunError, UserError
from megatron_rl.commands.cli import app
from megatron_rl.config import Hook
from megatron_rl.monitor.progress import Progress
from megatron_rl.runtime import ending
from megatron_rl.runtime.errors import CallFailed

RAW = "é\x1b[2J\x07\r\x9b\u202e\n\tend"
ESCAPED = "é\\x1b[2J\\x07\\r\\x9b\\u202e\n\tend"
log = logging.getLogger("megatron_rl.rollout.rewards")


def test_a_script_with_no_logging_gets_escaped_warnings_with_their_prefix(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        log.warning(f"100% of {RAW}")
    assert capsys.readouterr().err == f"warning: 100% of {ESCAPED}\n"


def test_a_script_that_sets_up_logging_gets_escaped_warnings_and_none_is_printed(caplog, capsys):
    log.warning(RAW)
    assert caplog.messages == [ESCAPED]
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "error", [UserError(RAW), RunError(RAW), CallFailed.from_exception(ValueError(RAW))]
)
def test_an_errors_message_has_its_control_characters_escaped(error):
    assert str(error).endswith(ESCAPED)


def test_the_traceback_that_ends_a_command_is_escaped(monkeypatch, capsys):
    monkeypatch.setattr(ending.os, "_exit", lambda status: None)
    ending.end_process(f"ValueError: {RAW}", 1)
    assert capsys.readouterr().err == f"ValueError: {ESCAPED}\n"


def test_a_line_of_progress_is_escaped():
    output = io.StringIO()
    Progress(0, 1, Console(file=output)).say("held-out reward: \x1b[2J")
    assert output.getvalue() == "held-out reward: \\x1b[2J\n"


def test_inspect_escapes_control_characters_in_a_file_name(tmp_path):
    path = tmp_path / "\x1b]0;title\x07.jsonl"
    row = {"prompt_ids": [5], "response_ids": [6], "reward": 1, "loss_mask": [1, 1]}
    path.write_text(json.dumps(row))
    result = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert "\\x1b]0;title\\x07.jsonl:1" in result.output


def test_a_credential_among_a_hooks_options_is_used_and_not_saved():
    options = {"api_key": "sk-1", "headers": {"Authorization": "sk-2"}, "answer_key": "gold"}
    hook = Hook.model_validate({"judge.py:judge": options})
    assert hook.options == options
    assert hook.model_dump(mode="json")["judge.py:judge"] == {
        "api_key": "<hidden>",
        "headers": {"Authorization": "<hidden>"},
        "answer_key": "gold",
    }
