"""An example agent that is mini-swe-agent, which fixes a small program through a shell.

Each episode gets a new scratch folder with the row's `program` in it, and earns 1 if the row's
`check` passes afterwards. Install `mini-swe-agent`, and train a model that can call tools:

megatron-rl train configs/agent.yaml model.path=Qwen/Qwen3-0.6B data.chat_template_kwargs={} \
    data.path=examples/agent/bugs.jsonl data.eval_path=null rewards=[] rollout.max_new_tokens=1024 \
    rollout.agent=examples/agent/with_mini_swe_agent.py:solve

A scratch folder is no sandbox. The model's commands run as your user, so they can read, change or
delete any of your files, see your environment variables and use the network. Run this example only
in a container or on a machine that you can throw away. For real training, replace
`LocalEnvironment` with mini-swe-agent's `DockerEnvironment`, and run the check there too.
"""

import contextlib
import os
import shlex
import sys
import tempfile
from pathlib import Path

# Both libraries read these as they are imported. LiteLLM would download a list of prices.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["MSWEA_SILENT_STARTUP"] = "1"

import litellm
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

# These are mini-swe-agent's own prompts and settings.
DEFAULTS = get_config_from_spec("mini.yaml")


def solve(base_url: str, model: str, prompt: str, program: str, check: str) -> float:
    """Let mini-swe-agent work on a program for up to eight steps, and return 1 if it is then right.

    Args:
        base_url: The OpenAI-compatible endpoint that the trainer serves for this episode.
        model: The model name to put in requests.
        prompt: The description of the bug.
        program: The source of the file `program.py`, which has the bug.
        check: Python statements that fail unless the bug is fixed. The agent is not shown them.
    """
    policy = LitellmModel(
        model_name=f"openai/{model}",
        cost_tracking="ignore_errors",
        **DEFAULTS["model"] | {"model_kwargs": {"api_base": base_url, "api_key": "unused"}},
    )
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "program.py").write_text(program)
        shell = LocalEnvironment(cwd=scratch, **DEFAULTS["environment"])
        agent = DefaultAgent(policy, shell, **DEFAULTS["agent"] | {"step_limit": 8})
        # An agent that fills its context stops there, and is graded on what it has done.
        with contextlib.suppress(litellm.ContextWindowExceededError):
            agent.run(prompt)
        # The exit status would not do, since a program that exits at once has the status 0.
        statements = f"from program import *\n{check}\nprint('passed')"
        result = shell.execute({"command": shlex.join([sys.executable, "-c", statements])})
    return float(result["output"].endswith("passed\n"))
