"""Start the sampler that `rollout.source` names. `train` and `eval` both do it this way."""

import contextlib

from megatron_rl.engine.setup import Setup
from megatron_rl.inference.embedded.sampler import EmbeddedSampler, RankDecoders
from megatron_rl.inference.sampler import Sampler
from megatron_rl.inference.servers.sampler import ServerSampler
from megatron_rl.runtime.background import Background


def start_sampler(
    setup: Setup, background: Background, decoders: RankDecoders, stack: contextlib.ExitStack
) -> Sampler:
    """Start the run's sampler on rank 0. It has no weights yet.

    Args:
        setup: The run's set-up.
        background: Where episodes run, and so where the sampler takes their requests.
        decoders: The ranks' decoders, which are built only if the sampler is the embedded one.
        stack: Any servers that this starts are ended with this stack.
    """
    if setup.config.uses_servers:
        return stack.enter_context(ServerSampler(setup, background))
    if setup.config.rollout.source == "file":
        return Sampler(background)
    return EmbeddedSampler(background, decoders)
