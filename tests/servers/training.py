"""Tiny runs that sample from a server."""

import contextlib
import os
from unittest import mock

import pytest

import megatron_rl
from megatron_rl.inference.servers import nccl, weight_sync
from tests.support import stand_in
from tests.support.runs import merge, read_metrics, sampling_config
from tests.support.stand_in_vllm import GlooSender

# The smallest that the servers' CPU kernels take.
SIZES = {"hidden_size": 64, "head_dim": 64, "intermediate_size": 64}
# `-k real_sglang` picks one real server's tests.
REAL = [
    pytest.param(kind, id=f"real_{kind}", marks=pytest.mark.servers) for kind in ("sglang", "vllm")
]
each_transport = pytest.mark.parametrize("sync", ["disk", "collective"])


def config_for(server, prompts, output_dir, sync="disk", /, **changes):
    """A reward that cannot be learnt, and a high rate: each update then moves the model far."""
    settings = {
        "rollout": {"source": server.kind, "urls": [server.url]},
        "server": {"weight_sync": sync},
        "rewards": ["tests.support.hooks:noisy"],
        "optimizer": {"lr": 0.03},
    }
    return sampling_config(server.model, prompts, output_dir, **merge(settings, changes))


@contextlib.contextmanager
def as_in_a_run(keys=stand_in.KEYS):
    """For use inside a rank. A sync has many buckets, and gloo takes the place of vLLM's NCCL."""
    os.environ.update(keys)
    with (
        mock.patch.object(nccl, "Sender", GlooSender),
        mock.patch.object(weight_sync, "BUCKET_BYTES", 10_000),
    ):
        yield


def train(config, keys=stand_in.KEYS):
    with as_in_a_run(keys):
        megatron_rl.train(config)


def ratio_errors(output_dir):
    """For each step, how far from 1 its worst token's ratio is."""
    steps = read_metrics(output_dir)
    assert all(step["grad_norm"] > 0 for step in steps)
    errors = [max(1 - step["is_ratio_min"], step["is_ratio_max"] - 1) for step in steps]
    print("worst ratio errors:", *(f"{error:.1e}" for error in errors))
    return errors


def assert_on_policy(output_dir, steps=3):
    assert ratio_errors(output_dir) == pytest.approx([0] * steps, abs=1e-3)
