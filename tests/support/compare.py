"""Hold a run to the oracle."""

from pathlib import Path

import pytest

from tests.support.oracle import expected_history
from tests.support.ranks import run_ranks
from tests.support.runs import train_watched, weights_in

TOLERANCE = 1e-5
# An update is about a thousandth of its weight, and is stored in that weight's float32.
UPDATE_TOLERANCE = 1e-3
COUNTS = {"step", "trainable_tokens", "kept_tokens", "skipped_updates", "missing_rollout_logprobs"}
# How the names of those metrics start that the layout and the packing may change.
COSTS = ("time_", "tokens_", "tflops", "computed_tokens", "backward_tokens")


def relative_error(actual, expected):
    return float(
        (actual.detach().double() - expected).norm() / expected.double().norm().clamp(min=1e-12)
    )


def assert_tensors_match(actual, expected, what, tolerance=TOLERANCE):
    assert actual.keys() == expected.keys()
    errors = {name: relative_error(actual[name], expected[name]) for name in expected}
    wrong = {name: f"{error:.1e}" for name, error in errors.items() if not error <= tolerance}
    assert not wrong, f"{what}: {wrong}"


def assert_matches_oracle(history, config):
    expected = expected_history(config)
    for kind in ("gradients", "critic_gradients"):
        pairs = zip(getattr(history, kind), getattr(expected, kind), strict=True)
        for update, (actual, wanted) in enumerate(pairs, 1):
            assert_tensors_match(actual, wanted, f"{kind} of update {update}")
    for actual, wanted in zip(history.metrics, expected.metrics, strict=True):
        for name, value in wanted.items():
            close = (
                value
                if name in COUNTS or value is None
                else pytest.approx(value, rel=TOLERANCE, abs=1e-6)
            )
            assert actual[name] == close, f"{name} at step {wanted['step']}"
    assert_tensors_match(history.weights, expected.weights, "weights")
    start = weights_in(Path(config.model.path))
    moved = [
        {name: each[name].double() - start[name] for name in each}
        for each in (history.weights, expected.weights)
    ]
    assert_tensors_match(*moved, "change of the weights", UPDATE_TOLERANCE)


def check_runs(ranks, *configs, **launch):
    """Train each config on real ranks, and compare everything."""
    histories = run_ranks(ranks, train_watched, *configs, **launch)[0]
    for history, config in zip(histories, configs, strict=True):
        assert history.gradients, "nothing was trained"
        assert_matches_oracle(history, config)
    return histories
