"""Plans give gemm's results, run after run and rebind after rebind."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import covey
from gemm_checks import (
    DTYPES,
    LAYOUTS,
    assert_exact_products,
    assert_full,
    assert_product,
    assert_surroundings_untouched,
    assert_within,
    integers,
    lay_out,
    operands,
)
from table_checks import blank_outputs, is_blank

SIZES = [(264, 320, 136), (8, 16, 24), (33, 17, 45), (5, 7, 0), (0, 3, 4)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_run_follows_the_values_and_returns_out_itself(device, dtype):
    A, B = operands(SIZES, dtype, device)
    plan = covey.plan(A, B)
    out = plan.out
    for _ in range(2):
        for a, d in zip(A, out, strict=True):
            a.random_(-3, 4)
            d.fill_(math.nan)
        assert plan.run() is out is plan.out
        assert_exact_products(out, A, B, f"Kernels: {plan.explain()}")


def test_making_a_plan_computes_nothing(device):
    A, B = operands(SIZES, device=device)
    out = blank_outputs(A, B)
    plan = covey.plan(A, B, out=out)
    assert isinstance(plan, covey.Plan)
    assert all(map(is_blank, out))
    assert all(d is given for d, given in zip(plan.run(), out, strict=True))


def test_empty_plan():
    plan = covey.plan([], [])
    assert plan.run() == plan.run(A=[], alpha=2) == plan.explain() == []


def test_many_problems(device):
    a, b = integers(2, 5000, 8, 8, dtype=torch.float16, device=device)
    plan = covey.plan(a.unbind(), b.unbind())
    assert_within(torch.stack(plan.run()), a.double() @ b.double(), 0)
    assert_within(torch.stack(plan.run(A=b.unbind())), b.double() @ b.double(), 0)


def test_forced_kernel_outlasts_a_rebind(device):
    A, B = operands([(128, 128, 64)], torch.float16, device)
    for kernel in covey.kernels(device, torch.float16):
        plan = covey.plan(A, B, kernel=kernel)
        assert_exact_products(plan.run(A=A), A, B, f"Forced {kernel}.")
        assert plan.explain() == covey.explain(A, B, kernel=kernel)


def test_rebinding_one_argument_keeps_the_others(device, route):
    def one(*shape):
        return [integers(*shape, dtype=torch.bfloat16, device=device)]

    def wide(*shape):
        return [one(*shape)[0].float()]

    bound = {"A": one(9, 8), "B": one(8, 7), "alpha": [2.0], "out": wide(9, 7)}
    plan = covey.plan(**bound)
    for change in [
        {"C": wide(9, 1)},
        {"beta": -3},
        {"bias": wide(7)},
        {"A": one(9, 8)},
        {"alpha": 0.5},
        {"B": one(8, 7), "C": wide(9, 7)},
        {"out": wide(9, 7)},
        {"C": [None], "bias": [None]},
    ]:
        bound |= change
        expected = covey.gemm(**bound | {"out": None}, out_dtype=torch.float32)[0]
        for arguments in (change, {}, dict.fromkeys(change)):
            bound["out"][0].fill_(math.nan)
            (d,) = plan.run(**arguments)
            assert d is bound["out"][0]
            assert_within(d, expected.double(), 0, f"After a rebind of {list(change)}.")


def test_rebinding_to_any_layout(device):
    A, B = operands(SIZES[:3], torch.float16, device)
    plan = covey.plan(A, B)
    for i in range(len(LAYOUTS)):
        A, B, out = (
            [lay_out(x.neg(), LAYOUTS[(i + step) % len(LAYOUTS)], device) for x in matrices]
            for step, matrices in ((0, A), (1, B), (0, blank_outputs(A, B)))
        )
        assert_exact_products(plan.run(A=A, B=B, out=out), A, B, f"Kernels: {plan.explain()}")
        for d in out:
            assert_surroundings_untouched(d)


def test_accumulating_in_place(device):
    A, B = operands([(6, 5, 4)], device=device, fill=torch.ones)
    total = [torch.zeros(6, 5, device=device)]
    plan = covey.plan(A, B, total, out=total)
    for _ in range(3):
        plan.run()
    assert_full(total[0], 12)


def test_failed_rebind_changes_nothing(device, route):
    a, b, d = integers(3, 4, 4, dtype=torch.float16, device=device)
    other, wide = torch.zeros_like(a), d.float()
    plan = covey.plan([a], [b], out=[wide])
    out = plan.out
    refused = [
        ({"A": [other] * 2}, ValueError, "A has length 2, but the plan has 1 problems"),
        ({"A": other}, TypeError, "A must be a list or tuple"),
        ({"A": [other[:3]]}, ValueError, r"out\[0\] has shape \[4, 4\], but the product has \[3"),
        ({"A": [other[:, :3]], "B": [b[:3]]}, ValueError, r"problem 0: .* but the plan has"),
        ({"A": [a.float()], "B": [b.float()]}, TypeError, "A has dtype torch.float32, but the pl"),
        ({"out": [d]}, TypeError, "out has dtype torch.float16, but the plan was made for"),
        ({"bias": [other]}, TypeError, "bias has dtype torch.float16, but the plan was made for"),
        ({"out": [wide[:1].expand(4, 4)]}, ValueError, "zero stride"),
        ({"A": [torch._neg_view(a)]}, ValueError, r"A\[0\] is a negated view, which a plan"),
        ({"beta": 2}, ValueError, "there is no C"),
        ({"kernel": "any"}, TypeError, "unexpected keyword argument 'kernel'"),
    ]
    if device != "cpu":
        elsewhere = {"A": [a.cpu()], "B": [b.cpu()], "out": [wide.cpu()]}
        refused.append((elsewhere, ValueError, "where the plan is"))
    for change, kind, message in refused:
        wide.fill_(math.nan)
        with pytest.raises(kind, match=message):
            plan.run(alpha=5, **change)
        assert is_blank(wide)
        assert plan.run() is out
        assert_product(wide, a, b, exact=True)
        assert_product(plan.run(B=[b])[0], a, b, exact=True)


def test_misuse_of_the_type():
    plan = covey.plan(*operands([(2, 2, 2)]))
    with pytest.raises(TypeError, match="keyword arguments only"):
        plan.run(plan.out)
    with pytest.raises(AttributeError):
        plan.out = []
    with pytest.raises(TypeError):
        covey.Plan()
    with pytest.raises(RuntimeError, match="dispatch mode"):
        make_fx(lambda: plan.run())()


def test_a_list_past_the_limit_is_refused_before_its_members_are_read():
    unread = [None] * (2**22 + 1)
    with pytest.raises(ValueError, match="A has length 4194305; a plan holds at most 4194304"):
        covey.plan(unread, unread)


def test_plan_made_in_inference_mode_runs_outside_it(device, route):
    with torch.inference_mode():
        A, B = operands([(3, 4, 5)], device=device)
        plan = covey.plan(A, B)
    assert_exact_products(plan.run(alpha=1), A, B)
