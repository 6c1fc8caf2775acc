"""Lists and ragged products whose B is quantised."""

import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import covey
from quantized_checks import (
    E4M3,
    E8M0,
    SCHEMES,
    assert_same,
    decoded,
    exact_weights,
    quantized,
    ragged_reference,
    replaced,
    scattered,
    small_integers,
)

WIDE = {"out_dtype": torch.float32}


def product(x, w):
    return covey.gemm([x], [w], **WIDE)[0].double()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_mixed_list_and_its_gradients(device, scheme, dtype):
    def integers(*shape):
        return small_integers(*shape, dtype=dtype, device=device).requires_grad_()

    w, other = (exact_weights(name, 132, 162, device=device) for name in (scheme, "nvfp4"))
    B = [w.mT, integers(7, 5), scattered(w).mT, w, other.mT, w.mT]
    A = [integers(m, b.shape[0]) for m, b in zip([1, 3, 20, 9, 2, 0], B, strict=True)]
    A[4] = integers(162, 2).mT
    bias = [integers(b.shape[1]) for b in B]
    D = covey.gemm(A, B, alpha=0.5, bias=bias)
    expected = [0.5 * a.double() @ decoded(B[i]).double() + bias[i] for i, a in enumerate(A)]
    assert_same(D, [d.to(dtype) for d in expected])
    inputs, dD = [*A, B[1], *bias], [integers(*d.shape) for d in D]
    assert_same(torch.autograd.grad(D, inputs, dD), torch.autograd.grad(expected, inputs, dD))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scales_of_any_value(device, scheme):
    """A weight may be rounded to the activations' dtype."""
    w = quantized(torch.randn(70, 200, device=device), scheme).mT
    x = torch.randn(5, 200, dtype=torch.float16, device=device)
    error = (product(x, w) - x.double() @ decoded(w)).abs()
    assert (error <= (2**-11 + 200 * 2**-24) * x.abs().double() @ decoded(w).abs()).all()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("shape", [None, (), (3,), (3, 1), (3, 2), (3, 12)])
def test_each_form_of_global_scale(device, shape):
    overall = 0.25 if shape is None else 2.0 ** torch.randint(-3, 3, shape, device=device)
    w = scattered(replaced(exact_weights("nvfp4", 3, 12, 34, device=device), global_scale=overall))
    for b in (w, w.mT):
        a = small_integers(3, 2, b.shape[1], device=device)
        expected = a.double() @ decoded(b)
        assert_same(covey.grouped_mm(a, b, **WIDE).double(), expected)
        assert_same(product(a[1], b[1]), expected[1])


def test_partial_blocks(device):
    powers = torch.arange(5.0, device=device)
    data = torch.ones(576, 160, device=device).to(E4M3)
    w = covey.Quantized(data, 2 ** (powers[:, None] + powers[:2]), "e4m3", (128, 128))
    d = product(torch.ones(1, 160, dtype=torch.bfloat16, device=device), w.mT)
    assert d[0].tolist() == [192 * 2 ** (row // 128) for row in range(576)]


@pytest.mark.parametrize("scheme", ["block_fp8", "mxfp4", "nvfp4", "int4"])
def test_a_block_of_zeros(device, scheme):
    plain = torch.randn(130, 256, device=device)
    plain[:128, :128] = 0
    d = product(torch.eye(256, dtype=torch.bfloat16, device=device), quantized(plain, scheme).mT)
    assert d.isfinite().all()
    assert not d[:128, :128].any()
    assert d[128:].any(1).all()


def test_nibble_order(device):
    data = torch.full((1, 16), 0x21, dtype=torch.uint8, device=device)
    w = covey.Quantized(data, data.new_full((1, 1), 127).view(E8M0), "e2m1", (1, 32))
    x = torch.eye(2, dtype=torch.bfloat16, device=device).repeat(1, 16)
    assert product(x, w.mT).tolist() == [[8], [16]]


@pytest.mark.parametrize("scheme", ["block_fp8", "mxfp4", "int4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_long_sum_of_equal_products(device, scheme, dtype):
    w = quantized(torch.full((8, 16384), 1.75, device=device), scheme).mT
    x = torch.full((3, 16384), 1.1, dtype=dtype, device=device)
    torch.testing.assert_close(product(x, w), x.double() @ decoded(w), rtol=1e-3, atol=0)


@pytest.mark.parametrize("scheme", ["block_fp8", "mxfp4", "nvfp4", "odd_blocks"])
def test_a_nan_scale_spoils_only_its_own_outputs(device, scheme):
    w = exact_weights(scheme, 260, 264, device=device)
    w.scales[1, 1] = math.nan
    for b in (w.mT, w):
        x = small_integers(3, b.shape[0], device=device)
        expected = x.double() @ decoded(b)
        assert 0 < expected[0].isnan().sum() <= 128
        assert_same(product(x, b), expected)


def test_unwritten_padding(device):
    """Rows past the last offset, an idle group's weights, and what lies past the last k."""
    w = exact_weights("block_fp8", 3, 20, 300, device=device)
    a, offs = small_integers(9, 300, device=device), torch.tensor([2, 2, 6], device=device)
    by_rows = covey.grouped_mm(a, w.mT, offs)
    by_k = covey.grouped_mm(a[:6], w[0].mT, offs * 20)
    a[6:] = w.scales[1] = w.data[1] = math.nan
    assert_same(covey.grouped_mm(a, w.mT, offs), by_rows)
    a[:, 120:] = w.scales[0, :, 1:] = w.data[0, :, 120:] = math.nan
    assert_same(covey.grouped_mm(a[:6], w[0].mT, offs * 20), by_k)
    assert by_rows.isfinite().all()
    assert by_k.isfinite().all()


@pytest.mark.parametrize("scheme", ["block_fp8", "nvfp4", "odd_blocks"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("a_ndim", "b_ndim"), [(2, 3), (3, 2), (2, 2), (3, 3)])
def test_the_four_ragged_forms(device, scheme, transposed, a_ndim, b_ndim):
    """The odd offsets fall inside bytes and blocks."""
    b = exact_weights(scheme, *(4, 134, 140)[-b_ndim:], device=device)
    b = b.mT if transposed else b
    (k, n), by_columns = b.shape[-2:], (lambda x: x.mT.contiguous().mT)
    a = by_columns(small_integers(*(4, 135, k)[-a_ndim:], device=device)).requires_grad_()
    bias = small_integers(n, device=device)
    offs = None if a_ndim == b_ndim == 3 else torch.tensor([7, 7, 129, 133], device=device)
    d, expected = (
        covey.grouped_mm(a, b, offs, **WIDE),
        ragged_reference(a.double(), decoded(b), offs),
    )
    assert_same(d.double(), expected)
    dd = small_integers(*d.shape, device=device, dtype=torch.float32)
    assert_same(torch.autograd.grad(d, a, dd), torch.autograd.grad(expected, a, dd))
    with torch.no_grad():
        out = covey.grouped_mm(a, b, offs, bias, out=dd.clone(), accumulate=True)
        assert_same(out, d + covey.grouped_mm(a * 0, b, offs, bias) + dd)


@pytest.mark.parametrize("ragged", [False, True])
def test_second_derivatives(ragged):
    w = exact_weights("int4", 1, 6, 8).mT
    a, dd = small_integers(1, 8, 3).mT.requires_grad_(), small_integers(3, 6).requires_grad_()
    d = covey.grouped_mm(a, w)[0] if ragged else covey.gemm([a[0]], [w[0]])[0]
    (da,) = torch.autograd.grad(d, a, dd, create_graph=True)
    probe = small_integers(1, 3, 8)
    assert_same(torch.autograd.grad(da, dd, probe)[0], (probe.double() @ decoded(w))[0].bfloat16())


def test_autocast_and_explain(device):
    w, a = (
        exact_weights("mxfp4", 2, 8, 32, device=device).mT,
        small_integers(2, 3, 32, device=device),
    )
    expected = (a.double() @ decoded(w)).half()
    with torch.autocast(device, torch.float16):
        assert_same(covey.grouped_mm(a.float(), w), expected)
        assert_same(covey.gemm(list(a.float()), list(w)), list(expected))
        kernels = covey.explain([a[0].float(), a[0, :0]], list(w))
    assert kernels[0] != kernels[1] == "none"


def test_weights_that_change_before_the_backward_pass_are_noticed():
    w, a = exact_weights("int4", 1, 4, 8).mT, small_integers(1, 3, 8).requires_grad_()
    results = covey.grouped_mm(a, w), covey.gemm([a[0]], [w[0]])[0]
    w.scales.mul_(2)
    for d in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            d.sum().backward()


def test_a_negated_view_is_read_by_its_values():
    w, x = exact_weights("odd_blocks", 6, 10), small_integers(2, 10)
    assert_same(product(x, replaced(w, scales=w.scales._neg_view()).mT), -product(x, w.mT))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_refused():
    w = exact_weights("int4", 6, 10)
    with forward_ad.dual_level():
        dual = replaced(w, scales=forward_ad.make_dual(w.scales, torch.ones_like(w.scales)))
        with pytest.raises(ValueError, match=r"B\[0\]\.scales has a forward-mode tangent"):
            product(small_integers(2, 10), dual.mT)


def give(tensor, other):
    tensor.data = other


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda w: give(w.data, w.data.bfloat16()), TypeError, "b.data has dtype torch.bfloat16"),
        (lambda w: give(w.scales, w.scales.double()), TypeError, "b.scales has dtype"),
        (lambda w: give(w.scales, w.scales[1:]), ValueError, "b.scales has shape"),
        (lambda w: give(w.scales, w.scales[:, 1:]), ValueError, "b.scales has shape"),
        (lambda w: give(w.scales, w.scales[..., 1:]), ValueError, "b.scales has shape"),
        (lambda w: give(w.global_scale, torch.ones(1)), ValueError, "b.global_scale has shape"),
        (lambda w: give(w.global_scale, torch.ones(2, 4)), ValueError, "b.global_scale has shape"),
        (lambda w: give(w.global_scale, torch.ones(2).half()), TypeError, "b.global_scale has dt"),
        (lambda w: w.scales.untyped_storage().resize_(0), ValueError, "b.scales .* no memory"),
        (lambda w: w.data.untyped_storage().resize_(8), ValueError, "b.data needs 192 bytes"),
        (lambda w: w.global_scale.requires_grad_(), ValueError, "b.global_scale requires a grad"),
    ],
)
def test_tensors_that_have_changed_since_are_checked(trains, spoil, error, message):
    w = exact_weights("nvfp4", 2, 6, 32)
    spoil(w)
    with pytest.raises(error, match=message):
        covey.grouped_mm(small_integers(2, 3, 32).requires_grad_(trains), w.mT)


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: covey.gemm([w], [x.T]), TypeError, r"so B\[0\] must be one too"),
        (lambda x, w: covey.grouped_mm(w[None], x.T[None]), TypeError, "so b must be one too"),
        (lambda x, w: covey.gemm([x], [w.mT], [w]), TypeError, r"C\[0\] must .* may be quantised"),
        (lambda x, w: covey.gemm([x], [w.mT], out=[w]), TypeError, r"out\[0\] must be a torch"),
        (lambda x, w: covey.gemm([x], w.mT), TypeError, "B must be a list or tuple"),
        (lambda x, w: covey.gemm([x], [w]), ValueError, r"inner sizes .* B\[0\] has \[6, 32\]"),
        (lambda x, w: covey.gemm([x], [w.mT[None]]), ValueError, r"B\[0\] must be 2-D"),
        (
            lambda x, w: covey.gemm([x.float()], [w.mT]),
            TypeError,
            r"B\[0\] is quantised, so A\[0\] must be float16 or bfloat16, not torch.float32",
        ),
        (
            lambda x, w: covey.grouped_mm(x.double()[None], w.mT[None]),
            TypeError,
            "b is quantised, so a must be float16 or bfloat16, not torch.float64",
        ),
        (
            lambda x, w: covey.attention([x[None]], [w], [w]),
            TypeError,
            r"K\[0\] must be a torch.Tensor",
        ),
    ],
)
def test_refusals(where, call, error, message):
    x, w = small_integers(3, 32, device=where), exact_weights("nvfp4", 6, 32, device=where)
    with pytest.raises(error, match=message):
        call(x, w)


def test_other_devices_and_numpy_arrays_are_refused():
    x, w = small_integers(3, 32), exact_weights("nvfp4", 6, 32).mT
    with pytest.raises(ValueError, match=r"B\[0\]\.data is on meta"):
        covey.gemm([x], [w.to("meta")])
    with pytest.raises(TypeError, match=r"B\[0\] must be a numpy\.ndarray like A\[0\], not Quant"):
        covey.gemm([np.ones((3, 32), np.float16)], [w])


def test_an_output_over_the_scales_is_refused():
    w = exact_weights("int4", 1, 32)
    with pytest.raises(ValueError, match=r"out\[0\].* the scales of B"):
        covey.gemm([small_integers(1, 32)], [w.mT], out=[w.scales])
