import torch

from megatron_rl.model.ops.convolution import convolve
from megatron_rl.model.ops.segments import Segments
from tests.support.recurrence import DEPTH, inputs, our_rule, plain_rule
from tests.support.trees import output_and_gradients

CPU = torch.device("cpu")


def test_chunks_on_a_tree_are_the_rule_a_token_at_a_time():
    tensors = inputs(torch.float64)
    torch.testing.assert_close(*(output_and_gradients(f, tensors) for f in (our_rule, plain_rule)))
    assert len(Segments(DEPTH, CPU).levels) == 4


def test_the_convolution_reads_ancestors():
    def plain(tokens, taps):
        path, outputs = [torch.zeros(5)] * 3, []
        for token, depth in zip(tokens, DEPTH, strict=True):
            path = [*path[: depth + 3], token]
            outputs.append((torch.stack(path[-4:], dim=1) * taps).sum(dim=1))
        return torch.stack(outputs)

    def ours(tokens, taps):
        return convolve(tokens, taps, Segments(DEPTH, CPU).ancestors(4))

    tensors = torch.randn(len(DEPTH), 5), torch.randn(5, 4)
    torch.testing.assert_close(
        *(output_and_gradients(each, tensors) for each in (ours, plain)), rtol=1e-4, atol=1e-4
    )
