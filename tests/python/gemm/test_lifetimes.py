"""References, threads, and lists that change under the call."""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import torch

import covey
from gemm_checks import assert_exact_products, assert_full, operands
from leak_checks import assert_no_leak


def test_nothing_leaks_on_success_or_failure(route):
    x, wrong = torch.ones(4, 4), torch.ones(5, 5)
    many, negated, leaf = [x] * 20, torch._neg_view(x), x.clone().requires_grad_()
    calls = [
        lambda: covey.gemm(many, many, many, [2.0] * 20, bias=many),
        lambda: covey.explain(many, many),
        lambda: covey.gemm([leaf, x], [leaf.T, x], bias=[leaf[0], None])[0].backward(x),
        lambda: covey.gemm([negated, x], [x, wrong]),
        lambda: covey.gemm(many, many, alpha=[1.0] * 19 + [x]),
        lambda: covey.gemm(many, many, bias=[*many[1:], wrong]),
        lambda: covey.gemm(many, many, out=many),
        lambda: covey.gemm(many, many, kernel="refused after the outputs are made"),
    ]

    def one_round():
        for call in calls:
            with contextlib.suppress(TypeError, ValueError):
                call()

    assert_no_leak(one_round, [x, leaf, wrong, negated, many])


def test_outputs_and_their_storage_are_freed(device, route):
    D = covey.gemm(*operands([(4, 4, 4)] * 3, device=device))
    watched = [weakref.ref(x) for x in (*D, D[0].untyped_storage())]
    del D
    assert [reference() for reference in watched] == [None] * 4


def test_lists_emptied_during_the_call(device):
    A, B = operands([(4, 4, 4)] * 3, device=device, fill=torch.ones)

    class Meddling(Fraction):
        def __float__(self):
            for emptied in (A, B, alpha):
                emptied.clear()
            return 2.0

    alpha = [Meddling(), Fraction(2), 2]
    D = covey.gemm(A, B, alpha=alpha)
    assert (len(A), len(D)) == (0, 3)
    assert_full(torch.stack(D), 8)


def test_threads(device):
    lists = [operands([(40 + i, 56, 72), (3, i + 1, 5)], device=device) for i in range(4)]

    def repeat(pair):
        return [covey.gemm(*pair) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for (A, B), results in zip(lists, pool.map(repeat, lists), strict=True):
            for D in results:
                assert_exact_products(D, A, B)
