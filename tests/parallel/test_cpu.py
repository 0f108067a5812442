import pytest
import torch

from megatron_rl.parallel import accumulation, cpu, cpu_tuning
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("rows", [8, 40, 200])
def test_tuned_products_are_products_in_any_memory_order(rows, transposed):
    torch.manual_seed(0)
    left, right = torch.randn(rows, 300), torch.randn(300, 410)[:, 5:405]
    left, right = (
        x.T.contiguous().T if flip else x for x, flip in zip((left, right), transposed, strict=True)
    )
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
def test_a_linear_layer_on_few_rows_has_its_gradients(has_avx512, rows, outputs, monkeypatch):
    monkeypatch.setattr(cpu_tuning, "HAS_AVX512", has_avx512)
    torch.manual_seed(0)
    inputs, weight = torch.randn(rows, 4096), torch.randn(outputs, 4096) / 64

    def results(dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in (inputs, weight)]
        output = torch.nn.functional.linear(*leaves).mul_(2)
        gradients = torch.autograd.grad(output.sin().sum(), leaves)
        return [each.float() for each in (output, *gradients)]

    with cpu_tuning.tuned_for_cpu():
        tuned = results(torch.float32)
    torch.testing.assert_close(tuned, results(torch.float64), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("mkl_from_rows", [64, float("inf")], ids=["AVX2", "AVX-512"])
@pytest.mark.parametrize("tokens", [0, 200])
def test_a_weights_gradient_is_added_to_its_total(mkl_from_rows, tokens, monkeypatch):
    monkeypatch.setattr(cpu_tuning, "MKL_FROM_ROWS", mkl_from_rows)
    torch.manual_seed(0)
    inputs, d_output = torch.randn(tokens, 400), torch.randn(tokens, 90)
    total = torch.ones(90, 400)
    with cpu_tuning.tuned_for_cpu():
        accumulation.add_product(total, d_output.T, inputs)
    exact = 1 + d_output.double().T @ inputs.double()
    torch.testing.assert_close(total, exact.float(), rtol=1e-5, atol=1e-4)


def test_a_bfloat16_product_is_rounded_once(monkeypatch):
    monkeypatch.setattr(cpu_tuning, "HAS_BFLOAT16_PRODUCTS", False)
    left, right = torch.randint(-9, 9, (2, 300, 300)).bfloat16()  # so that each sum is exact
    with cpu_tuning.tuned_for_cpu():
        product = left @ right
    assert torch.equal(product, (left.double() @ right.double()).bfloat16())


def _as_another_library_sees_it():
    return torch.zeros(1).type(), torch.cuda.current_device.__module__


def test_other_libraries_see_the_real_torch():
    assert run_ranks(1, _as_another_library_sees_it) == [("torch.FloatTensor", "torch.cuda")]


def test_the_norm_of_a_large_gradient_does_not_drift():
    gradient = torch.full((20_000_000,), 0.3)
    norm, _ = cpu._l2_norm(0, None, [[gradient]])
    assert norm.item() == pytest.approx(0.3 * 20_000_000**0.5, rel=1e-6)
