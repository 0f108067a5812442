"""Make up the values that the trainer reads from the stand-in GPU, where all would be zero."""

import contextlib
from unittest import mock

import numpy as np

from megatron_rl.algorithms.metric_sums import MetricSums
from megatron_rl.model.layers import dispatch


@contextlib.contextmanager
def plausible_numbers():
    """Report kept tokens and evenly loaded experts, so that no update or expert is skipped."""
    with _some_tokens_kept(), _evenly_loaded_experts():
        yield


def _some_tokens_kept():
    metrics = MetricSums.metrics
    return mock.patch.object(
        MetricSums, "metrics", lambda sums: metrics(sums) | {"loss": 0, "kept_tokens": 1}
    )


@contextlib.contextmanager
def _evenly_loaded_experts():
    """Make every rank send the same number of rows to every expert."""
    sort_rows = dispatch.Dispatch.__init__
    read_on_host = dispatch._read_on_host

    def sort_evenly(self, experts, gates, expert_count, slices):
        def even_counts(*arguments):
            counts = np.bincount(np.arange(experts.numel()) % expert_count, minlength=expert_count)
            return np.resize(counts, read_on_host(*arguments).shape)

        with mock.patch.object(dispatch, "_read_on_host", even_counts):
            sort_rows(self, experts, gates, expert_count, slices)

    with mock.patch.object(dispatch.Dispatch, "__init__", sort_evenly):
        yield
