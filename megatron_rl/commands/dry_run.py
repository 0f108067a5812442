"""`train --dry-run`: what can be checked with no weights, no servers and no queue."""

import logging
from collections.abc import Iterator

import torch

from megatron_rl.algorithms.corrections import NO_LOGPROBS
from megatron_rl.algorithms.objective import objective_of
from megatron_rl.batching.rules import packing_rules
from megatron_rl.checkpoint.peft import first_adapter, with_adapters_template
from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.commands.inspect import describe_rows_left_out, inspect_rollouts
from megatron_rl.config import Config
from megatron_rl.data.validation import refuse
from megatron_rl.engine.memory import estimate_memory
from megatron_rl.engine.teacher import LocalTeacher
from megatron_rl.inference.servers.own import missing_program
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.kernels import check_kernels_suit_model
from megatron_rl.model.layout import check_fit, describe
from megatron_rl.monitor.trackers import check_trackers
from megatron_rl.orchestrator.run_folder import check_output_dir
from megatron_rl.orchestrator.servers import check_servers_can_start
from megatron_rl.orchestrator.stream import Stream
from megatron_rl.runtime.errors import UserError

log = logging.getLogger(__name__)


def dry_run(config: Config, world_size: int) -> Iterator[str]:
    """Raises what a real start would. Nothing is written."""
    check_trackers(config.trackers)
    check_output_dir(config)
    source = ModelSource.find(config.model.path, weights=False)
    hf_assets, model = source.hf_assets, source.architecture()
    check_fit(config, model, world_size)
    # Not `Kernels.choose`, since a login node need not have a GPU or Transformer Engine.
    check_kernels_suit_model(config, model)
    check_servers_can_start(config, source, model)
    # No error, since a login node need not have what the job's nodes have.
    if config.starts_servers and (program := missing_program(config)):
        log.warning(
            f"the run starts its own servers, and `{program}` is not installed here. "
            "server.command sets what starts them"
        )
    path = config.model.lora.path if config.model.lora else None
    adapter_folder = ModelSource.find(path).folder if path else None
    adapter = first_adapter(config, model, adapter_folder)
    config = with_adapters_template(config, hf_assets, adapter_folder)
    lora = adapter.lora if adapter else None
    if config.model.megatron:
        _check_megatron_fields(config, model)
    objective_of(config, torch.device("cpu"))
    teacher, context = None, model.context
    if name := config.distillation.teacher_model:
        local = LocalTeacher.check(
            ModelSource.find(name, weights=False), config, source, world_size
        )
        teacher, context = local.model, min(context, local.model.context)
    yield describe(config, model, world_size, lora)

    rules = packing_rules(config, model, world_size, gpu=True)
    stream = Stream(config, hf_assets, model.vocab, context, rules)
    stream.end_hooks()
    if config.rollout.path is not None:
        found = inspect_rollouts(config.rollout.path, config)
        refuse(found["problems"])
        if config.off_policy_correction.enabled and not found["samples_with_logprobs"]:
            raise UserError(NO_LOGPROBS)
        yield from describe_rows_left_out(found)
        longest = found["longest_sample"]
    else:
        longest = longest_sample(config, context, stream.longest_prompt())
    yield f"{stream.size():,} groups, {stream.planned_steps(0, 0):,} steps"

    tokens = max(longest, config.train.micro_batch_tokens)
    yield f"the longest sample can have {longest:,} tokens, and a micro-batch {tokens:,}"
    dtypes = {"bfloat16": 2, "float32": 4}
    if config.model.dtype != "auto":
        dtypes = {config.model.dtype: dtypes[config.model.dtype]}
    estimates = [
        estimate_memory(config, model, world_size, size, tokens, teacher, lora)
        for size in dtypes.values()
    ]
    yield f"{'estimated GB on the fullest rank':38}" + "".join(f"{name:>10}" for name in dtypes)
    for parts in estimates:
        parts["in all"] = sum(parts.values())
    for name in max(estimates, key=len):
        yield f"  {name:36}" + "".join(f"{parts.get(name, 0) / 1e9:10.1f}" for parts in estimates)
    if config.model.megatron:
        yield "the estimate does not count what model.megatron saves"
    yield "the config, the layout, the data and the hooks' signatures passed their checks"


def longest_sample(config: Config, context: int, longest_prompt: int) -> int:
    """That sampling may give. An episode's turns can fill the context."""
    if config.rollout.has_turns:
        return context
    prompt = config.data.max_prompt_tokens or longest_prompt
    return min(prompt + config.rollout.max_new_tokens, context)


def _check_megatron_fields(config: Config, model: Architecture) -> None:
    # Megatron takes seconds to import, and nothing else here needs it.
    from megatron_rl.model.distributed.megatron_options import users_fields

    users_fields(config.model.megatron, model)
