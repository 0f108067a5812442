"""Silent faults to plant, which the checks must then catch."""

from unittest import mock

import torch
from megatron.core import tensor_parallel

from megatron_rl.batching import sequence
from megatron_rl.model.distributed import gpt
from megatron_rl.model.ops import attention, delta_rule
from megatron_rl.model.ops.segments import Segments
from megatron_rl.parallel import logprobs, sharding


def count_not_reduced():
    return mock.patch.object(sharding, "dist", mock.Mock())


def gradient_not_summed_over_tp():
    gather = logprobs.tensor_parallel.gather_from_sequence_parallel_region
    unsummed = mock.Mock(gather_from_sequence_parallel_region=lambda x, **_: gather(x, False))
    return mock.patch.object(logprobs, "tensor_parallel", unsummed)


def shift_off_by_one():
    return mock.patch.object(sequence, "scoring_position", lambda position: max(position - 2, 0))


def causal_kernel_unscaled():
    """It shows only in a micro-batch that one sample fills."""
    attend = attention._causal_attention
    return mock.patch.object(attention, "_causal_attention", lambda *inputs: attend(*inputs[:3], 1))


def norm_of_one_tp_rank():
    def unmark(model):
        for parameter in model.parameters():
            parameter.tensor_model_parallel = False

    return mock.patch.object(gpt, "mark_split_parameters", unmark)


def only_megatrons_own_layers_marked():
    """Transformer Engine's grouped experts are not counted as split. It shows only with those."""

    def mark_by_class(stage):
        for module in stage.modules():
            if isinstance(module, tensor_parallel.VocabParallelEmbedding):
                module.weight.tensor_model_parallel = True
            if isinstance(module, tensor_parallel.ColumnParallelLinear):
                for parameter in module.parameters():
                    parameter.tensor_model_parallel = True

    return mock.patch.object(gpt, "mark_split_parameters", mark_by_class)


def state_leaks_between_siblings():
    """A segment starts from its sibling's final state, as if the pack were one sequence."""
    rule = delta_rule.delta_rule

    def leaking(*inputs, sequences, states, goes_on):
        if states is not None:
            ended = rule(*inputs, sequences=sequences, states=states)[1]
            states = torch.cat([states[:1], ended[:-1]])
        return rule(*inputs, sequences=sequences, states=states)

    return mock.patch.object(delta_rule, "delta_rule", leaking)


def convolution_reads_neighbours():
    def neighbours(segments, taps):
        size = len(segments.by_level.order)
        before = torch.arange(size) - torch.arange(taps - 1, 0, -1)[:, None]
        return before.where(real(segments, taps) < size, size)

    real = Segments._ancestors
    return mock.patch.object(Segments, "_ancestors", neighbours)


OF_RECURRENT_LAYERS = [state_leaks_between_siblings, convolution_reads_neighbours]
ALL = [count_not_reduced, gradient_not_summed_over_tp, shift_off_by_one, norm_of_one_tp_rank]
