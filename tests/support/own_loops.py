"""Run a user's own loop on launched ranks, and load the examples of such loops."""

import importlib.util
import re

from megatron_rl.library.launched_ranks import dismiss_other_ranks
from tests.support.commands import ROOT
from tests.support.models import SMOLLM
from tests.support.ranks import run_ranks
from tests.support.runs import recording_gradients

EXAMPLES = ROOT / "examples" / "own_loop"


def run_script(ranks, script, *arguments):
    """Call `script(history, *arguments)` on ranks as torchrun would, and return rank 0's result.

    `history` is a `History` to which the gradient of each update is added.
    """
    result, *others = run_ranks(ranks, _as_script, script, arguments)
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
