"""A ParameterList is taken wherever a list is."""

import pytest
import torch
from torch.nn import ParameterList

import covey
from gemm_checks import assert_exact_products, integers, operands
from training_checks import assert_same, torch_loop

SIZES = [(3, 4, 5), (2, 6, 3)]


def with_gradients(function, A, B, bias):
    D = function(A, B, bias=bias)
    return [*D, *torch.autograd.grad(sum(d.sum() for d in D), [*B, *bias])]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("_compile_afresh")
@pytest.mark.parametrize("compiled", [False, True])
def test_training(compiled):
    A, B = operands(SIZES)
    B, bias = ParameterList(B), ParameterList(integers(b.shape[1]) for b in B)
    gemm = torch.compile(covey.gemm, fullgraph=True, backend="aot_eager", disable=not compiled)
    right = with_gradients(torch_loop, A, list(B), list(bias))
    assert_same(with_gradients(gemm, A, B, bias), right)


def test_autocast():
    A, B = operands(SIZES)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(covey.gemm(ParameterList(A), ParameterList(B)), covey.gemm(A, B))


def test_plain_calls_and_plans():
    A, B = operands(SIZES)
    with torch.no_grad():
        assert_exact_products(covey.gemm(A, ParameterList(B)), A, B)
        plan, negated = covey.plan(A, ParameterList(B)), [-b for b in B]
        assert_exact_products(plan.run(B=ParameterList(negated)), A, negated)


def test_attention():
    Q = [torch.randn(3, 2, 8), torch.randn(5, 2, 8)]
    assert_same(covey.attention(ParameterList(Q), Q, Q), covey.attention(Q, Q, Q))


def test_lengths_are_checked():
    A, B = operands(SIZES)
    with pytest.raises(ValueError, match="B has length 1, but A has length 2"):
        covey.gemm(A, ParameterList(B[:1]))
