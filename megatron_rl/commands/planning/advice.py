"""Explain why no layout fits a job, and what would make one fit."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from megatron_rl.commands.planning.job import Job
from megatron_rl.commands.planning.samplers import shares_gpus
from megatron_rl.commands.planning.search import Candidate, Search, as_overrides
from megatron_rl.engine.memory import USABLE_SHARE
from megatron_rl.model.kernels import may_use_transformer_engine

# A job is tried on up to 2 ** DOUBLINGS times as many GPUs.
DOUBLINGS = 8

REMEDIES = {
    "weights and gradients": "model.lora={} trains an adapter, and keeps no gradient of the model",
    "activations": "shorter samples have fewer activations: lower rollout.max_new_tokens, "
    "data.max_prompt_tokens or train.micro_batch_tokens",
    "reference model": "loss.kl_coef=0 needs no reference model",
    "teacher": "a teacher on a server takes none of the trainer's memory",
    "teacher's top tokens": "a lower distillation.top_k keeps fewer of the teacher's tokens",
    "embedded engine's weights": "rollout.source=vllm or sglang needs no embedded engine",
}
SHORTER_CONTEXT = (
    "an episode may fill the model's context: lower max_position_embeddings in its config.json"
)


def why_nothing_fits(job: Job, fixed: Collection[str]) -> str:
    """Return the error message for a job that no layout fits.

    Args:
        job: The run and its GPUs.
        fixed: The keys that the search was not allowed to change.
    """
    search = Search(job, fixed)
    closest = search.smallest()
    hardware = f"{job.gpus:,} GPU{'s' * (job.gpus > 1)} of {job.gpu_bytes / 1e9:.4g} GB"
    given = " ".join(as_overrides(job.config, fixed))
    if closest is None:
        reason = search.refusal or f"{given} cannot split both the model and {job.gpus:,} ranks"
        return f"no layout can run on {hardware}: {reason}"

    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in closest.memory.items() if size)
    lines = [
        f"no layout fits on {hardware}, of which tensors may fill {job.usable_bytes / 1e9:.1f} GB. "
        f"The closest needs {closest.needed_bytes / 1e9:.1f} GB:",
        f"  {' '.join(as_overrides(closest.config))}",
        f"  while training, in GB: {parts}",
        "Each of these would help:",
        *(f"  {remedy}" for remedy in _remedies(job, fixed, closest)),
    ]
    if fixed:
        lines.append(f"  without {given}, the search could change those settings too")
    return "\n".join(lines)


def _remedies(job: Job, fixed: Collection[str], closest: Candidate) -> Iterator[str]:
    config = job.config
    if gpus := _enough_gpus(job, fixed):
        yield f"a layout fits with --gpus {gpus}"
    yield f"a layout fits with --gpu-memory {int(closest.needed_bytes / USABLE_SHARE / 1e9) + 1}"
    total = sum(closest.memory.values())
    if shares_gpus(job) and closest.needed_bytes > total:
        yield (
            "a server shares each GPU, and takes much of it: raise server.tensor_parallel, or give "
            "the servers other GPUs in server.devices"
        )
    for name, size in sorted(closest.memory.items(), key=lambda item: -item[1]):
        has_remedy = name in REMEDIES and not (
            name == "weights and gradients" and config.model.lora
        )
        if has_remedy and size > total / 10:
            fills_context = name == "activations" and config.has_turns
            yield SHORTER_CONTEXT if fills_context else REMEDIES[name]
    if job.model.experts and may_use_transformer_engine(config, job.model):
        yield "model.kernels=torch keeps experts whole under tensor parallelism, in less memory"


def _enough_gpus(job: Job, fixed: Collection[str]) -> int | None:
    """Return a larger number of GPUs on which a layout fits: the first power of two that does."""
    for doubling in range(DOUBLINGS):
        larger = replace(job, gpus=2 ** (job.gpus.bit_length() + doubling))
        smallest = Search(larger, fixed).smallest()
        if smallest and smallest.needed_bytes <= job.usable_bytes:
            return larger.gpus
    return None
