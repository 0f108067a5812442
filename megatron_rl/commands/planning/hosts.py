"""Estimate the host memory that a training node needs for its copies of the model's state."""

import math

from megatron_rl.checkpoint.hf import SHARD_BYTES
from megatron_rl.commands.planning.job import Job
from megatron_rl.config import Config
from megatron_rl.engine.stages import Stage


def host_bytes(job: Job, config: Config) -> dict[str, float]:
    """Estimate the host memory of the training node that needs the most, in `config`'s layout.

    The processes themselves, the data and the rollouts come on top.

    Returns:
        The bytes for "offloaded optimizer", "checkpoint" and "export and weight sync".
    """
    layout = config.parallel
    ranks = min(job.gpus, job.gpus_per_node)
    # The ranks of a pipeline stage are consecutive, so a node has several stages only if they are
    # smaller than it is.
    stage_ranks = min(job.gpus // layout.pipeline, ranks)
    stages_per_node = math.ceil(ranks / stage_ranks)
    stages = [
        _stage_bytes(job, config, stage, stage_ranks) for stage in job.memory.policy.stages(layout)
    ]
    stages.sort(key=sum, reverse=True)
    offloaded, checkpoint = map(sum, zip(*stages[:stages_per_node], strict=True))
    model_bytes = job.memory.policy.parameter_count * job.memory.itemsize
    return {
        "offloaded optimizer": offloaded,
        "checkpoint": checkpoint if config.checkpoint.every and config.checkpoint.background else 0,
        # During an export or a weight sync through the disk, each rank holds one file.
        "export and weight sync": min(ranks * SHARD_BYTES, model_bytes),
    }


def _stage_bytes(job: Job, config: Config, stage: Stage, ranks: int) -> tuple[float, float]:
    """Return the offloaded bytes and the checkpoint's bytes on the first `ranks` of a stage."""
    layout = config.parallel
    offloaded = 0.0
    checkpoint = 0.0
    for parameters, optimizer in job.memory.trained_models(config, stage):
        # Of the ranks that hold the same weights, only the first saves them.
        saved = (parameters.total - parameters.experts) * min(layout.tensor, ranks)
        saved += parameters.experts * min(layout.tensor * layout.expert, ranks)
        optimized = parameters.optimized(layout, job.gpus) * ranks
        saved_state = optimized if layout.distributed_optimizer else saved
        checkpoint += saved * job.memory.itemsize + saved_state * job.memory.optimizer_itemsize
        offloaded += optimized * job.memory.optimizer_itemsize * optimizer.offload
    return offloaded, checkpoint
