"""Ragged operands, and a torch loop that does what covey.grouped_mm does.

A form is named after the side that is cut.
"""

import itertools
import math

import pytest
import torch

import covey
from gemm_checks import GUARD, assert_within, describe, integers
from training_checks import assert_same

FORMS = ["m", "n", "k", "none"]
each_form = pytest.mark.parametrize("form", FORMS)


def ragged_operands(form, lengths, sides=(5, 3), spare=0, fill=integers, **where):
    """a, b and offs. `sides` are the two that are not cut; `spare` lies past the last offset."""
    groups, total = len(lengths), sum(lengths) + spare
    p, q = (sides, sides) if isinstance(sides, int) else sides
    a, b = {
        "m": ((total, p), (groups, p, q)),
        "n": ((groups, p, q), (q, total)),
        "k": ((p, total), (total, q)),
        "none": ((groups, p, total), (groups, total, q)),
    }[form]
    ends = list(itertools.accumulate(lengths))
    offs = torch.tensor(ends, dtype=torch.int32, device=where.get("device"))
    return fill(*a, **where), fill(*b, **where), None if form == "none" else offs


def whole_shape(a, b, offs):
    return len(a if offs is None else offs), a.shape[-2], b.shape[-1]


def bias_shapes(groups, m, n):
    stacks = itertools.product((groups, 1), (m, 1), (n, 1))
    return [(n,), (1,), (groups, n), (1, n), (groups, 1), *stacks]


def stack_layout(values, order, padding, start, device):
    """A copy amid NaNs, with its dimensions in memory in that order, each one padded."""
    strides, size = [0] * values.ndim, 1
    for dim in reversed([dim for dim in order if dim < values.ndim]):
        strides[dim], size = size, size * (values.shape[dim] + padding)
    buffer = torch.full((size + 2 * GUARD,), math.nan, dtype=values.dtype, device=device)
    return buffer.as_strided(values.shape, strides, GUARD + start).copy_(values)


def torch_loop(a, b, offs=None, bias=None):
    groups, m, n = whole_shape(a, b, offs)
    bias = a.new_zeros(1) if bias is None else bias[:, None] if bias.ndim == 2 else bias
    bias = bias.expand(groups, m, n)
    if offs is None:
        return a @ b + bias
    d = a.new_zeros((groups, m, n) if a.ndim == b.ndim else (m, n))
    for g, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        part = slice(start, end)
        if a.ndim < b.ndim:
            d[part] = a[part] @ b[g] + bias[g, part]
        elif a.ndim > b.ndim:
            d[:, part] = a[g] @ b[:, part] + bias[g, :, part]
        else:
            d[g] = a[:, part] @ b[part] + bias[g]
    return d


def assert_ragged(d, a, b, offs, bias=None, before=0, *, exact=True):
    """Compares each element with float64. `exact` is for operands from `integers`."""
    given = {"a": a, "b": b, "bias": bias}
    context = "; ".join(f"{name} is {describe(x)}" for name, x in given.items() if x is not None)
    context += f"; offs begins {offs if offs is None else offs[:16].tolist()}"
    wide = {name: x.double() for name, x in given.items() if x is not None}
    expected = torch_loop(**wide, offs=offs) + before
    if exact:
        assert_within(d, expected.to(d.dtype).double(), 0, context)
        return
    # The bound is assert_product's.
    magnitude = torch_loop(**{name: x.abs() for name, x in wide.items()}, offs=offs) + abs(before)
    accumulator = torch.finfo(torch.promote_types(a.dtype, torch.float32))
    summing = (a.shape[-1] + 4) * accumulator.eps * magnitude
    output = torch.finfo(d.dtype)
    rounding = output.eps / 2 * (expected.abs() + summing + output.smallest_normal)
    assert_within(d, expected, summing + rounding, context)


def on_dirty_memory(work):
    """`work()`, after leaving NaNs in the blocks that its results are likely to get."""
    for stale in work():
        stale.detach().fill_(math.nan)
    del stale
    return work()


def grouped_mm_on_dirty_memory(*arguments, **options):
    return on_dirty_memory(lambda: [covey.grouped_mm(*arguments, **options)])[0]


def assert_trains_like_the_loop(function, a, b, offs, bias=None):
    """For small integers, on which every sum is exact in float32."""
    inputs = [x for x in (a, b, bias) if x is not None and x.requires_grad]
    d = function(a, b, offs, bias)
    expected = torch_loop(a.float(), b.float(), offs, None if bias is None else bias.float())
    assert_same(d, expected.to(d.dtype))
    dd = integers(*d.shape, dtype=d.dtype, device=d.device)
    assert_same(*(torch.autograd.grad(y, inputs, dd.to(y.dtype)) for y in (d, expected)))


def trainable_operands(form, lengths=(3, 0, 4), sides=(5, 6), **where):
    """a, b, offs and a bias for each group."""
    a, b, offs = ragged_operands(form, lengths, sides, spare=2, **where)
    bias = integers(len(lengths), b.shape[-1], **where)
    return a.requires_grad_(), b.requires_grad_(), offs, bias.requires_grad_()


def ones(*shape, dtype=torch.bfloat16, device):
    return torch.ones(shape, dtype=dtype, device=device)


def numbered(*shape, **where):
    """Slice g is full of g + 1."""
    return ones(*shape, **where).cumsum_(0)


def ends(*offsets, device):
    return torch.tensor(offsets, dtype=torch.int32, device=device)


def assert_slices(actual, values):
    """Slice i is full of values[i]."""
    column = torch.tensor(values, dtype=torch.float64, device=actual.device)
    assert_within(actual, column.view(-1, *[1] * (actual.ndim - 1)).expand_as(actual), 0)
