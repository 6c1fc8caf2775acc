"""What grouped_mm refuses, and what becomes of bad offsets."""

import contextlib
import math
import re

import numpy as np
import pytest
import torch

import covey
from leak_checks import assert_no_leak
from ragged_checks import assert_ragged, ragged_operands

# Each changes a call with a [7, 5], b [3, 5, 4] and out [7, 4]. `new` makes float32 ones.
WRONG_SHAPES = [
    (lambda new: {"a": new(5)}, "a must be 2-D or 3-D, not 1-D"),
    (lambda new: {"b": new(1, 3, 5, 4)}, "b must be 2-D or 3-D, not 4-D"),
    (lambda new: {"a": new(7, 6)}, "inner sizes differ: a has shape [7, 6] and b has [3, 5, 4]"),
    (lambda new: {"b": new(6, 4)}, "inner sizes differ: a has shape [7, 5] and b has [6, 4]"),
    (lambda new: {"b": new(2, 5, 4)}, "offs has length 3 and b has shape [2, 5, 4]"),
    (lambda new: {"a": new(2, 7, 5), "b": new(5, 4)}, "offs has length 3 and a has shape [2, 7"),
    (lambda new: {"a": new(2, 7, 5), "offs": None}, "numbers of groups differ: a has shape [2,"),
    (lambda new: {"a": new(3, 7, 5)}, "offs must be None if a and b are both 3-D"),
    (lambda new: {"offs": None}, "offs is needed if a or b is 2-D"),
    (lambda new: {"offs": new(1, 3).int()}, "offs must be 1-D, not 2-D"),
    (lambda new: {"bias": new(5)}, "bias has shape [5], but must broadcast"),
    (lambda new: {"bias": new(7, 4)}, "bias has shape [7, 4], but must broadcast"),
    (lambda new: {"bias": new(3, 2, 4)}, "[groups, m, n], which is [3, 7, 4]"),
    (lambda new: {"bias": new()}, "bias must be 1-D, 2-D or 3-D, not 0-D"),
    (lambda new: {"out": new(1, 7, 4)}, "out has shape [1, 7, 4], but the product has [7, 4]"),
    (lambda new: {"out": new(7, 5), "accumulate": True}, "out has shape [7, 5], but"),
    (lambda new: {"out": None, "accumulate": True}, "accumulate is True, but there is no out"),
    (lambda new: {"a": new(1, 5).expand(2**37, 5), "out": None}, "over the limit"),
]
WRONG_KINDS = [
    (lambda new: {"a": [new(7, 5)]}, "a must be a torch.Tensor, not list"),
    (lambda new: {"b": None}, "b must be a torch.Tensor, not NoneType"),
    (lambda new: {"offs": [3, 3, 7]}, "offs must be a torch.Tensor, not list"),
    (lambda new: {"offs": new(3)}, "offs has dtype torch.float32; it must be torch.int32 or"),
    (lambda new: {"offs": new(3).short()}, "offs has dtype torch.int16"),
    (lambda new: {"a": new(7, 5).int()}, "a has dtype torch.int32; covey takes"),
    (lambda new: {"b": new(3, 5, 4).half()}, "b has dtype torch.float16, but a has torch.float32"),
    (lambda new: {"bias": new(4).double()}, "bias has dtype torch.float64, but the output has"),
    (lambda new: {"out_dtype": torch.float16}, "out_dtype is torch.float16, but inputs of"),
    (lambda new: {"out_dtype": "float32"}, "out_dtype must be torch.float16"),
    (lambda new: {"out": new(7, 4).half()}, "out's dtype is torch.float16"),
    (lambda new: {"out": new(7, 4).half(), "out_dtype": torch.float32}, "out has dtype"),
    (lambda new: {"accumulate": 1}, "accumulate must be a bool, not int"),
]


def valid_call(device):
    a, b, offs = ragged_operands("m", [3, 0, 4], (5, 4), device=device)
    return {"a": a, "b": b, "offs": offs, "out": torch.full((7, 4), math.nan, device=device)}


def assert_all_refused(device):
    call = valid_call(device)
    for kind, cases in ((ValueError, WRONG_SHAPES), (TypeError, WRONG_KINDS)):
        for change, message in cases:
            with pytest.raises(kind, match=re.escape(message)):
                covey.grouped_mm(**call | change(lambda *shape: torch.ones(shape, device=device)))
    return call["out"]


def test_refusals_name_the_cause_and_change_nothing(device, route):
    out = assert_all_refused(device)
    assert out.isnan().all()
    assert out._version == 0


def test_tensors_without_memory_are_refused_alike():
    assert_all_refused("meta")


def test_outputs_that_overlap(device):
    a, b, offs = ragged_operands("k", [3, 0, 4], 7, device=device)
    with pytest.raises(ValueError, match="stride"):
        covey.grouped_mm(a, b, offs, out=torch.empty_like(a).expand(3, 7, 7))
    with pytest.raises(ValueError, match=r"^out overlaps a:"):
        covey.grouped_mm(a, b.expand(3, 7, 7), offs, out=a)


@pytest.mark.parametrize("name", ["a", "offs"])
def test_freed_storage(device, name):
    call = valid_call(device)
    call[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name} has shape .* holds no memory"):
        covey.grouped_mm(**call)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["b", "offs", "out"])
def test_mixed_devices(name):
    call = valid_call("cuda")
    with pytest.raises(ValueError, match=f"{name} is on cpu, but a is on cuda:"):
        covey.grouped_mm(**call | {name: call[name].cpu()})


def test_out_cannot_be_differentiated():
    call = valid_call("cpu")
    call["b"].requires_grad_()
    with pytest.raises(RuntimeError, match="b requires a gradient, but a call with out="):
        covey.grouped_mm(**call)
    with torch.no_grad():
        assert_ragged(covey.grouped_mm(**call), call["a"], call["b"], call["offs"])


@pytest.mark.parametrize(
    ("offs", "kind", "message"),
    [
        (torch.tensor([2]), TypeError, "offs must be a numpy.ndarray like a, not Tensor"),
        (np.array([2], np.uint32), TypeError, "offs has dtype uint32"),
        (np.array(2), ValueError, "offs must be 1-D, not 0-D"),
    ],
)
def test_wrong_offs_for_arrays(offs, kind, message):
    with pytest.raises(kind, match=message):
        covey.grouped_mm(np.ones((2, 2)), np.ones((2, 2)), offs)


def test_nothing_leaks_on_success_or_failure(route):
    a, b, offs, out = valid_call("cpu").values()
    leaf, stepped, falling = b.clone().requires_grad_(), offs.repeat(2)[::2] * 0, offs.flip(0)
    arrays = a.numpy(), b.numpy(), offs.numpy()
    calls = [
        lambda: covey.grouped_mm(a, b, stepped),
        lambda: covey.grouped_mm(*arrays),
        lambda: covey.grouped_mm(a, b, offs, out=out, accumulate=True),
        lambda: covey.grouped_mm(a, leaf, offs, leaf[:, 0]).sum().backward(),
        lambda: covey.grouped_mm(a, b, stepped, bias=a),
        lambda: covey.grouped_mm(a, b, falling),
    ]

    def one_round():
        for call in calls:
            with contextlib.suppress(ValueError):
                call()

    assert_no_leak(one_round, [a, b, offs, out, leaf, stepped, falling, *arrays])
