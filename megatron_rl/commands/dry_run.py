"""`train --dry-run`: all the checks that need no weights, no servers and no place in a queue."""

import logging
from collections.abc import Generator, Iterator

import torch

from megatron_rl.algorithms.corrections import NO_LOGPROBS
from megatron_rl.commands.inspect import describe_rows_left_out, inspect_rollouts
from megatron_rl.config import Config
from megatron_rl.data.validation import raise_if_invalid
from megatron_rl.engine.memory import estimate_memory
from megatron_rl.engine.setup import PlannedRanks, Setup, set_up
from megatron_rl.inference.servers.managed import missing_program
from megatron_rl.inference.servers.sampler import check_servers_can_start
from megatron_rl.model.layout import describe
from megatron_rl.monitor.trackers import check_trackers
from megatron_rl.orchestrator.run_folder import check_output_dir
from megatron_rl.orchestrator.stream import Stream
from megatron_rl.runtime.errors import UserError

log = logging.getLogger(__name__)

_BYTES_BY_DTYPE = {"bfloat16": 2, "float32": 4}


def dry_run(config: Config, world_size: int) -> Iterator[str]:
    """Check a config for a job of `world_size` ranks, and yield the lines of a report.

    Nothing is written. It raises the errors that a real start would raise.
    """
    check_trackers(config.trackers)
    check_output_dir(config)
    setup = set_up(config, PlannedRanks(world_size), weights=False)
    config = setup.config
    check_servers_can_start(setup)
    # This is only a warning, since a login node need not have what the job's nodes have.
    if config.starts_servers and (program := missing_program(config)):
        log.warning(
            f"the run starts its own servers, and `{program}` is not installed here. "
            "server.command sets what starts them"
        )
    if config.model.megatron:
        # Megatron takes seconds to import, and only this check needs it.
        from megatron_rl.model.distributed.megatron_options import validate_megatron_options

        validate_megatron_options(config.model.megatron, setup.model)
    setup.objective(torch.device("cpu"))
    yield describe(config, setup.model, world_size, setup.lora)

    longest = yield from _check_data(setup)
    tokens = max(longest, config.train.micro_batch_tokens)
    yield f"the longest sample can have {longest:,} tokens, and a micro-batch {tokens:,}"
    yield from _memory_table(setup, tokens)
    yield "the config, the layout, the data and the hooks' signatures passed their checks"


def longest_sample(config: Config, context: int, longest_prompt: int) -> int:
    """Return the most tokens that a generated sample can have, with its prompt.

    An episode of several turns can fill the model's whole context.
    """
    if config.rollout.has_turns:
        return context
    prompt = config.data.max_prompt_tokens or longest_prompt
    return min(prompt + config.rollout.max_new_tokens, context)


def _check_data(setup: Setup) -> Generator[str, None, int]:
    """Yield the lines on the data and users' code, and return the longest sample's length."""
    config = setup.config
    context = setup.model.context
    if setup.teacher:
        context = min(context, setup.teacher.model.context)
    rules = setup.packing_rules(gpu=True)
    stream = Stream(config, setup.source.hf_assets, setup.model.vocab, context, rules)
    stream.feed.close()
    if config.rollout.path is None:
        longest = longest_sample(config, context, stream.generator().prompts.longest())
    else:
        found = inspect_rollouts(config.rollout.path, config)
        raise_if_invalid(found["problems"])
        if config.off_policy_correction.enabled and not found["samples_with_logprobs"]:
            raise UserError(NO_LOGPROBS)
        yield from describe_rows_left_out(found)
        longest = found["longest_sample"]
    start = stream.feed.place
    yield f"{start.groups_left:,} groups, {start.total_steps(0, config):,} steps"
    return longest


def _memory_table(setup: Setup, tokens: int) -> Iterator[str]:
    """Yield the estimated memory by part, with a column for each dtype that the run may use."""
    config = setup.config
    dtypes = list(_BYTES_BY_DTYPE) if config.model.dtype == "auto" else [config.model.dtype]
    teacher = setup.teacher.model if setup.teacher else None
    estimates = []
    for dtype in dtypes:
        size = _BYTES_BY_DTYPE[dtype]
        parts = estimate_memory(
            config, setup.model, setup.world_size, size, tokens, teacher, setup.lora
        )
        estimates.append(parts | {"in all": sum(parts.values())})
    yield f"{'estimated GB on the fullest rank':38}" + "".join(f"{name:>10}" for name in dtypes)
    for name in max(estimates, key=len):
        yield f"  {name:36}" + "".join(f"{parts.get(name, 0) / 1e9:10.1f}" for parts in estimates)
    if config.model.megatron:
        yield "the estimate does not count what model.megatron saves"
