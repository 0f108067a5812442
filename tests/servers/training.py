"""Helpers for tiny training runs that sample from a server, whether real or a stand-in."""

import contextlib
import itertools
import os
from unittest import mock

import pytest

import megatron_rl
from megatron_rl.inference.servers import broadcast, nccl, roster, senders, weight_sync
from tests.support import stand_in
from tests.support.ranks import reuses_ranks
from tests.support.runs import merge, read_metrics, sampling_config
from tests.support.stand_in_vllm import GlooSender
from tests.support.steps import after_each_step as after_each_step_of_run

# These are the smallest sizes that the real servers' CPU kernels accept.
SIZES = {"hidden_size": 64, "head_dim": 64, "intermediate_size": 64}
# `-k real_sglang` or `-k real_vllm` selects the tests of one real server.
REAL = [
    pytest.param(kind, id=f"real_{kind}", marks=pytest.mark.servers) for kind in ("sglang", "vllm")
]
# With a reward that cannot be learnt and a high learning rate, each update moves the model far.
LARGE_UPDATES = {"rewards": ["tests.support.hooks:noisy"], "optimizer": {"lr": 0.03}}
each_transport = pytest.mark.parametrize("sync", ["disk", "collective"])


def config_for(server, prompts, output_dir, sync="disk", /, **changes):
    """Return the config of a tiny run with large updates, which samples from one server."""
    settings = LARGE_UPDATES | {
        "rollout": {"source": server.kind, "urls": [server.url]},
        "server": {"weight_sync": sync},
    }
    return sampling_config(server.model, prompts, output_dir, **merge(settings, changes))


@contextlib.contextmanager
def server_test_settings(variables=stand_in.KEYS):
    """Prepare a rank to use servers on a CPU, with these environment variables.

    gloo takes the place of NCCL for vLLM, a weight sync is split into many small buckets, and the
    pauses between retries are short.
    """
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.object(nccl, "Sender", GlooSender),
        mock.patch.object(senders, "BUCKET_BYTES", 10_000),
        mock.patch.multiple(roster, FIRST_PAUSE_SECONDS=0.05, POLL_SECONDS=0.1),
    ):
        yield


@reuses_ranks
def train(config, variables=stand_in.KEYS):
    """Train inside a rank, under `server_test_settings`."""
    with server_test_settings(variables):
        megatron_rl.train(config)


def after_each_step(callback):
    """Return the patch of `steps.after_each_step` for a callback that takes the step's number."""
    return after_each_step_of_run(lambda run: callback(run.step))


@contextlib.contextmanager
def around_each_sync(wrapper):
    """Have rank 0 call `wrapper(number, send)` in place of each weight sync.

    The syncs are numbered from 1, and `send()` carries the sync out.
    """
    numbers = itertools.count(1)

    def wrap(send):
        return lambda *arguments: wrapper(next(numbers), lambda: send(*arguments))

    with contextlib.ExitStack() as patches:
        for transport in (
            weight_sync.ThroughDisk,
            weight_sync.AdapterThroughDisk,
            broadcast.ByBroadcast,
        ):
            patches.enter_context(mock.patch.object(transport, "send", wrap(transport.send)))
        yield


def ratio_errors(output_dir):
    """Return, for each step of a run, the largest distance from 1 of a token's importance ratio."""
    metrics = read_metrics(output_dir)
    assert all(step["grad_norm"] > 0 for step in metrics)
    errors = [max(1 - step["is_ratio_min"], step["is_ratio_max"] - 1) for step in metrics]
    print("worst ratio errors:", *(f"{error:.1e}" for error in errors))
    return errors


def assert_on_policy(output_dir, steps=3):
    """Assert that a run took this many steps, each sampled with the trainer's current weights."""
    assert ratio_errors(output_dir) == pytest.approx([0] * steps, abs=1e-3)


def has_sent_adapter(config):
    """Return whether a run's last sync by disk held a LoRA adapter, and not whole weights."""
    return (config.output_dir / "server_weights" / "adapter_config.json").exists()
