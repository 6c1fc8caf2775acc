"""What a run notices about its tensors, and what autograd notices about a run."""

import math

import pytest
import torch
from torch.autograd import forward_ad

import covey
from gemm_checks import assert_within, integers
from table_checks import is_blank

ARGUMENTS = ["A", "B", "C", "bias", "out"]


def squares(device):
    """Two problems' tensors, by argument."""
    return {name: [integers(4, 4, device=device) for _ in range(2)] for name in ARGUMENTS}


def assert_present_tensors_are_used(plan, bound):
    for _ in range(2):
        for d in bound["out"]:
            d.fill_(math.nan)
        results = plan.run()
        for result, (a, b, c, bias, d) in zip(
            results, zip(*bound.values(), strict=True), strict=True
        ):
            assert result is d
            assert_within(d, (a @ b + c + bias).double(), 0)


def free_and_allocate(x):
    """As sharded training does. The old block is taken, so that the new one lies elsewhere."""
    storage, size = x.untyped_storage(), x.untyped_storage().nbytes()
    storage.resize_(0)
    x.squatter = torch.empty_like(x)
    storage.resize_(size)


MOVES = {
    "data": lambda x: setattr(x, "data", torch.empty_like(x)),
    "set_": lambda x: x.set_(torch.empty_like(x)),
    "share_memory_": lambda x: x.share_memory_(),
    "resize_": lambda x: x.resize_(4096, 64).resize_(4, 4),
    "storage": free_and_allocate,
    "t_": lambda x: x.t_(),
    "offset": lambda x: x.resize_(17).as_strided_((4, 4), (4, 1), 1),
    "swap": lambda x: torch.utils.swap_tensors(x, torch.empty_like(x)),
}


@pytest.mark.parametrize("argument", ARGUMENTS)
@pytest.mark.parametrize("move", MOVES)
def test_a_run_follows_a_tensor_that_has_moved(device, route, argument, move):
    bound = squares(device)
    plan = covey.plan(**bound)
    out = plan.run()
    MOVES[move](bound[argument][1])
    bound[argument][1].copy_(integers(4, 4))
    assert_present_tensors_are_used(plan, bound)
    assert plan.out is out


def test_a_run_does_not_write_through_to_a_lazy_copy(device, route):
    bound = squares(device)
    plan = covey.plan(**bound)
    before, copy = bound["out"][1].clone(), torch._lazy_clone(bound["out"][1])
    plan.run()
    assert torch.equal(copy, before)
    assert_present_tensors_are_used(plan, bound)


SPOILS = {
    "shape": (lambda x: x.resize_(2, 3), ValueError, r"\[1\] has shape \[2, 3\]|has \[2, 3\]"),
    "rank": (lambda x: x.resize_(1, 1, 1, 1, 4, 4), ValueError, r"\[1\].*(6-D|broadcast)"),
    "freed": (lambda x: x.untyped_storage().resize_(0), ValueError, "storage holds no memory"),
    "shrunk": (lambda x: x.untyped_storage().resize_(60), ValueError, "needs 64 bytes.* holds 60"),
    "dtype": (lambda x: setattr(x, "data", x.view(torch.int32)), TypeError, "torch.int32"),
    "gradient": (lambda x: x.requires_grad_(), RuntimeError, r"no_grad\(\), or use covey.gemm"),
}


@pytest.mark.parametrize("argument", ARGUMENTS)
@pytest.mark.parametrize("spoil", SPOILS)
def test_a_run_refuses_a_tensor_that_no_longer_fits(device, route, argument, spoil):
    bound = squares(device)
    plan = covey.plan(**bound)
    change, kind, message = SPOILS[spoil]
    change(bound[argument][1])
    first = bound["out"][0].fill_(math.nan)
    version = first._version
    with pytest.raises(kind, match=message):
        plan.run()
    assert is_blank(first)
    assert first._version == version

    bound[argument][1] = integers(4, 4, device=device)
    plan.run(**{argument: bound[argument]})
    assert_present_tensors_are_used(plan, bound)


@pytest.mark.parametrize("move", ["data", "to", "set_"])
def test_a_run_refuses_a_view_that_its_weight_has_left_behind(device, route, move):
    layer, x = torch.nn.Linear(4, 4, device=device), integers(3, 4, device=device)
    with torch.no_grad():
        plan = covey.plan([x], [layer.weight.T])
        plan.run()
        layer.weight.share_memory_().copy_(integers(4, 4))
        assert_within(plan.run()[0], (x @ layer.weight.T).double(), 0)

        if move == "to":
            layer.double().float()
        else:
            MOVES[move](layer.weight)
        layer.weight.copy_(integers(4, 4))
        for arguments in ({}, {"A": [x]}):
            with pytest.raises(ValueError, match=r"B\[0\] is a view of a tensor that has since"):
                plan.run(**arguments)
        assert_within(plan.run(B=[layer.weight.T])[0], (x @ layer.weight.T).double(), 0)


def test_a_plain_call_refuses_a_shrunk_storage_too(device, route):
    a, b = integers(4, 4, device=device), integers(4, 4, device=device)
    b.untyped_storage().resize_(60)
    with pytest.raises(ValueError, match=r"B\[0\] needs 64 bytes of storage"):
        covey.gemm([a], [b])


def test_parameters_run_where_no_gradient_is_wanted(device, route):
    bound = squares(device)
    bound["B"] = [torch.nn.Parameter(b) for b in bound["B"]]
    plan = covey.plan(**bound)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_present_tensors_are_used(plan, bound)
    for arguments in ({}, {"B": bound["B"]}, {"alpha": 1}):
        with pytest.raises(RuntimeError, match=r"B\[0\] requires a gradient"):
            plan.run(**arguments)


def test_a_run_refuses_a_tangent(device, route):
    bound = squares(device)
    with forward_ad.dual_level():
        bound["A"][1] = forward_ad.make_dual(bound["A"][1], torch.ones_like(bound["A"][1]))
        plan = covey.plan(**bound)
        with pytest.raises(ValueError, match=r"A\[1\] has a forward-mode tangent"):
            plan.run()


def test_autograd_objects_to_a_result_that_a_later_run_has_overwritten(device, route):
    bound = squares(device)
    plan = covey.plan(**bound)
    weight = torch.ones(4, 4, device=device, requires_grad=True)
    loss = sum((plan.run()[1] * weight).sum() for _ in range(2))
    assert [[x._version for x in bound[name]] for name in ("A", "out")] == [[0, 0], [2, 2]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_run_returns_its_results_whatever_became_of_the_last_list(device, route):
    bound = squares(device)
    plan = covey.plan(**bound)
    results = plan.run()
    results[1] = results[1].relu()
    assert_present_tensors_are_used(plan, bound)
