"""Whole programs with tools work: the manual's example, a script, and the OpenEnv recipe."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys

import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config.loading import load_config
from megatron_rl.rollout.generator import RolloutGenerator
from tests.support import commands, published
from tests.support.ports import free_port
from tests.support.scripted import sample_rollouts
from tests.support.tool_scripts import CONTEXT, ScriptedModel, call_turn, play, row


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "header", "call"),
    [
        ("smollm2", "<|im_start|>assistant", '{"name": "multiply", "arguments": {"a": 6, "b": 7}}'),
        ("mistral_v3", "[/", '[TOOL_CALLS] [{"name": "multiply", "arguments": {"a": 6, "b": 7}}]'),
    ],
)
def test_the_manuals_example_works_with_templates_that_need_help(family, header, call, tmp_path):
    """SmolLM2's template ignores tools, and Mistral's refuses a result that has no call's id."""
    page = (commands.ROOT / "docs" / "tools.md").read_text()
    code = tmp_path / "multiply.py"
    code.write_text(page.partition('title="multiply.py"')[2].partition("```")[0])
    tokenizer = published.tokenizer(family)
    tokenizer.eos_token = published.FAMILIES[family].after_reply
    tokenizer.save_pretrained(tmp_path)
    script = [text + tokenizer.eos_token for text in (call, "It is 42.")]
    model = ScriptedModel(tokenizer, {"product": script}, header)
    rows = [row("product", answer=42)]
    settings = {"rollout": {"tools": [f"{code}:multiply"]}, "rewards": [f"{code}:used_it_well"]}
    ((episode, _),) = play(tmp_path, Tokenizer(tmp_path), model, rows, **settings)
    assert episode.reward == 1
    first_turn, last_turn = episode.turns
    assert "42" in tokenizer.decode(last_turn.prompt_ids[len(first_turn.prompt_ids) :])


SCRIPT = '''
import json, threading, megatron_rl

SEEN = []
DONE = object()

def peek() -> int:
    """Count the episodes so far."""
    return len(SEEN)

class Counter:
    def __init__(self):
        Counter.lock = threading.Lock()  # From here on, not even the class can be pickled.

    def reset(self, start, **columns):
        SEEN.append(start)
        self.value = start
        self.status = DONE
        return "Count."

    def get_reward(self):
        return self.value

class Other(Counter):
    pass

def reward(environments, **columns):
    return [10 * (type(env) is Other) * env.value * (env.status is DONE) for env in environments]

rows = [{"environment": "counter", "start": 1}, {"environment": "other", "start": 2}]
steps = megatron_rl.train(
    SETTINGS,
    data=rows,
    rewards=reward,
    tools=[peek],
    environment_factory={"counter": Counter, "other": lambda: Other()},
)
print("returned", json.dumps(steps[0]))
'''


@pytest.mark.slow
def test_a_script_trains_with_its_own_tools_and_classes(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    longer = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (model / "config.json").write_text(json.dumps(longer))
    settings = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": str(model)},
        "rollout": {"groups_per_step": 2, "group_size": 2, "max_new_tokens": 4},
    }
    program = SCRIPT.replace("SETTINGS", repr(settings))
    output = commands.run(sys.executable, "-c", program, forked=True).stdout
    step = json.loads(output.rpartition("returned ")[2].splitlines()[0])
    names = ["reward_mean", "reward/reward", "reward/Counter", "reward/Other"]
    assert [step[name] for name in names] == [11.5, 10, 1, 2]


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
def test_the_openenv_recipe_plays_on_a_real_server(qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.chdir(commands.ROOT)
    port = free_port()
    factory = {"examples/openenv/game.py:Game": {"url": f"http://127.0.0.1:{port}"}}
    overrides = [
        f"rollout.environment_factory={json.dumps(factory)}",
        "data.system_prompt=Play <<guess>>.",
        "rollout.max_turns=11",
        "rollout.max_new_tokens=100",
        "rollout.group_size=2",
    ]
    guesses = [call_turn("guess", digit=digit) for digit in range(10)] + ["Done.<|im_end|>"]
    config = load_config(commands.ROOT / "configs" / "openenv.yaml", overrides)
    with subprocess.Popen([sys.executable, "examples/openenv/server.py", str(port)]) as server:
        try:
            commands.wait_until(lambda: _is_listening(port))
            with contextlib.closing(RolloutGenerator(config, qwen[0], CONTEXT)) as generator:
                generator.use(ScriptedModel(qwen[1], {"guess": guesses}))
                groups = sample_rollouts(generator, 4).episodes
        finally:
            server.kill()
    digits = []
    for first, second in groups:
        assert first.completion == second.completion
        results = [message["content"] for message in first.completion[1::2]]
        digit = results.index("Correct.")
        over = str({"error": "The game is over."})
        assert results == ["Higher."] * digit + ["Correct."] + [over] * (9 - digit)
        assert first.reward == second.reward == 1 / (digit + 1)
        digits.append(digit)
    assert len(set(digits)) > 1
