"""`megatron-rl plan`: the layouts that fit a job, and what its samplers and hosts need."""

from collections.abc import Collection, Iterator
from typing import Any

from megatron_rl.checkpoint import fp8
from megatron_rl.commands.planning import samplers
from megatron_rl.commands.planning.advice import why_nothing_fits
from megatron_rl.commands.planning.hosts import host_bytes
from megatron_rl.commands.planning.job import Job
from megatron_rl.commands.planning.lengths import assumption_about_lengths
from megatron_rl.commands.planning.search import SEARCHED_KEYS, Ranked, Search, as_overrides
from megatron_rl.config import Config
from megatron_rl.engine import image_memory
from megatron_rl.model.distributed.megatron_options import (
    refuse_transformer_engine_options,
    validate_megatron_options,
)
from megatron_rl.model.kernels import may_use_transformer_engine
from megatron_rl.runtime.errors import UserError

FORMAT_VERSION = 1
LAYOUTS_SHOWN = 5


def plan(
    config: Config,
    gpus: int,
    gpu_memory: float,
    gpus_per_node: int = 8,
    fixed: Collection[str] = (),
) -> dict[str, Any]:
    """Find the layouts in which a run fits on some GPUs. No data, tokenizer or weights are read.

    Args:
        config: The run's config.
        gpus: The number of GPUs that train. Servers with GPUs of their own come on top.
        gpu_memory: The memory of each GPU, in GB.
        gpus_per_node: The number of GPUs in a node, which NVLink connects.
        fixed: Keys such as `parallel.tensor` that must keep the config's value.

    Returns:
        The report that `plan --json` prints and `describe` formats. docs/planning.md lists its
        fields.

    Raises:
        UserError: No layout fits, or the run could not start in any.
    """
    job = Job.of(config, gpus, gpu_memory * 1e9, gpus_per_node)
    _refuse_settings_that_cannot_run(job)
    fixed = [key for key in SEARCHED_KEYS if key in fixed]
    layouts = Search(job, fixed).fitting()
    if not layouts:
        raise UserError(why_nothing_fits(job, fixed))

    shares_gpus = samplers.shares_gpus(job)
    if shares_gpus:
        servers = samplers.shared_servers(job, layouts[0].candidate.config)
    else:
        servers = samplers.separate_servers(job) if config.uses_servers else []
    return {
        "format_version": FORMAT_VERSION,
        "model": config.model.path,
        "parameters": job.memory.policy.parameter_count,
        "gpus": gpus,
        "gpu_memory_gb": gpu_memory,
        "usable_memory_gb": _gigabytes(job.usable_bytes),
        "longest_sample": job.lengths.total,
        "layouts": [_layout_entry(job, ranked) for ranked in layouts],
        "samplers": {
            "source": config.rollout.source,
            "shares_gpus": shares_gpus or config.rollout.source == "embedded",
            "episodes_at_once": samplers.episodes_at_once(config),
            "servers": [_server_entry(size) for size in servers],
        },
        "notes": list(_notes(job, servers)),
    }


def describe(report: dict[str, Any]) -> Iterator[str]:
    """Yield the lines that `megatron-rl plan` prints for a report from `plan`."""
    layouts = report["layouts"]
    yield (
        f"{report['model']} ({report['parameters']:,} parameters), with samples of up to "
        f"{report['longest_sample']:,} tokens"
    )
    yield (
        f"training on {report['gpus']:,} x {report['gpu_memory_gb']:g} GB, of which tensors may "
        f"fill {report['usable_memory_gb']:.1f} GB"
    )
    yield f"\nlayouts that fit: {len(layouts):,}. These are the fastest, as estimated for H100s:"
    decimals = 1 if layouts[0]["step_seconds"] >= 10 else 3
    for number, layout in enumerate(layouts[:LAYOUTS_SHOWN], 1):
        yield (
            f"{number}. {layout['step_seconds']:,.{decimals}f} s a step, "
            f"{layout['memory_gb']:.1f} GB a GPU, {layout['host_memory_gb']:,.0f} GB a host, "
            f"DP {layout['data_parallel']}"
        )
        yield f"   {' '.join(layout['overrides'])}"
    yield "\nthe first layout in detail:"
    for title, field, places in [
        ("seconds a step", "step_seconds_by_part", decimals),
        ("GB on the fullest GPU", "memory_gb_by_part", 1),
        ("GB on the fullest host", "host_memory_gb_by_part", 1),
    ]:
        parts = (f"{name} {value:,.{places}f}" for name, value in layouts[0][field].items())
        yield f"  {title}: {', '.join(parts)}"
    yield from _describe_samplers(report["samplers"])
    yield from (f"\nnote: {note}" for note in report["notes"])


def _refuse_settings_that_cannot_run(job: Job) -> None:
    """Raise a `UserError` for the settings that a run would refuse, whatever its layout."""
    config = job.config
    weight_bytes = job.memory.policy.parameter_count * job.memory.itemsize
    if problem := samplers.embedded_problem(config, weight_bytes, job.gpu_bytes):
        raise UserError(f"no layout fits, because {problem}")
    uses_all_gpus = samplers.shares_gpus(job) and not config.server.devices
    if uses_all_gpus and job.gpus % config.server.tensor_parallel:
        raise UserError(
            f"server.tensor_parallel does not divide the trainer's {job.gpus} GPUs: "
            "change it, or name the servers' GPUs in server.devices"
        )
    if config.server.quantization:
        fp8.check_family(job.model)
    options = validate_megatron_options(config.model.megatron, job.model)
    if not may_use_transformer_engine(config, job.model):
        refuse_transformer_engine_options(options)


def _layout_entry(job: Job, ranked: Ranked) -> dict[str, Any]:
    (config, memory, _), seconds = ranked
    host = host_bytes(job, config)
    return {
        "parallel": config.parallel.model_dump(),
        "optimizer": {"offload": config.optimizer.offload},
        "train": {"micro_batch_tokens": config.train.micro_batch_tokens},
        "overrides": as_overrides(config),
        "data_parallel": job.gpus // config.parallel.ranks_per_replica,
        "memory_gb": _gigabytes(sum(memory.values())),
        "memory_gb_by_part": {name: _gigabytes(size) for name, size in memory.items()},
        "step_seconds": round(sum(seconds.values()), 3),
        "step_seconds_by_part": {name: round(part, 3) for name, part in seconds.items()},
        "host_memory_gb": _gigabytes(sum(host.values())),
        "host_memory_gb_by_part": {name: _gigabytes(size) for name, size in host.items()},
    }


def _server_entry(size: samplers.ServerSize) -> dict[str, Any]:
    return {
        "gpus_per_server": size.gpus,
        "servers": size.servers,
        "weights_gb": _gigabytes(size.weight_bytes),
        "kv_cache_gb": _gigabytes(size.cache_bytes),
        "sequences": size.sequences,
        "needs_expert_parallel": size.needs_expert_parallel,
    }


def _notes(job: Job, servers: list[samplers.ServerSize]) -> Iterator[str]:
    """Yield what the plan has assumed, and what else the user must set for the run to start."""
    config = job.config
    if assumption := assumption_about_lengths(config):
        yield assumption
    if config.expects_images:
        yield f"{image_memory.ASSUMPTION}. The time of the vision tower is not counted"
    elif job.model.vision:
        yield "the run is assumed to have no images. A dry run counts those in the data"
    if config.has_turns:
        yield "an episode of several turns is assumed to fill the model's whole context"
    if config.uses_servers and job.model.is_quantised and not config.server.quantization:
        yield (
            "a server that starts from this quantised model cannot take the trainer's weights: "
            "pass it through `megatron-rl convert --to hf` first"
        )
    if config.model.megatron:
        yield "the estimates do not count what model.megatron saves or costs"
    if config.starts_servers and job.gpus > job.gpus_per_node:
        yield (
            "a job on several nodes cannot start its own servers: start them separately and set "
            "rollout.urls, as launch/slurm_with_servers.sbatch does"
        )
    elif (
        config.starts_servers
        and not samplers.shares_gpus(job)
        and min(config.server.devices or [0]) < job.gpus
    ):
        yield "these settings need servers on GPUs of their own: name those in server.devices"
    if config.uses_servers and not servers:
        yield "no server of such GPUs can hold both the model and the cache of the longest sample"
    elif servers and servers[0].gpus > job.gpus_per_node:
        remedy = "" if config.server.quantization else ". server.quantization=fp8 needs fewer GPUs"
        yield f"each server spans several nodes, so it must be started by hand{remedy}"
    if any(size.needs_expert_parallel for size in servers):
        yield (
            "the servers marked * must keep their FP8 experts whole: give SGLang --ep-size with "
            "the server's number of GPUs, or give vLLM --enable-expert-parallel"
        )


def _describe_samplers(sizes: dict[str, Any]) -> Iterator[str]:
    if sizes["source"] == "embedded":
        yield "\nthe embedded engine samples on the trainer's GPUs, and is counted above"
    if not sizes["servers"]:
        return
    if sizes["shares_gpus"]:
        yield f"\n{sizes['source']} servers, on the trainer's GPUs beside the first layout:"
    else:
        episodes = sizes["episodes_at_once"]
        yield f"\n{sizes['source']} servers on further GPUs, to run {episodes:,} episodes at once:"
    yield "  servers  GPUs each  weights a GPU  KV cache a GPU       samples at once"
    for size in sizes["servers"]:
        yield (
            f"  {size['servers']:7,}  {size['gpus_per_server']:9}  {size['weights_gb']:10.1f} GB  "
            f"{size['kv_cache_gb']:11.1f} GB  {size['sequences']:20,}"
            + " *"
            * size["needs_expert_parallel"]
        )


def _gigabytes(size: float) -> float:
    return round(size / 1e9, 6)
