"""Act at a chosen point of a run, from within the process of a rank."""

import itertools
from unittest import mock

from megatron_rl.engine.learner import Learner
from megatron_rl.orchestrator.run import Run


def after_each_step(action):
    """Return a patch that calls `action(run)` on rank 0 after each step's metrics are written."""
    report = Run.report

    def report_and_act(run):
        report(run)
        action(run)

    return mock.patch.object(Run, "report", report_and_act)


def after_step(step, action):
    """Return a patch that calls `action(run)` on rank 0 after this step's metrics are written."""
    return after_each_step(lambda run: action(run) if run.step == step else None)


def on_every_rank_after_step(step, action):
    """Return a patch that calls `action()` on every rank at the end of this start's nth step."""
    traced = Learner.traced
    steps = itertools.count(1)

    def act_and_trace(learner, minibatches):
        if next(steps) == step:
            action()
        return traced(learner, minibatches)

    return mock.patch.object(Learner, "traced", act_and_trace)


def touch_stop_file(run):
    (run.config.output_dir / "STOP").touch()


def saved_checkpoints(config):
    """Return the names of all that is in a run's `checkpoints/` folder."""
    return sorted(path.name for path in config.output_dir.glob("checkpoints/*"))
