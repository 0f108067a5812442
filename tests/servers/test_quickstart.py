"""SmolLM2 learns the quick start's task, and trains as an agent, on a real server's samples."""

import json
import sys

import pytest

from megatron_rl.checkpoint.source import ModelSource
from tests.servers.processes import ADAPTER_FLAGS, serving
from tests.servers.training import REAL
from tests.support import commands
from tests.support.models import SMOLLM
from tests.support.own_loops import EXAMPLES, final_reward
from tests.support.ports import free_port
from tests.support.runs import read_metrics
from tests.support.stand_in import KEYS

STEPS = 6


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", REAL)
@pytest.mark.extra
@pytest.mark.parametrize("recipe", ["quickstart", "lora"])
def test_held_out_reward_rises(recipe, kind, tmp_path):
    model = ModelSource.find(SMOLLM).folder
    log = tmp_path / "server.log"
    flags = ADAPTER_FLAGS[kind] if recipe == "lora" else []
    with serving(kind, model, free_port(), log, cache_tokens=8192, flags=flags) as url:
        commands.run(
            *(*commands.MEGATRON_RL, "train", f"configs/{recipe}.yaml", "--nproc=2"),
            *(f"rollout.source={kind}", f"rollout.urls=[{url}]", f"train.steps={STEPS}"),
            f"output_dir={tmp_path}/run",
            deadline=1000,
            **KEYS,
        )
    steps = read_metrics(tmp_path / "run")
    initial_reward = steps[0]["eval/initial_reward_mean"]
    final_reward = steps[-1]["eval/reward_mean"]
    print(f"held-out reward {initial_reward:.3f} to {final_reward:.3f}")
    assert initial_reward == pytest.approx(0.47, abs=0.01)
    assert final_reward > 0.7
    assert (tmp_path / "run/server_weights/adapter_config.json").exists() == (recipe == "lora")
    for step in steps:
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-3)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", REAL)
def test_grpo_by_hand_learns(kind, tmp_path):
    model = ModelSource.find(SMOLLM).folder
    with serving(kind, model, free_port(), tmp_path / "server.log", cache_tokens=8192) as url:
        script = (EXAMPLES / "grpo.py").read_text().replace("runs/own_grpo", str(tmp_path))
        server = f'"source": "{kind}", "urls": ["{url}"], '
        script = script.replace('"rollout": {', '"rollout": {' + server)
        script = script.replace("trainer.step < 16", f"trainer.step < {STEPS}")
        printed = commands.run(sys.executable, "-c", script, deadline=1000, **KEYS).stdout
    print(printed)
    assert final_reward(printed) > 0.7
    steps = read_metrics(tmp_path)
    assert [step["servers/passed"] for step in steps] == [1] * STEPS
    for step in steps:
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-3)


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("kind", REAL)
@pytest.mark.extra
def test_an_agent_trains_and_the_eval_command_then_restores_the_untrained_weights(kind, tmp_path):
    model = ModelSource.find(SMOLLM).folder
    log = tmp_path / "server.log"
    questions = (commands.ROOT / "examples/agent/held_out.jsonl").read_text().splitlines(True)
    (tmp_path / "held_out.jsonl").write_text("".join(questions[:8]))
    with serving(kind, model, free_port(), log, cache_tokens=8192) as url:
        settings = (
            *("configs/agent.yaml", f"rollout.source={kind}", f"rollout.urls=[{url}]"),
            *(f"output_dir={tmp_path}/run", f"data.eval_path={tmp_path}/held_out.jsonl"),
        )
        train = (
            *commands.MEGATRON_RL,
            "train",
            *settings,
            "train.steps=2",
            "rollout.max_staleness=1",
        )
        commands.run(*train, "rollout.group_size=4", deadline=1000, **KEYS)
        untrained = commands.run(*commands.MEGATRON_RL, "eval", *settings, "--json", **KEYS)
    steps = read_metrics(tmp_path / "run")
    evaluated = json.loads(untrained.stdout)
    assert (steps[0]["is_ratio_min"], steps[0]["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-3)
    for step in steps:
        assert step["turns_mean"] > 1
        assert step["grad_norm"] > 0
        assert step["episode_failures"] == 0
    # The server had the trained weights, and `eval` has sent it those of `model.path` again.
    length = evaluated["eval/response_length_mean"]
    assert length == steps[0]["eval/initial_response_length_mean"]
    assert length != steps[1]["eval/response_length_mean"]
