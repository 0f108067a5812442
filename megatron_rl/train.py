"""The training loop. Every rank runs it, and the loader's methods execute on rank 0."""

import time

from megatron_rl.config import Config
from megatron_rl.learner import IDLE_METRICS, to_device
from megatron_rl.rollout.loader import Loader
from megatron_rl.run import Run, open_run


def train(config: Config) -> None:
    """Train, or resume if `config.output_dir` holds a checkpoint. Call it on every rank."""
    with open_run(config) as run:
        evaluates = config.data.eval_path is not None
        before = {}
        if evaluates and run.step == 0:
            before = _prefixed("eval/initial_", run.evaluate())
        run.progress.restart_clock()

        while not run.finished():
            if reason := run.stop.agreed():
                run.save()
                run.stop.acknowledge()
                run.progress.say(f"stopped after step {run.step} by {reason}")
                return

            metrics, trained = train_step(run)
            if evaluates and (run.finished() or _due(run.step, config.eval.every)):
                metrics |= _prefixed("eval/", run.evaluate())
            run.report(metrics | before)
            before = {}
            run.loader.call(Loader.note_outcome, trained)
            if _due(run.step, config.checkpoint.every):
                run.save()

        run.save()
        run.export()


def train_step(run: Run) -> tuple[dict[str, float], bool]:
    """Returns the step's metrics, and whether any model learned from it."""
    loader, learner, step = run.loader, run.learner, run.step + 1
    updates_before = learner.updates_made()

    started = time.perf_counter()
    run.order_rollouts(step, 1)
    share = loader.scatter(Loader.next_step)
    run.order_rollouts(step + 1, run.config.rollout.max_staleness)  # made while this step trains
    arrived = time.perf_counter()

    metrics, updates = dict(IDLE_METRICS), to_device(share)
    if learner.critic:
        values = run.control.gather(learner.values(updates))
        learner.add_columns(updates, loader.scatter(Loader.finish_gae, values))
        metrics |= learner.train_critic(updates)
    if step > run.config.critic.warmup_steps:
        metrics |= learner.train_policy(updates)
    time_train = time.perf_counter() - arrived

    run.step = step
    metrics |= {
        "time_rollout": arrived - started,
        "time_train": time_train,
        "tokens_per_second": metrics["computed_tokens"] / time_train,
    }
    return {"step": step} | loader.call(
        Loader.metrics
    ) | metrics, learner.updates_made() > updates_before


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in metrics.items()}
