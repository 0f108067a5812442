"""Silent faults to plant, which the checks must then catch."""

from unittest import mock

from megatron_rl.batching import tree
from megatron_rl.model.gpt import TreeGPTModel
from megatron_rl.parallel import logprobs, sharding


def count_not_reduced():
    return mock.patch.object(sharding, "dist", mock.Mock())


def gradient_not_summed_over_tp():
    gather = logprobs.tensor_parallel.gather_from_sequence_parallel_region
    unsummed = mock.Mock(gather_from_sequence_parallel_region=lambda x, **_: gather(x, False))
    return mock.patch.object(logprobs, "tensor_parallel", unsummed)


def shift_off_by_one():
    return mock.patch.object(tree, "scoring_position", lambda position: (position - 2).clip(0))


def norm_of_one_tp_rank():
    def unmark(model):
        for parameter in model.parameters():
            parameter.tensor_model_parallel = False

    return mock.patch.object(TreeGPTModel, "_mark_split_parameters", unmark)


ALL = [count_not_reduced, gradient_not_summed_over_tp, shift_off_by_one, norm_of_one_tp_rank]
