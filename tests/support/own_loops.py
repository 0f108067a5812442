"""Run a user's own loop on launched ranks, and load the examples of such loops."""

import importlib.util
import re

import numpy as np
import pytest

from megatron_rl import Sample, Trainer, UserError
from megatron_rl.library.launched_ranks import dismiss_other_ranks
from tests.support.commands import ROOT
from tests.support.models import SMOLLM
from tests.support.oracle_advantages import read_groups, set_episode_advantages
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, read_model_weights, recording_gradients

EXAMPLES = ROOT / "examples" / "own_loop"
# The loop masks its own samples, so a trainer knows nothing of filters.
ABSENT_METRICS = ("filter/mask_truncated", "unscored_trajectories")


def run_script(ranks, script, *arguments, **launch):
    """Call `script(history, *arguments)` on ranks as torchrun would, and return rank 0's result.

    `history` is a `History` to which the gradient of each update is added. `launch` has further
    arguments for `run_ranks`, such as `gpu=True`.
    """
    result, *others = run_ranks(ranks, _as_script, script, arguments, **launch)
    assert others == ["exited with 0"] * len(others)
    return result


def _as_script(script, arguments):
    with recording_gradients() as history:
        try:
            result = script(history, *arguments)
        except SystemExit as end:
            return f"exited with {end.code}"
    dismiss_other_ranks()  # These ranks end without running Python's exit handlers.
    return result


def groups_with_advantages(config):
    """Return the groups of a config's rollout file, with the advantages that the oracle gives."""
    groups = read_groups(config.rollout.path)
    set_episode_advantages(groups, config.advantage)
    for turn in (turn for group in groups for episode in group for turn in episode):
        turn.sample.advantages = np.zeros(len(turn.sample.response_ids))
        turn.sample.advantages[turn.sample.trainable] = turn.advantages
    return [[turn.sample for episode in group for turn in episode] for group in groups]


def accumulate(history, config, groups, loss=None):
    """Train each step in calls of unequal sizes, with other work of the ranks between them."""
    size = config.rollout.groups_per_step
    settings = config if loss is None else dict(config) | {"loss": {}}
    with Trainer(settings) as trainer:
        for start in range(0, len(groups), size):
            first, second, *rest = groups[start : start + size]
            trainer.forward_backward(first, loss)
            trainer.logprobs(second)
            trainer.forward_backward([], loss)
            with pytest.raises(UserError, match="response_ids"):
                trainer.forward_backward([Sample([5], [-1], advantages=1)], loss)
            trainer.forward_backward([second], loss)
            trainer.save()
            trainer.forward_backward(rest, loss)
            trainer.optim_step()
        trainer.export(config.output_dir / "model")
    history.metrics = read_metrics(config.output_dir)
    history.weights = read_model_weights(config.output_dir / "model")
    return history


def example(name):
    """Return a new copy of an example's module, without running its main program."""
    spec = importlib.util.spec_from_file_location(f"example_{name}", EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def tiny_grpo(model, folder):
    """Return the GRPO example's text, changed to take two steps with a tiny model."""
    text = (EXAMPLES / "grpo.py").read_text()
    text = text.replace(SMOLLM, str(model)).replace("runs/own_grpo", str(folder))
    return text.replace("trainer.step < 16", "trainer.step < 2")


def final_reward(printed):
    """Return the held-out reward that an example has printed at its end."""
    return float(re.search(r"held-out reward after: (\S+)", printed)[1])
