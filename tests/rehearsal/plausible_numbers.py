"""Stand-ins for the values that the host reads from the device, which would all be zero."""

import contextlib
from unittest import mock

import torch
from megatron.core.transformer.moe import token_dispatcher

from megatron_rl.algorithms.metric_sums import MetricSums


@contextlib.contextmanager
def plausible_numbers():
    """Keep the trainer from skipping every update and every expert."""
    with _some_tokens_kept(), _evenly_loaded_experts():
        yield


def _some_tokens_kept():
    metrics = MetricSums.metrics
    return mock.patch.object(
        MetricSums, "metrics", lambda sums: metrics(sums) | {"loss": 0, "kept_tokens": 1}
    )


@contextlib.contextmanager
def _evenly_loaded_experts():
    """Make Megatron's token dispatcher send the same number of tokens to every expert."""
    dispatcher = token_dispatcher.MoEAlltoAllTokenDispatcher
    count_tokens = dispatcher.preprocess
    permute = token_dispatcher.permute

    def count_even_routes(self, routes):
        tokens, experts = routes.shape
        chosen = torch.arange(tokens * self.config.moe_router_topk).view(tokens, -1) % experts
        with mock.patch.object(
            token_dispatcher,
            "gather_from_sequence_parallel_region",
            lambda counts, group: counts.repeat(group.size()),
        ):
            counts = count_tokens(self, torch.zeros(tokens, experts).scatter_(1, chosen, 1))
        for name in ("input_splits", "output_splits", "output_splits_tp"):
            if getattr(self, name) is not None:
                setattr(self, name, getattr(self, name).numpy())
        return counts

    def permute_all(*arguments, num_out_tokens, **keywords):
        with mock.patch.object(
            torch.Tensor, "masked_select", lambda x, _: x.flatten()[:num_out_tokens].clone()
        ):
            return permute(*arguments, num_out_tokens=num_out_tokens, **keywords)

    with (
        mock.patch.object(dispatcher, "preprocess", count_even_routes),
        mock.patch.object(token_dispatcher, "permute", permute_all),
    ):
        yield
