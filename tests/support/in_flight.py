"""A pool of servers by itself, and one long request that a weight sync overtakes."""

import contextlib
import functools
import time

import numpy as np
import torch
from safetensors.torch import load_file

from megatron_rl import Sample
from megatron_rl.checkpoint.hf import write_model
from megatron_rl.commands.verify.reference import load_reference, score
from megatron_rl.inference.engine import Request
from megatron_rl.inference.routing import Affinity
from megatron_rl.inference.servers.pool import ServerPool
from megatron_rl.inference.servers.weight_sync import weight_sync
from megatron_rl.parallel.world import joined_job
from megatron_rl.runtime.event_loop import EventLoop
from tests.servers.training import as_in_a_run

PROMPT = np.array([9, 8, 7])


def weights_of(model):
    return iter(load_file(model / "model.safetensors").items())


@contextlib.contextmanager
def pool_with_weights(config, model):
    """Gives the pool, its weight sync, and a function that starts a request."""
    with contextlib.closing(EventLoop()) as loop, as_in_a_run():
        pool = loop.start(ServerPool.connect, config, config.rollout.urls).result()
        sync = weight_sync(config, model, functools.partial(loop.start, pool.update))
        sync.send(0, weights_of(model))
        sync.finish()
        yield pool, sync, lambda request: loop.start(pool.generate, request, Affinity())
        loop.start(pool.close).result()


def in_flight(config, model, new_model):
    """For use inside a rank. The request that was overtaken, and one made after the sync."""
    torch.manual_seed(0)
    changed = [(name, x + 0.1 * torch.randn_like(x)) for name, x in weights_of(model)]
    new_model.mkdir()
    write_model(new_model, changed, model)
    request = Request(PROMPT, 240, 1.0, (), 0)
    with joined_job(), pool_with_weights(config, model) as (_, sync, generate):
        started = time.monotonic()
        generate(Request(PROMPT, 24, 1.0, (), 1)).result()
        time_for_a_tenth = time.monotonic() - started
        overtaken = generate(request)
        time.sleep(time_for_a_tenth / 2)
        sync.send(1, iter(changed))
        later = generate(Request(PROMPT, 8, 1.0, (), 2))
        return overtaken.result(), later.result()


def assert_sampled_across_versions(completions, old_model, new_model):
    """The first tokens are the old weights', and all others the new ones' with no stale cache."""

    def matches(completion, model):
        expected, _ = score(load_reference(model), Sample(PROMPT, completion.ids), 1.0)
        return np.abs(expected.detach().numpy() - completion.logprobs) < 1e-3

    overtaken, later = completions
    assert (overtaken.weights_version, len(overtaken.ids), later.weights_version) == (0, 240, 1)
    switch = int(matches(overtaken, old_model).argmin())
    print(f"the weights changed after {switch} of 240 tokens")
    assert switch > 0
    assert matches(overtaken, new_model)[switch:].all()
    assert matches(later, new_model).all()
