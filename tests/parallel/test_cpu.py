"""The tuning for CPUs is correct, and the patches for Megatron affect nothing else."""

import weakref
from unittest import mock

import pytest
import torch

import megatron_rl
from megatron_rl.model.layers.mlp import _LeanSwiglu
from megatron_rl.parallel import accumulation, cpu, cpu_tuning
from tests.support.ranks import run_ranks
from tests.support.runs import file_config


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("rows", [8, 40, 200, 900])
@pytest.mark.parametrize("mkl_from_rows", [64, float("inf")], ids=["AVX2", "AVX-512"])
def test_a_tuned_product_is_correct_for_any_memory_order(
    mkl_from_rows, rows, transposed, monkeypatch
):
    monkeypatch.setattr(cpu_tuning, "MKL_FROM_ROWS", mkl_from_rows)
    torch.manual_seed(0)
    left = torch.randn(rows, 300)
    right = torch.randn(300, 410)[:, 5:405]
    if transposed[0]:
        left = left.T.contiguous().T
    if transposed[1]:
        right = right.T.contiguous().T
    with cpu_tuning.tuned_for_cpu():
        products = left @ right, left[:0] @ right, left[:1].expand(3, -1) @ right
    exact = (left.double() @ right.double()).float()
    torch.testing.assert_close(
        products, (exact, exact[:0], exact[:1].expand(3, -1)), rtol=1e-5, atol=1e-4
    )
    assert products[0].is_contiguous()


@pytest.mark.parametrize("has_avx512", [False, True], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("rows", [2, 8, 32])
@pytest.mark.parametrize("outputs", [16, 96, 100], ids=["one block", "blocks", "ragged"])
def test_a_linear_layer_on_few_rows_has_the_right_output_and_gradients(
    has_avx512, rows, outputs, monkeypatch
):
    monkeypatch.setattr(cpu_tuning, "HAS_AVX512", has_avx512)
    torch.manual_seed(0)
    inputs = torch.randn(rows, 4096)
    weight = torch.randn(outputs, 4096) / 64

    def results(dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (inputs, weight)]
        output = torch.nn.functional.linear(*leaves).mul_(2)
        gradients = torch.autograd.grad(output.sin().sum(), leaves)
        return [tensor.float() for tensor in (output, *gradients)]

    with cpu_tuning.tuned_for_cpu():
        tuned = results(torch.float32)
    torch.testing.assert_close(tuned, results(torch.float64), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("mkl_from_rows", [64, float("inf")], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("tokens", [0, 200])
def test_add_product_adds_a_weight_gradient_to_its_buffer(mkl_from_rows, tokens, monkeypatch):
    monkeypatch.setattr(cpu_tuning, "MKL_FROM_ROWS", mkl_from_rows)
    torch.manual_seed(0)
    inputs = torch.randn(tokens, 400)
    d_output = torch.randn(tokens, 90)
    total = torch.ones(90, 400)
    with cpu_tuning.tuned_for_cpu():
        accumulation.add_product(total, d_output.T, inputs)
    exact = 1 + d_output.double().T @ inputs.double()
    torch.testing.assert_close(total, exact.float(), rtol=1e-5, atol=1e-4)


def test_a_bfloat16_product_is_rounded_once(monkeypatch):
    monkeypatch.setattr(cpu_tuning, "HAS_BFLOAT16_PRODUCTS", False)
    left, right = torch.randint(-9, 9, (2, 300, 300)).bfloat16()  # Sums of integers are exact.
    with cpu_tuning.tuned_for_cpu():
        product = left @ right
    assert torch.equal(product, (left.double() @ right.double()).bfloat16())


def _live_swiglu_nodes(config):
    """Train, and return how many of SwiGLU's autograd nodes were alive as each one was made."""
    nodes = weakref.WeakSet()
    counts = []
    forward = _LeanSwiglu.forward

    def counted_forward(ctx, gate_and_up):
        nodes.add(ctx)
        counts.append(len(nodes))
        return forward(ctx, gate_and_up)

    with mock.patch.object(_LeanSwiglu, "forward", counted_forward):
        megatron_rl.train(config)
    return counts


def test_a_micro_batchs_graph_is_freed_before_the_next_one_starts(
    tiny_model, rollout_file, tmp_path
):
    train = {"steps": 1, "micro_batch_tokens": 40}
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path, train=train)
    (counts,) = run_ranks(1, _live_swiglu_nodes, config)
    layers = 2
    assert len(counts) > layers
    assert max(counts) == layers


def _tensor_type_and_cuda_module():
    return torch.zeros(1).type(), torch.cuda.current_device.__module__


def test_other_libraries_see_the_real_torch():
    assert run_ranks(1, _tensor_type_and_cuda_module) == [("torch.FloatTensor", "torch.cuda")]


def test_the_norm_of_a_large_gradient_does_not_drift():
    gradient = torch.full((20_000_000,), 0.3)
    norm, _ = cpu._l2_norm(0, None, [[gradient]])
    assert norm.item() == pytest.approx(0.3 * 20_000_000**0.5, rel=1e-6)
