"""The training loop. Every rank runs it, and the loader's methods execute on rank 0."""

import time

from megatron_rl.config import Config
from megatron_rl.engine.learner import Trained, to_device
from megatron_rl.monitor.profiling import profiled
from megatron_rl.monitor.record import read_metrics
from megatron_rl.monitor.throughput import throughput
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.run import Run, open_run
from megatron_rl.orchestrator.servers import match_nccl_to_servers
from megatron_rl.rollout.evaluation import as_metrics
from megatron_rl.runtime.server_keys import hiding_server_keys


@hiding_server_keys()
def train(config: Config) -> list[dict[str, float | None]]:
    """Train, or resume if `config.output_dir` holds a checkpoint. Returns each step's metrics."""
    match_nccl_to_servers(config)
    with open_run(config) as run, run.saving_on_failure():
        take_steps(run)
        return run.control.on_rank_zero(lambda: read_metrics(config.output_dir))


def take_steps(run: Run) -> None:
    """Until the run is finished, or is asked to stop."""
    config, before = run.config, {}
    evaluates = config.data.eval_path is not None
    if evaluates and run.step == 0:
        before = as_metrics(run.evaluate(), "initial_")
    run.progress.restart_clock()

    while not run.finished:
        if reason := run.stop.agreed(run.progress.is_closed):
            run.save()
            run.stop.acknowledge()
            unsaved = "" if config.checkpoint.every else ", unsaved since checkpoint.every is 0"
            run.progress.say(f"stopped after step {run.step} by {reason}{unsaved}")
            return

        updates_before = run.learner.updates_made()
        with profiled(config, run.step + 1, run.control.rank):
            metrics = train_step(run)
        metrics |= before
        before = {}
        if config.rollout.max_staleness:
            run.publish()  # at once, so that sampling goes on through all that follows
        if evaluates and (run.finished or _due(run.step, config.eval.every)):
            started = time.perf_counter()
            metrics |= as_metrics(run.evaluate())
            metrics["time_eval"] = time.perf_counter() - started
        run.report(metrics)
        run.loader.call(Loader.note_outcome, run.learner.updates_made() > updates_before)
        # Before the checkpoint, so that a resumed run cannot have skipped an export.
        if _due(run.step, config.checkpoint.hf_every):
            run.export(is_final=False)
        if _due(run.step, config.checkpoint.every):
            run.save()

    run.save()
    run.export(is_final=True)


def train_step(run: Run) -> dict[str, float]:
    """One step, from the rollouts' arrival to the new weights. Returns its metrics."""
    loader, learner, step = run.loader, run.learner, run.step + 1

    # Sample, score, validate, filter, take advantages and pack: all in the loader's stream.
    started = time.perf_counter()
    batch = run.next_batch()
    arrived = time.perf_counter()

    rollouts = loader.call(Loader.outcome)
    steps, critic_metrics, policy = rollouts.planned_steps, {}, Trained()
    with run.watchdog.lockstep():
        updates = to_device(batch, run.end_ids)
        if learner.critic:
            values = run.control.gather(learner.values(updates))
            learner.add_columns(updates, loader.scatter(Loader.finish_gae, values))
            rollouts = loader.call(Loader.outcome)  # which now has the critic's metrics
            critic_metrics = learner.train_critic(updates, steps)
        if step > run.config.critic.warmup_steps:
            policy = learner.train_policy(updates, steps)
        seconds = time.perf_counter() - arrived
        traced = run.control.gather(learner.traced(updates))
    speed = throughput(
        rollouts.metrics["computed_tokens"], rollouts.flops, seconds, run.control.size
    )
    times = {
        "time_rollout": arrived - started,
        "time_train": seconds,
        "time_weight_sync": run.take_sync_seconds(),
    }
    metrics = {"step": step} | rollouts.metrics | policy.metrics | critic_metrics | times | speed
    run.complete_step(metrics, rollouts.position, steps)
    loader.call(Loader.save_trace, step, traced, policy.ratio_histogram)
    return metrics


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
