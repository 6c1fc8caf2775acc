"""What a plan keeps alive, for how long, and under threads."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
import torch

import covey
from gemm_checks import assert_exact_products, assert_full, operands
from leak_checks import assert_no_leak
from table_checks import blank_outputs


def ones(device, count=1):
    return operands([(4, 4, 4)] * count, device=device, fill=torch.ones)


def test_tensors_live_until_a_rebind_or_the_plans_end(device, route):
    A, B = ones(device)
    plan = covey.plan(A, B)
    watched = [weakref.ref(x) for t in (*A, *B, *plan.out) for x in (t, t.untyped_storage())]

    def alive():
        return [reference() is not None for reference in watched]

    del A, B
    assert_full(plan.run()[0], 4)
    assert alive() == [True] * 6
    plan.run(A=ones(device)[0])
    assert alive() == [False] * 2 + [True] * 4
    del plan
    assert alive() == [False] * 6


def test_plan_in_a_cycle_is_collected(device):
    A, B = ones(device)
    A[0].plan = covey.plan(A, B)
    A[0].plan.run().append(A[0].plan)
    storage = weakref.ref(B[0].untyped_storage())
    del A, B
    gc.collect()
    assert storage() is None


def test_a_run_lets_go_of_memory_that_a_tensor_has_left(device, route):
    A, B = ones(device)
    plan = covey.plan(A, B)
    storage = weakref.ref(A[0].untyped_storage())
    A[0].data = torch.zeros_like(A[0])
    plan.run()
    assert storage() is None


def test_changing_the_lists_changes_no_binding(device):
    (A, B), alpha = ones(device, 2), [2, 2]
    plan = covey.plan(A, B, alpha=alpha)
    last = plan.out[1]
    dropped = weakref.ref(plan.out[0].untyped_storage())
    for changed in (A, alpha, plan.out):
        changed.clear()
    assert plan.run(B=B)[1] is last
    assert dropped() is not None
    assert_full(last, 8)


def test_run_from_within_a_run_is_refused():
    plan = covey.plan(*ones("cpu"))

    class Meddling(Fraction):
        def __float__(self):
            return float(len(plan.run()))

    with pytest.raises(RuntimeError, match="within its own run"):
        plan.run(alpha=Meddling())
    assert_full(plan.run()[0], 4)


def test_threads_share_a_plan(device):
    sizes = [(40, 56, 72), (3, 2, 5)]
    lists = [operands(sizes, device=device) for _ in range(4)]
    plan = covey.plan(*lists[0])

    def repeat(pair):
        A, B = pair
        return [plan.run(A=A, B=B, out=blank_outputs(A, B)) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for (A, B), results in zip(lists, pool.map(repeat, lists), strict=True):
            for D in results:
                assert_exact_products(D, A, B)


def test_rounds_of_create_run_rebind_and_destroy_leak_nothing(device, route):
    (A, B), wrong = ones(device, 3), torch.ones(5, 5, device=device)

    def one_round():
        plan = covey.plan(A, B, A, [2.0] * 3, bias=B)
        plan.run()
        plan.run(A=B, beta=[1.0] * 3, out=covey.gemm(A, B))
        with contextlib.suppress(ValueError):
            plan.run(B=[*B[1:], wrong])
        with contextlib.suppress(ValueError):
            plan.run(out=A)
        with contextlib.suppress(ValueError):
            covey.plan(A, B, out=A)

    assert_no_leak(one_round, [*A, *B, wrong, covey.Plan])
