"""covey.gemm under autograd, against a torch loop and against finite differences."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import covey
from covey import _native
from covey._torch.gemm import GEMM
from gemm_checks import DTYPES, assert_exact_products, assert_full, integers, mixed_sizes, operands
from training_checks import (
    FACTORS,
    SIZES,
    assert_same,
    assert_trains_like,
    leaves,
    torch_loop,
    trainable,
)

scaled_gemm, scaled_loop = partial(covey.gemm, **FACTORS), partial(torch_loop, **FACTORS)


@pytest.fixture
def launches(monkeypatch):
    """The length of each list that autograd sends to the library."""
    lengths = []

    def counting(function, *values):
        D = function(*values)
        if D is not None:
            lengths.append(len(D))
        return D

    for name in ("gemm", "compute"):
        monkeypatch.setattr(_native, name, partial(counting, getattr(_native, name)))
    monkeypatch.setattr(GEMM, "compute", _native.compute)
    return lengths


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_equal_a_torch_loops(device, route, dtype):
    assert_trains_like(scaled_gemm, scaled_loop, leaves(SIZES, dtype, device))


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_against_finite_differences(device, check):
    lists = leaves(SIZES, torch.float64, device, torch.randn_like)

    def function(*tensors):
        given = iter(tensors)
        fresh = {k: [x if x is None else next(given) for x in v] for k, v in lists.items()}
        return tuple(scaled_gemm(**fresh))

    assert check(function, trainable(lists), fast_mode=device == "cuda")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_of_large_and_odd_products(device, dtype):
    sizes = mixed_sizes(10) if device == "cuda" else [(130, 70, 90), (33, 17, 45)]
    A, B = operands(sizes, dtype, device)
    B[::2] = [b.T.contiguous().T for b in B[::2]]
    bias = [integers(n, dtype=dtype, device=device) for _, n, _ in sizes]
    inputs = [x.requires_grad_() for x in A + B + bias]
    dD = [integers(m, n, dtype=dtype, device=device) for m, n, _ in sizes]
    torch.autograd.backward(covey.gemm(A, B, bias=bias), dD)
    with torch.no_grad():
        lefts, rights = dD + [a.T for a in A], [b.T for b in B] + dD
        assert_exact_products([x.grad for x in inputs[: len(lefts)]], lefts, rights)
        assert_same([x.grad for x in bias], [d.double().sum(0).to(dtype) for d in dD])


@pytest.mark.parametrize("name", ["A", "B", "C", "bias"])
def test_only_what_needs_a_gradient_is_computed(device, name, launches):
    lists = leaves(SIZES, device=device)
    for x in trainable(lists):
        x.requires_grad_(x is lists[name][0])
    assert_trains_like(scaled_gemm, scaled_loop, lists)
    assert launches == ([6] if name == "C" else [6, 1])


@pytest.mark.parametrize("absent", ["C", "bias"])
def test_either_addend_alone(device, absent):
    lists = leaves(SIZES, device=device)
    del lists[absent]
    factors = {"alpha": 2} if absent == "C" else FACTORS
    assert_trains_like(partial(covey.gemm, **factors), partial(torch_loop, **factors), lists)


def test_backward_is_grouped(device, launches):
    lists = leaves([(3, 4, 5)] * 70, device=device)
    assert_trains_like(covey.gemm, torch_loop, lists)
    assert launches == [70, 70, 70, 80, 60]  # D, dA, dB, sums down rows, sums across


def test_unused_outputs_give_no_gradient(device, launches):
    lists = leaves(SIZES[:3], device=device)
    covey.gemm(lists["A"], lists["B"])[1].sum().backward()
    assert [x.grad is not None for x in lists["A"] + lists["B"]] == [False, True, False] * 2
    assert launches == [3, 1, 1]


@pytest.mark.parametrize("strides", [(0, 0), (0, 1), (1, 0)])
def test_broadcast_gradients(device, strides):
    a, b, bias = (
        torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
        for shape in [(8, 16), (16, 32), (32,)]
    )
    covey.gemm([a], [b], bias=[bias])[0].backward(a.new_ones(32).as_strided((8, 32), strides))
    for x, value in [(a, 32), (b, 8), (bias, 8)]:
        assert_full(x.grad, value)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_addends_of_a_single_row_get_gradients_of_their_own(device, shape):
    x, dD = torch.ones(1, 1, device=device), torch.ones(1, 1, device=device)
    c, bias = (torch.ones(shape, device=device, requires_grad=True) for _ in range(2))
    for _ in range(2):
        covey.gemm([x], [x], [c], bias=[bias])[0].backward(dD)
    assert [c.grad.item(), bias.grad.item(), dD.item()] == [2, 2, 1]


def test_sparse_gradients(device):
    a, b = (torch.ones(4, 4, device=device, requires_grad=True) for _ in range(2))
    rows = torch.tensor([1, 1, 3], device=device)
    torch.nn.functional.embedding(rows, covey.gemm([a], [b])[0], sparse=True).sum().backward()
    assert_full(b.grad, 3)


def test_one_tensor_in_several_places(device):
    def twice(function):
        return lambda X: function(X * 2, X * 2, X * 2, bias=X * 2)

    x = integers(4, 4, device=device).requires_grad_()
    assert_trains_like(twice(covey.gemm), twice(torch_loop), {"X": [x]})


def test_gradients_are_laid_out_as_their_inputs(device, route):
    a = integers(5, 3, device=device).requires_grad_()
    b = integers(4, 3, device=device).T.requires_grad_()
    grads = torch.autograd.grad(covey.gemm([a], [b])[0].sum(), [a, b])
    assert [grad.stride() for grad in grads] == [a.stride(), b.stride()]


def test_outputs_may_change_in_place(device):
    def then_relu(function):
        return lambda **lists: [d.mul_(2).relu_() for d in function(**lists)]

    assert_trains_like(then_relu(covey.gemm), then_relu(torch_loop), leaves(SIZES, device=device))


def test_only_a_saved_input_must_stay_unchanged(device):
    (a,), (b,) = operands([(3, 4, 5)], device=device)
    hidden = a.requires_grad_() * 1
    (d,) = covey.gemm([hidden], [b])
    hidden.zero_()
    d.sum().backward(retain_graph=True)
    b.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        d.sum().backward()


def test_the_graph_lets_go_of_its_tensors(device):
    (a,), (b,) = operands([(3, 4, 5)], device=device)
    saved = weakref.ref(b)
    gc.disable()
    try:
        (d,) = covey.gemm([a.requires_grad_()], [b])
        del b
        d.sum().backward()
        assert saved() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_float32_outputs_of_16_bit_inputs(device, dtype):
    def widened(A, B, C, bias):
        return torch_loop([a.float() for a in A], [b.float() for b in B], C, bias=bias)

    lists = leaves(SIZES, dtype, device) | {"C": leaves(SIZES, device=device)["C"]}
    assert_trains_like(partial(covey.gemm, out_dtype=torch.float32), widened, lists)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(device, use_reentrant):
    def gradients(wrap):
        torch.manual_seed(0)
        A, B = operands([(3, 4, 4), (5, 2, 2)], device=device)
        inputs = [x.requires_grad_() for x in A + B]
        D = wrap(lambda *x: tuple(covey.gemm(covey.gemm(x[:2], x[2:]), x[2:])), *inputs)
        sum(d.sum() for d in D).backward()
        return [x.grad for x in inputs]

    plain = gradients(lambda function, *inputs: function(*inputs))
    assert_same(gradients(partial(checkpoint, use_reentrant=use_reentrant)), plain)


def test_pyg_libs_signature(device):
    lists = leaves(SIZES, device=device)
    del lists["C"]
    assert_trains_like(
        lambda A, B, bias: covey.compat.grouped_matmul(inputs=A, others=B, biases=bias),
        torch_loop,
        lists,
    )
