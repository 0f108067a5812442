"""Gives a running SGLang, real or a stand-in, a wrong tensor behind the back of its run."""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import httpx
from safetensors.torch import load_file, save_file

from megatron_rl.inference.servers import roster
from megatron_rl.inference.servers.sampler import ServerSampler
from tests.servers.training import after_each_step, train
from tests.support.compare import assert_tensors_match
from tests.support.ranks import run_ranks
from tests.support.runs import merge, read_metrics, train_watched
from tests.support.stand_in import KEYS

TENSOR = "model.layers.1.mlp.down_proj.weight"


def load_wrong_tensor(config, url, key, name=TENSOR, scale=1.0):
    """Have a server load one tensor of the untrained model, times `scale`, and keep its label."""
    model = Path(config.model.path)
    folder = config.output_dir.parent / "wrong_tensor"
    folder.mkdir(exist_ok=True)
    shutil.copy(model / "config.json", folder)
    tensor = load_file(model / "model.safetensors")[name]
    save_file({name: scale * tensor}, folder / "model.safetensors")
    requests = {
        "pause_generation": {"mode": "retract"},
        "update_weights_from_disk": {"model_path": str(folder)},
        "continue_generation": {},
    }
    headers = {"Authorization": f"Bearer {key}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client:
        for route, body in requests.items():
            client.post(route, json=body).raise_for_status()


@contextlib.contextmanager
def wrong_tensor_after(is_spoilt, config, **tensor):
    """Give a run's first server a wrong tensor after each sync for which `is_spoilt(version)`."""
    send = ServerSampler._send_weights

    def send_and_spoil(sampler, version):
        send(sampler, version)
        if is_spoilt(version):
            sampler._sync.finish()
            own = sampler._started
            url = (own.urls if own else config.rollout.urls)[0]
            key = (own.secrets if own else KEYS)["SGLANG_ADMIN_API_KEY"]
            load_wrong_tensor(config, url, key, **tensor)

    with mock.patch.object(ServerSampler, "_send_weights", send_and_spoil):
        yield


@contextlib.contextmanager
def warnings_by_step():
    """Yield a list that collects a run's warnings about servers, each with the step it came in.

    This needs a run without staleness, whose roster is in rank 0's process.
    """
    warnings = []
    completed = [0]
    with after_each_step(completed.append), mock.patch.object(roster, "log") as log:
        log.warning.side_effect = lambda message: warnings.append((completed[-1] + 1, message))
        yield warnings


def train_for_warnings(config):
    """Train inside a rank, and return what `warnings_by_step` has collected."""
    with warnings_by_step() as warnings:
        train(config)
    return warnings


def steps_that_say(words, warnings):
    """Return the step of each of the collected warnings that has these words."""
    return [step for step, message in warnings if words in message]


def dropped_episodes(config):
    """Return how many episodes each step of a run has dropped for their server's weights."""
    return [step["servers/dropped_episodes"] for step in read_metrics(config.output_dir)]


def assert_updates_equal_those_of_saved_rollouts(history, config, steps):
    """Train one rank on the rollouts that a run saved in its first steps, and compare gradients."""
    rollouts = config.output_dir.parent / "saved.jsonl"
    files = [config.output_dir / "rollouts" / f"step_{step + 1}.jsonl" for step in range(steps)]
    rollouts.write_text("".join(file.read_text() for file in files))
    changes = {
        "output_dir": config.output_dir.parent / "from_file",
        "rollout": {"source": "file", "path": str(rollouts), "save": False},
        "train": {"steps": steps},
    }
    settings = config.model_dump(
        exclude_unset=True, exclude={"data", "rewards", "server", "parallel"}
    )
    for name in ("urls", "environment", "max_turns"):
        settings["rollout"].pop(name, None)
    ((expected,),) = run_ranks(1, train_watched, type(config)(**merge(settings, changes)))
    assert len(expected.gradients) == steps * config.train.minibatches
    for kind in ("gradients", "critic_gradients"):
        for number, gradient in enumerate(getattr(expected, kind)):
            assert_tensors_match(getattr(history, kind)[number], gradient, f"{kind} {number}")
