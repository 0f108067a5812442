"""Check that rehearsed steps after the warm-up neither compile kernels nor make the host wait."""

from tests.rehearsal import rehearsed_runs
from tests.support.ranks import run_ranks

# The host may wait in this module, because an all-to-all needs its split sizes on the host.
DISPATCH = "megatron_rl.model.layers.dispatch:"


def assert_second_step_never_waits(config):
    """Rehearse two steps on one rank, check that the second never waits, and return the first."""
    (runs,) = run_ranks(1, rehearsed_runs.rehearse_all_ranks, config, gpu=True, deadline=1400)
    ((warm_up, second),) = runs
    assert second.trained_sizes
    assert not second.loop_waits
    return warm_up


def assert_no_stalls_after_warm_up(steps):
    """Check that steps after the first compile nothing, and seldom make the host wait."""
    assert steps[0].compiled, "the warm-up compiled nothing, so compilations are not seen"
    for step in steps[1:]:
        assert step.trained_sizes
        assert not step.compiled
        assert not [line for line in step.loop_waits if not line.startswith(DISPATCH)]
        # Each model may wait for the norms of its dense and expert gradients, and for an offload.
        assert 0 < step.optimizer_waits.total() <= 4
