"""Act at a chosen point of a run, from within the process of a rank."""

import itertools
import os
import signal
import threading
from unittest import mock

from megatron_rl.checkpoint import writer_thread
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
    """Return a patch that calls `action(run)` on rank 0 after this step's metrics are written.

    The checkpoints of earlier steps are whole by then, however slow the disk is.
    """

    def act(run):
        if run.step == step:
            _wait_for_earlier_saves()
            action(run)

    return after_each_step(act)


def on_every_rank_after_step(step, action):
    """Return a patch that calls `action()` on every rank at the end of this start's nth step.

    The checkpoints of earlier steps are whole by then, however slow the disk is.
    """
    traced = Learner.traced
    steps = itertools.count(1)

    def act_and_trace(learner, minibatches):
        if next(steps) == step:
            _wait_for_earlier_saves()
            action()
        return traced(learner, minibatches)

    return mock.patch.object(Learner, "traced", act_and_trace)


def writer_threads():
    """Return the threads of this process that are writing a checkpoint."""
    return [thread for thread in threading.enumerate() if thread.name == writer_thread.THREAD_NAME]


def _wait_for_earlier_saves():
    for thread in writer_threads():
        thread.join()


def touch_stop_file(run):
    """Ask the run to stop before its next step."""
    (run.config.output_dir / "STOP").touch()


def kill_this_rank(*_):
    """End this process as `kill -9` does."""
    os.kill(os.getpid(), signal.SIGKILL)


def saved_checkpoints(config):
    """Return the names of all that is in a run's `checkpoints/` folder."""
    return sorted(path.name for path in config.output_dir.glob("checkpoints/*"))
