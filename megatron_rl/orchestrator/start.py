"""Starts a training run, in the order that finds a user's mistakes soonest."""

import contextlib
from typing import NamedTuple

import torch

from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.config import Config
from megatron_rl.engine.profiling import StepProfiler
from megatron_rl.engine.scoring import ScoringEngine
from megatron_rl.engine.setup import Setup, set_up
from megatron_rl.inference.embedded.sampler import RankDecoders
from megatron_rl.inference.servers.sampler import ServerSampler, match_nccl_to_servers
from megatron_rl.model.layout import describe
from megatron_rl.monitor.progress import Progress
from megatron_rl.monitor.record import RunRecord, read_metrics
from megatron_rl.monitor.trackers import check_trackers
from megatron_rl.orchestrator.exporter import Exporter
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.loop import training_loop
from megatron_rl.orchestrator.resuming import (
    find_starting_point,
    load_starting_point,
    refuse_finished_branch,
    warn_of_changes,
    warn_of_lost_steps,
)
from megatron_rl.orchestrator.run import Run
from megatron_rl.orchestrator.run_folder import check_output_dir, claimed
from megatron_rl.orchestrator.samplers import start_sampler
from megatron_rl.orchestrator.server_check import BatchCheck, ServerCheck
from megatron_rl.orchestrator.stopping import StopRequests, start_of_job
from megatron_rl.parallel.job import running_job
from megatron_rl.parallel.signals import StopSignals
from megatron_rl.parallel.watchdog import Watchdog
from megatron_rl.runtime.background import Background
from megatron_rl.runtime.server_keys import hiding_server_keys


class RankObjects(NamedTuple):
    """The objects that every rank has, and whose commands rank 0 calls."""

    engine: ScoringEngine
    decoders: RankDecoders
    signals: StopSignals
    profiler: StepProfiler


def train(config: Config) -> list[dict[str, float | None]]:
    """Train, or resume if `config.output_dir` holds a checkpoint. Every rank calls this.

    Returns:
        The metrics of every step of the run, on every rank.
    """
    match_nccl_to_servers(config)
    with (
        hiding_server_keys(config.judge_key_variables),
        running_job(config.train.stall_timeout) as job,
        contextlib.ExitStack() as stack,
    ):
        job.control.on_rank_zero(lambda: check_trackers(config.trackers))
        setup = set_up(config, job.control)
        objects = RankObjects(
            stack.enter_context(contextlib.closing(ScoringEngine(setup, job.commands))),
            stack.enter_context(contextlib.closing(RankDecoders(setup, job.commands))),
            stack.enter_context(contextlib.closing(StopSignals(job.commands))),
            stack.enter_context(contextlib.closing(StepProfiler(config, job.commands))),
        )
        return job.commands.drive(lambda: _orchestrate(setup, objects, job.watchdog, stack))


def _orchestrate(
    setup: Setup, objects: RankObjects, watchdog: Watchdog, stack: contextlib.ExitStack
) -> list[dict[str, float | None]]:
    """Start the run and train it on rank 0, while the other ranks wait for its commands."""
    run, check = start_run(setup, objects, watchdog, stack)
    watchdog.rescue = run.rescue
    try:
        training_loop(run, check)
    except Exception:
        run.rescue()
        raise
    finally:
        watchdog.rescue = None
    return read_metrics(setup.config.output_dir)


def start_run(
    setup: Setup, objects: RankObjects, watchdog: Watchdog, stack: contextlib.ExitStack
) -> tuple[Run, BatchCheck]:
    """Check the data, claim `output_dir`, start the sampler, and load or resume the models.

    This runs on rank 0. All that it starts ends with the stack.

    Returns:
        The run, and the check that each of its batches must pass.
    """
    config = setup.config
    engine = objects.engine
    stop_requests = StopRequests(config, objects.signals, start_of_job())
    rules = setup.packing_rules(torch.cuda.is_available())

    # The checks that take seconds come before the steps that can take many minutes.
    background = Background(bool(config.rollout.max_staleness), watchdog.stall_policy)
    stack.callback(background.close)
    loader = Loader(setup, rules, background)
    end_ids, template = loader.tokenizer_facts
    side_files = SideFiles.of(setup.source.hf_assets, config, end_ids, template)
    check_output_dir(config)
    stack.enter_context(claimed(config.output_dir))
    start = find_starting_point(config, engine)
    refuse_finished_branch(start, config.train.steps)

    # The preflight check needs the GPUs' memory before the servers and the models take it.
    preflight_summary = engine.start_ranks()
    sampler = start_sampler(setup, background, objects.decoders, stack)
    loader.connect(sampler)
    engine_summary = engine.load_models(end_ids)

    load_starting_point(start, config, engine)
    step = start.step
    place, data = loader.start_at(start.progress)
    total_steps = place.total_steps(step, config)
    refuse_finished_branch(start, total_steps)
    if start.progress:
        warn_of_changes(start.progress, config, data)
    is_finished = step >= total_steps
    check = BatchCheck()
    if not is_finished:
        warn_of_lost_steps(config.output_dir, step)
        if isinstance(sampler, ServerSampler):
            check = ServerCheck(setup, sampler, engine, loader, rules, step)

    record = RunRecord(config, start.saved_step, is_finished)
    stack.callback(record.close)
    progress = stack.enter_context(Progress(step, total_steps))
    summary = [
        describe(config, setup.model, setup.world_size, setup.lora),
        engine_summary,
        preflight_summary,
        sampler.summary,
        start.summary,
        is_finished and "this run is finished: raise train.steps, or change output_dir",
    ]
    for line in filter(None, summary):
        progress.say(str(line))
    objects.signals.listen()
    run = Run(
        config=config,
        engine=engine,
        sampler=sampler,
        loader=loader,
        exporter=Exporter(setup, engine, side_files, progress.say),
        record=record,
        progress=progress,
        profiler=objects.profiler,
        stop_requests=stop_requests,
        side_files=side_files,
        data=data,
        step=step,
        place=place,
        resumed_from=start.own_checkpoint,
    )
    return run, check
