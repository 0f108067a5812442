"""Run Codex or Claude Code on a prompt, with the model in training behind it.

Install the programs with `npm install -g @openai/codex @anthropic-ai/claude-code`. Each run gets an
empty home folder and a cleared environment, so it reads none of your settings or keys, and its
telemetry is off. The model's commands run on this machine, so train inside a container.
"""

import os
import subprocess
import tempfile
from pathlib import Path

CODEX_CONFIG = """
model_provider = "run"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"

[model_providers.run]
name = "run"
base_url = "{base_url}"
env_key = "RUN_KEY"
stream_idle_timeout_ms = {idle_timeout_ms}
"""


def codex(base_url: str, model: str, prompt: str, idle_timeout_ms: int = 300_000) -> None:
    """Let Codex work on a prompt in an empty folder. The config's reward functions grade it.

    Args:
        base_url: The endpoint that the trainer serves for this episode.
        model: The model name to put in requests.
        prompt: The task, from the column `prompt` of a row of the data.
        idle_timeout_ms: How long Codex waits for the next event of a stream.
    """
    with tempfile.TemporaryDirectory() as codex_home:
        config = CODEX_CONFIG.format(base_url=base_url, idle_timeout_ms=idle_timeout_ms)
        Path(codex_home, "config.toml").write_text(config)
        command = ["codex", "exec", "--skip-git-repo-check", "--model", model]
        run_in_empty_folder(command, prompt, {"CODEX_HOME": codex_home, "RUN_KEY": "unused"})


def claude_code(base_url: str, model: str, prompt: str) -> None:
    """Let Claude Code work on a prompt in an empty folder. The arguments are as in `codex`."""
    environment = {
        "ANTHROPIC_BASE_URL": base_url,
        "ANTHROPIC_API_KEY": "unused",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
    }
    run_in_empty_folder(["claude", "--print", "--model", model], prompt, environment)


def run_in_empty_folder(command: list[str], prompt: str, environment: dict[str, str]) -> None:
    """Run a program with the prompt as its input, and raise an error if it fails."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            command,
            input=prompt,
            cwd=folder,
            env=environment | {"HOME": home, "PATH": os.environ["PATH"]},
            capture_output=True,
            text=True,
        )
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed: {result.stdout[-500:]}{result.stderr[-500:]}")
