"""Large f32 products, which Hopper computes from bf16 parts, are as exact as f32 arithmetic."""

import math

import pytest
import torch

import covey
from gemm_checks import assert_exact_products, operands

pytestmark = pytest.mark.gpu


def error_of(result, a, b):
    """The root of its mean square, with each element's measured against its terms."""
    a, b = a.double(), b.double()
    return ((result - a @ b) / (a.abs() @ b.abs())).square().mean().sqrt()


@pytest.mark.parametrize("exponents", [0, 40, 120], ids="2**{} either way".format)
@pytest.mark.parametrize("fill", [torch.randn, torch.rand], ids=["normal", "positive"])
@pytest.mark.parametrize("k", [64, 3001])
def test_error_is_that_of_f32(k, fill, exponents):
    torch.manual_seed(0)
    scales = torch.linspace(-exponents, exponents, k, device="cuda").exp2()
    a, b = fill(1000, k, device="cuda") * scales, fill(k, 1100, device="cuda") / scales[:, None]
    for kernel in (None, *covey.kernels("cuda", torch.float32)):
        (d,) = covey.gemm([a], [b], kernel=kernel)
        assert error_of(d, a, b) <= 1.5 * error_of(a @ b, a, b), kernel


@pytest.mark.parametrize("size", [1e-14, 1e-18, 1e-21])
def test_tiny_products_are_not_cut_short(size):
    torch.manual_seed(0)
    a, b = (torch.rand(shape, device="cuda") * size for shape in ((1024, 4096), (4096, 1024)))
    assert error_of(covey.gemm([a], [b])[0], a, b) <= 1.5 * error_of(a @ b, a, b)


@pytest.mark.parametrize("special", [math.inf, -math.inf, math.nan, 2.0**-140], ids=str)
def test_one_special_value_changes_only_its_row(special):
    A, B = operands([(1000, 1100, 300)], device="cuda")
    A[0][500] = 0
    A[0][500, 77] = special
    expected = (A[0].double() @ B[0].double()).float()
    torch.testing.assert_close(covey.gemm(A, B)[0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_list_mixes_every_kernel_family(dtype, precision):
    sizes = [(1024, 1536, 512), (1501, 1303, 701), (9, 7, 5), (256, 256, 30_001)]
    A, B = operands(sizes, dtype, "cuda")
    with torch.backends.flags(fp32_precision=precision):
        assert_exact_products(covey.gemm(A, B), A, B)
        assert_exact_products(covey.plan(A, B).run(), A, B)
