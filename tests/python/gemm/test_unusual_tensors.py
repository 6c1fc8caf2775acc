"""Tensors whose memory is not their value give the right result or an error, never a wrong one."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import covey
from gemm_checks import assert_exact_products, assert_full, integers, operands

pytestmark = pytest.mark.usefixtures("route")


class Tagged(torch.Tensor):
    pass


def square(x):
    return covey.gemm([x], [x])[0]


def test_negated_views(device):
    a, b = integers(8, 8, device=device), integers(8, 8, device=device)
    negated = [torch.complex(b, a).conj().imag, torch._neg_view(a)]
    assert all(x.is_neg() for x in negated)
    assert_exact_products(covey.gemm(negated, [b, b]), [-a, -a], [b, b])
    D = covey.gemm([b, b], negated, negated, bias=negated)
    assert all(torch.equal(d.cpu(), -(b.cpu() @ a.cpu()) - 2 * a.cpu()) for d in D)
    with pytest.raises(ValueError, match=r"out\[0\] is a negated view"):
        covey.gemm([b], [b], out=negated[:1])


def test_gradients_through_negated_views(device):
    a, b = (integers(8, 8, device=device).requires_grad_() for _ in range(2))
    grad = integers(8, 8, device=device)
    covey.gemm([torch._neg_view(a)], [b])[0].backward(torch._neg_view(grad))
    assert_exact_products([a.grad, b.grad], [grad, a.T], [b.T, grad])


def test_zero_tensors(device):
    zero, ones = torch._efficientzerotensor(5, 4, device=device), torch.ones(4, 4, device=device)
    for d in covey.gemm([zero, zero[1:]], [ones, ones], bias=[ones[0], ones[0]]):
        assert_full(d, 1)
    with pytest.raises(ValueError, match=r"out\[0\] is an immutable zero tensor"):
        covey.gemm([ones], [ones], out=[zero[1:]])


def test_an_inference_tensor_may_be_written_in_any_mode(device):
    ones = torch.ones(4, 4, device=device)
    with torch.inference_mode():
        out = torch.zeros_like(ones)
    covey.gemm([ones], [ones], out=[out])
    assert_full(out, 4)


def test_freed_storage(device):
    whole, ones = torch.ones(5, 4, device=device), torch.ones(4, 4, device=device)
    views = [whole[:4], whole[1:]]
    whole.untyped_storage().resize_(0)
    # A failing test must not print the views, which would read their memory.
    messages = []
    while views:
        try:
            covey.explain([ones], [views.pop()])
        except ValueError as error:
            messages.append(str(error))
    assert messages == ["B[0] has shape [4, 4] but its storage holds no memory"] * 2


def test_subclasses_see_the_call_and_shape_its_result(device):
    A, B = operands([(3, 4, 5)], device=device)
    D = covey.gemm([A[0].as_subclass(Tagged)], [torch.nn.Parameter(B[0], requires_grad=False)])
    assert type(D[0]) is Tagged
    assert_exact_products(D, A, B)


def test_wrapper_subclasses_and_their_gradients(device):
    A, B = operands([(3, 4, 5)] * 2, device=device)
    a = TwoTensor(*A).requires_grad_()
    (d,) = covey.gemm([a], [TwoTensor(*B)])
    assert_exact_products([d.a, d.b], A, B)
    d.backward(d.detach())
    assert_exact_products([a.grad.a, a.grad.b], [d.a, d.b], [b.T for b in B])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("convert", "kind", "message"),
    [
        (lambda x: x.to("meta"), ValueError, "is on meta"),
        (lambda x: x.to_sparse(), TypeError, "has layout torch.sparse_coo"),
        (lambda x: x.to_sparse_csr(), TypeError, "has layout torch.sparse_csr"),
        (
            lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8),
            TypeError,
            "has dtype .*qint8",
        ),
        (lambda x: x.to(torch.float8_e4m3fn), TypeError, "has dtype torch.float8_e4m3fn"),
        (lambda x: x.cfloat().conj(), TypeError, "has dtype torch.complex64"),
        (lambda x: torch.nested.nested_tensor(list(x)), TypeError, "is nested"),
        (lambda x: x.long(), TypeError, "has dtype torch.int64"),
        (lambda x: x.numpy(), TypeError, "must be a torch.Tensor, not ndarray"),
    ],
)
@pytest.mark.parametrize("first", ["plain", "parameter", "subclass", "autocast"])
def test_other_kinds_are_refused(convert, kind, message, first):
    x = torch.ones(4, 4)
    a = {"parameter": torch.nn.Parameter(x), "subclass": x.as_subclass(Tagged)}.get(first, x)
    with (
        torch.autocast("cpu", enabled=first == "autocast"),
        pytest.raises(kind, match=rf"B\[1\] {message}"),
    ):
        covey.gemm([a, x], [x, convert(x)])


@pytest.mark.filterwarnings("ignore")
def test_forward_mode_duals_are_refused():
    x = torch.ones(4, 4)
    with forward_ad.dual_level():
        assert_full(square(x), 4)
        with pytest.raises(ValueError, match=r"B\[0\] has a forward-mode tangent"):
            covey.gemm([x], [forward_ad.make_dual(x.clone(), x)])


@pytest.mark.filterwarnings("ignore")
def test_tracers_that_would_miss_the_product_are_refused():
    x = torch.ones(4, 4)
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace"):
        torch.jit._get_trace_graph(square, x)  # torch 2.16 has no torch.jit.trace
