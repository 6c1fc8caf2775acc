"""Plans whose B is quantised."""

import gc
import weakref

import pytest
import torch

import covey
from launch_checks import capture
from leak_checks import assert_no_leak
from quantized_checks import assert_same, decoded, exact_weights, replaced, small_integers

pytestmark = pytest.mark.usefixtures("route")
PARTS = ["data", "scales", "global_scale"]


def new_problems(device, scheme="nvfp4"):
    A = [small_integers(m, 34, device=device) for m in (2, 5)]
    return A, [small_integers(34, 3, device=device), exact_weights(scheme, 6, 34, device=device).mT]


def assert_products(D, A, B):
    assert_same(D, [(a.double() @ decoded(B[i]).double()).to(a.dtype) for i, a in enumerate(A)])


def test_rebinding_among_schemes_and_plain_weights(device):
    A, B = new_problems(device)
    plan = covey.plan(A, B)
    assert_products(plan.run(), A, B)
    assert plan.explain() == covey.explain(A, B)
    A = [-a for a in A]
    assert_products(plan.run(A=A), A, B)
    plain = [B[0], small_integers(34, 6, device=device)]
    for others in (new_problems(device, "block_fp8")[1], plain, B):
        assert_products(plan.run(B=others), A, others)
        assert_products(plan.run(), A, others)


@pytest.mark.parametrize("part", PARTS)
def test_tensors_that_move_or_are_written_are_followed(device, part):
    A, B = new_problems(device)
    plan, tensor = covey.plan(A, B), getattr(B[1], part)
    plan.run()
    tensor.data = getattr(new_problems(device)[1][1], part)
    assert_products(plan.run(), A, B)
    tensor.zero_()
    assert not plan.run()[1].any()


def test_a_view_whose_base_has_moved_is_refused():
    (A, B), stack = new_problems("cpu"), exact_weights("int4", 2, 6, 34)
    plan = covey.plan(A[::-1], [B[1], stack[1].mT])
    stack.scales.data = stack.scales.clone()
    with pytest.raises(ValueError, match=r"B\[1\] is a view of a tensor that has since"):
        plan.run()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda w: w.scales.untyped_storage().resize_(0), r"B\[1\]\.scales .* holds no memory"),
        (lambda w: w.global_scale.resize_(4), r"B\[1\]\.global_scale has shape \[4\]"),
        (lambda w: w.global_scale.requires_grad_(), r"B\[1\]\.global_scale requires a gradient"),
    ],
)
def test_a_run_checks_tensors_that_have_changed(spoil, message):
    A, B = new_problems("cpu")
    plan = covey.plan(A, B)
    spoil(B[1])
    with pytest.raises(ValueError, match=message):
        plan.run()


def test_a_refused_rebind_changes_nothing():
    A, B = new_problems("cpu")
    plan = covey.plan(A, B)
    with pytest.raises(ValueError, match=r"the product has \[5, 8\]"):
        plan.run(B=[B[0], exact_weights("int4", 8, 34).mT])
    with pytest.raises(ValueError, match="a negated view, which a plan cannot read"):
        plan.run(B=[B[0], replaced(B[1], global_scale=torch.ones(())._neg_view()).mT])
    assert_products(plan.run(), A, B)


def test_a_plan_keeps_the_tensors_for_as_long_as_it_lives():
    A, B = new_problems("cpu")
    plan, expected = covey.plan(A, B), covey.gemm(A, B)
    tensors = [weakref.ref(getattr(B[1], part)) for part in PARTS]
    del B
    gc.collect()
    assert all(x() is not None for x in tensors)
    assert_same(plan.run(), expected)
    del plan
    assert all(x() is None for x in tensors)


def test_calls_and_plans_leak_nothing():
    A, B = new_problems("cpu")

    def one_round():
        covey.gemm(A, B)
        covey.plan(A, B).run(B=B)
        with pytest.raises(ValueError, match="inner sizes"):
            covey.gemm(A, [B[0], B[1].mT])

    assert_no_leak(one_round, [B[1], B[1]._tensors, B[1]._format, *B[1]._tensors])


@pytest.mark.gpu
def test_calls_and_runs_in_a_graph_follow_new_scales():
    A, B = new_problems("cuda")
    B[1] = replaced(B[1], global_scale=0.5).mT
    plan, offs = covey.plan(A, B), torch.tensor([5], device="cuda")
    graph, (planned, listed, ragged) = capture(
        lambda: (plan.run(), covey.gemm(A, B), covey.grouped_mm(A[1], B[1][None], offs))
    )
    B[1].global_scale.fill_(4)
    graph.replay()
    for D in (planned, listed, [listed[0], ragged]):
        assert_products(D, A, B)
