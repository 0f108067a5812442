"""Work out the micro-batches of an update whose samples all have the same length.

The speed estimate asks for these in thousands of layouts, so it cannot run the real packer.
"""

import math
from typing import NamedTuple

import numpy as np

from megatron_rl.batching.cuts import plain_cost
from megatron_rl.batching.rules import ModelSizes, PackingRules, packing_rules
from megatron_rl.batching.trunks import branch_budget, saves_work, shortest_trunk, trunk_cost
from megatron_rl.config import Config


class SampleLengths(NamedTuple):
    """The numbers of tokens in a sample's prompt and in its response."""

    prompt: int
    response: int

    @property
    def total(self) -> int:
        """Return the number of tokens in the whole sample."""
        return self.prompt + self.response


class MicroBatches(NamedTuple):
    """A number of equal micro-batches, and what each of them computes."""

    number: int
    responses: int
    prompts: int
    """`prompts` is less than `responses` if those share prompts, and 0 if they read a trunk."""
    positions: int
    """`positions` is the padded size."""

    @property
    def are_trunks(self) -> bool:
        """Return whether each holds only a prompt, which training passes over twice."""
        return self.responses == 0


def replica_micro_batches(
    config: Config, model: ModelSizes, lengths: SampleLengths, world_size: int
) -> list[MicroBatches]:
    """Return the micro-batches that one data-parallel replica runs on GPUs for one update.

    The first entry holds the responses, and includes the micro-batches that the interleaved
    schedule adds to fill up. If the prompts become trunks, a second entry holds those.
    """
    rules = packing_rules(config, model, world_size, gpu=True)
    prompt, response = lengths
    step_samples = config.rollout.groups_per_step * _group_size(config)
    samples = math.ceil(step_samples / config.train.minibatches / rules.ranks)
    sharing = min(_group_size(config), samples) if rules.share_prefixes else 1

    if _prompt_becomes_trunk(lengths, sharing, rules):
        groups = math.ceil(samples / sharing)
        room = branch_budget(prompt, rules.token_budget)
        responses = _spread_evenly(sharing, max(room // response, 1))
        number = math.ceil(samples / sharing * math.ceil(sharing / responses))
        number += -(number + 2 * groups) % rules.count_multiple
        return [
            MicroBatches(
                number, responses, prompts=0, positions=rules.padded(responses * response)
            ),
            MicroBatches(groups, responses=0, prompts=1, positions=rules.padded(prompt)),
        ]

    if whole_groups := rules.token_budget // (prompt + sharing * response):
        responses = _spread_evenly(samples, whole_groups * sharing)
    else:
        responses = _spread_evenly(samples, max((rules.token_budget - prompt) // response, 1))
    prompts = math.ceil(responses / sharing)
    number = math.ceil(samples / responses)
    number += -number % rules.count_multiple
    positions = rules.padded(prompts * prompt + responses * response)
    return [MicroBatches(number, responses, prompts, positions)]


def _prompt_becomes_trunk(lengths: SampleLengths, responses: int, rules: PackingRules) -> bool:
    """Return whether the packer would keep a prompt with this many responses as a trunk."""
    fits = lengths.prompt + responses * lengths.response <= rules.token_budget
    if fits or lengths.prompt < shortest_trunk(rules.token_budget):
        return False
    totals = np.full(responses, lengths.total)
    forks = np.full(responses, lengths.prompt)
    shared = np.append(0, forks[1:])
    return saves_work(trunk_cost(totals, forks, forks, rules), plain_cost(totals, shared, rules))


def _spread_evenly(samples: int, most: int) -> int:
    """Return the samples in each micro-batch, if as few as possible hold up to `most` each."""
    return math.ceil(samples / math.ceil(samples / most))


def _group_size(config: Config) -> int:
    """Return the number of samples in a group. Each example of an SFT file is a group by itself."""
    if config.loss.compares_pairs:
        return 2
    is_sft_file = config.loss.is_supervised and config.rollout.source == "file"
    return 1 if is_sft_file else config.rollout.group_size
