"""Estimate the memory that a rank needs for trunks: the prefixes kept across micro-batches."""

import math

from megatron_rl.batching.balance import TRUNKS_IN_LOCKSTEP
from megatron_rl.batching.rules import MAX_RECURRENT_FORKS
from megatron_rl.batching.trunks import shortest_trunk
from megatron_rl.config import Config
from megatron_rl.engine.stages import Stage
from megatron_rl.model.protocols import Recurrent
from megatron_rl.model.shapes import Attention

# A trunk's micro-batches are at least its first pass, one of branches and its last pass.
FEWEST_MICRO_BATCHES = 3


def trunk_bytes(
    config: Config, stage: Stage, length: int, in_flight: float, itemsize: int
) -> float:
    """Return the most bytes that a rank keeps of trunks, besides its micro-batches' activations.

    Args:
        config: The run's settings.
        stage: The rank's pipeline stage.
        length: The longest prefix that samples can share.
        in_flight: The number of micro-batches whose activations the rank holds at one time.
        itemsize: The bytes in one activation.
    """
    layout = config.parallel
    train = config.train
    if not train.share_prefixes or length < shortest_trunk(train.micro_batch_tokens):
        return 0
    trunks = TRUNKS_IN_LOCKSTEP if layout.expert > 1 else 1
    trunks += math.ceil((in_flight - 1) / FEWEST_MICRO_BATCHES)
    # Only prompts of several turns can leave a trunk at several depths.
    forks = MAX_RECURRENT_FORKS if config.may_train_on_turns else 1
    kept = 0.0
    saved = 0.0
    scratch = 0.0
    for kind, count in stage.layers:
        mixer = kind.shape.mixer
        if isinstance(mixer, Attention):
            elements = length * mixer.key_and_value_elements(layout.tensor)
            # Each context-parallel rank keeps its part, and one float32 gradient of that.
            kept += count * elements / layout.context * (trunks * itemsize + 4)
            if mixer.indexer and not mixer.indexer.is_shared:
                kept += (
                    count * trunks * itemsize * length * mixer.indexer.token_width / layout.context
                )
            # A branch's attention reads a copy of the whole trunk's, joined to its own.
            saved += count * elements * itemsize
            scratch = max(scratch, 2 * elements * itemsize)
        elif isinstance(mixer, Recurrent):
            elements = forks * sum(map(math.prod, mixer.state_shapes()))
            kept += count * elements * 4 * (trunks + 1) / (layout.tensor * layout.context)
    return kept + scratch + (saved * in_flight if layout.recompute == "none" else 0)
