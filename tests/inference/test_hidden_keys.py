"""Users' code, and the programs that it starts, do not have the servers' keys."""

import contextlib
import io
import os

import pytest

import megatron_rl
from megatron_rl.config import Config
from megatron_rl.runtime import launcher
from megatron_rl.runtime.server_keys import hiding_server_keys
from tests.support import stand_in
from tests.support.ranks import run_ranks
from tests.support.runs import merge

KEYS = stand_in.KEYS | {"TEACHER_API_KEY": "secret-of-the-teacher"}
HOOKS = """
import os, pathlib, subprocess

def record_environment(kind):
    seen = subprocess.check_output("env", text=True) + repr(os.environ)
    folder = pathlib.Path(__file__).parent
    run = "second" if (folder / "second").exists() else "first"
    (folder / f"{run}_{kind}_{os.getpid()}.seen").write_text(seen)

def reward(completions):
    record_environment("reward")
    return [0] * len(completions)

def keep(group):
    record_environment("filter")
    return group

class Shell:
    def reset(self, prompt):
        return prompt

    def step(self, response):
        record_environment("environment")
        return None, 0, True
"""


def _train_from_a_script(configs):
    """Return each run's number of steps, the keys in the environment afterwards, and stderr."""
    os.environ.update(KEYS, JUDGE_API_KEY="for-the-judge")
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        steps = [len(megatron_rl.train(config)) for config in configs]
    return steps, {name: os.environ.get(name) for name in KEYS}, errors.getvalue()


@pytest.mark.slow
def test_in_two_runs_of_one_script_the_servers_get_their_keys_and_hooks_do_not(served, tmp_path):
    """The second run has asynchronous rollouts, which may run the filter in another process."""
    hooks = tmp_path / "hooks.py"
    hooks.write_text(HOOKS)
    rollout = {"filters": [f"{hooks}:keep"], "groups_per_step": 1, "group_size": 2}
    first = served("vllm", {}, rewards=[f"{hooks}:reward"], rollout=rollout, train={"steps": 5})
    changes = {
        "output_dir": tmp_path / "second",
        "rewards": [],
        "rollout": {"max_staleness": 1, "environment": f"{hooks}:Shell"},
        "train": {"steps": 1},
    }
    second = Config.model_validate(merge(first.model_dump(exclude_unset=True), changes))
    ((steps, keys_afterwards, errors),) = run_ranks(1, _train_from_a_script, [first, second])

    assert steps == [5, 1]
    assert keys_afterwards == KEYS
    assert "warning: no learning signal for 5 steps" in errors
    seen = sorted(tmp_path.glob("*.seen"))
    assert {path.name.rpartition("_")[0] for path in seen} == {
        "first_filter",
        "first_reward",
        "second_environment",
        "second_filter",
    }
    for path in seen:
        assert "for-the-judge" in path.read_text()
        assert not [name for name in KEYS if name in path.read_text()]


def _launch_ranks_from_the_command_line():
    """Return the keys that torchrun's ranks would inherit from the launcher."""
    from torch.distributed import run as torchrun

    inherited = {}
    torchrun.run = lambda _: inherited.update(os.environ)
    os.environ.update(KEYS)
    with hiding_server_keys():
        launcher.run_local_ranks(2, [])
    return {name: inherited.get(name) for name in KEYS}


def test_the_ranks_that_nproc_starts_are_given_the_keys():
    assert run_ranks(1, _launch_ranks_from_the_command_line) == [KEYS]
