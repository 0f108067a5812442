"""A pool of servers by itself, and one long request that a weight sync overtakes."""

import contextlib
import functools
import time

import numpy as np
import torch
from safetensors.torch import load_file

from megatron_rl import Sample
from megatron_rl.checkpoint.hf import write_model
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.engine.verification.reference import load_reference, score
from megatron_rl.inference.engine import Request
from megatron_rl.inference.routing import Affinity
from megatron_rl.inference.servers.pool import ServerPool
from megatron_rl.inference.servers.weight_sync import weight_sync
from megatron_rl.parallel.world import joined_job
from megatron_rl.runtime.event_loop import EventLoop
from tests.servers.training import as_in_a_run
from tests.support.models import EOS, OTHER_EOS

PROMPT = np.array([9, 8, 7])


def weights_of(model):
    return iter(load_file(model / "model.safetensors").items())


@contextlib.contextmanager
def pool_with_weights(config, model):
    """Gives the pool, its weight sync, and functions that start a request and an update."""
    with contextlib.closing(EventLoop()) as loop, as_in_a_run():
        pool = loop.start(ServerPool.connect, config, config.rollout.urls).result()
        source, ask = ModelSource(model), functools.partial(loop.start, pool.update)
        sync = weight_sync(config, source, source.architecture(), None, ask)
        sync.send(0, weights_of(model))
        sync.finish()
        yield pool, sync, lambda request: loop.start(pool.generate, request, Affinity()), ask
        loop.start(pool.close).result()


def in_flight(config, model, folder):
    """For use inside a rank. The request that was overtaken, and one made after the sync."""
    torch.manual_seed(0)
    for name in ("old", "new"):
        weights = {key: x + 0.05 * torch.randn_like(x) for key, x in weights_of(model)}
        # Servers stop at the model's own EOS ids. With logits of 0, greedy decoding passes them by.
        weights["model.embed_tokens.weight"][[EOS, OTHER_EOS]] = 0
        (folder / name).mkdir()
        write_model(folder / name, weights.items(), SideFiles.of(model))
    with joined_job(), pool_with_weights(config, folder / "old") as (_, sync, generate, _):
        generate(Request(PROMPT, 2, 0.0, (), 0)).result()  # warms the server up
        started = time.monotonic()
        generate(Request(PROMPT, 24, 0.0, (), 0)).result()
        time_for_a_tenth = time.monotonic() - started
        overtaken = generate(Request(PROMPT, 240, 0.0, (), 0))
        time.sleep(time_for_a_tenth)
        sync.send(1, weights_of(folder / "new"))
        later = generate(Request(PROMPT, 8, 0.0, (), 0))
        return overtaken.result(), later.result()


def assert_sampled_across_versions(completions, folder):
    """The first tokens are the old weights', and all others the new ones' with no stale cache."""

    def matches(completion, name):
        expected, _ = score(load_reference(folder / name), Sample(PROMPT, completion.ids), 1.0)
        return np.abs(expected.detach().numpy() - completion.logprobs) < 1e-3

    overtaken, later = completions
    switch = int(matches(overtaken, "old").argmin())
    print(f"the weights changed after {switch} of {len(overtaken.ids)} tokens")
    found = overtaken.weights_version, len(overtaken.ids), later.weights_version
    assert found == (0, 240, 1), found
    assert switch > 0
    assert matches(overtaken, "new")[switch:].all()
    assert matches(later, "new").all()
