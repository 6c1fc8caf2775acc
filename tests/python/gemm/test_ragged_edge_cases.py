"""Small inputs of the kinds that break ragged products. Every expected value is exact."""

import math

import pytest
import torch

import covey
from ragged_checks import (
    assert_slices,
    ends,
    grouped_mm_on_dirty_memory,
    numbered,
    on_dirty_memory,
    ones,
)


def forward_and_backward(x, w, offs, dy=None, function=covey.grouped_mm):
    """y, dx and dw, with backward run twice."""
    x.requires_grad_(), w.requires_grad_()
    (y,) = on_dirty_memory(lambda: [function(x, w, offs)])
    dy = torch.ones_like(y) if dy is None else dy
    return y, *on_dirty_memory(lambda: torch.autograd.grad(y, (x, w), dy, retain_graph=True))


def test_idle_experts(device):
    x, w = ones(32, 16, device=device), numbered(5, 16, 16, device=device)
    _, _, dw = forward_and_backward(x, w, ends(0, 8, 16, 16, 32, device=device))
    assert_slices(dw, [0, 8, 8, 0, 16])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_no_tokens(device, compiled):
    function = covey.grouped_mm
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    x, w = ones(0, 16, device=device), numbered(4, 16, 32, device=device)
    y, dx, dw = forward_and_backward(x, w, ends(0, 0, 0, 0, device=device), function=function)
    assert (y.shape, dx.shape) == ((0, 32), (0, 16))
    assert_slices(dw, [0] * 4)


def test_rows_past_the_end(device):
    x, dy = ones(2, 24, 16, device=device).unbind()
    x[13:] = dy[13:] = math.nan
    w, offs = numbered(2, 16, 16, device=device), ends(5, 13, device=device)
    y, dx, dw = forward_and_backward(x.clone(), w, offs, dy)
    for rows in (y, dx):
        assert_slices(rows, [16] * 5 + [32] * 8 + [0] * 11)
    assert_slices(dw, [5, 8])


@pytest.mark.parametrize("start", [0, 1])
def test_odd_pitch_and_odd_address(device, start):
    def placed(values):
        return values.new_empty(start + values.numel())[start:].view_as(values).copy_(values)

    x = ones(8, 1025, device=device)
    x[:, :-1] = 0
    w = placed(numbered(4, 512, 1025, device=device)).mT
    y = grouped_mm_on_dirty_memory(placed(x), w, ends(2, 4, 6, 8, device=device))
    assert_slices(y, [1, 1, 2, 2, 3, 3, 4, 4])


@pytest.mark.parametrize("by_columns", [False, True])
def test_odd_cuts_along_k(device, by_columns):
    b, offs = ones(32, 16, device=device), ends(5, 12, 21, 32, device=device)
    a = b.clone().T if by_columns else ones(16, 32, device=device)
    assert_slices(grouped_mm_on_dirty_memory(a, b, offs), [5, 7, 9, 11])
    a[:, 5:12] = math.nan
    d = covey.grouped_mm(a, b, offs)
    assert d[1].isnan().all()
    assert_slices(d[[0, 2, 3]], [5, 9, 11])


@pytest.mark.parametrize("shape", [(1, 1), (1, 32), (8, 1)], ids=str)
def test_broadcast_gradient(device, shape):
    x, w = ones(8, 16, device=device), numbered(2, 16, 32, device=device)
    dy = ones(*shape, device=device).expand(8, 32)
    _, dx, dw = forward_and_backward(x, w, ends(3, 8, device=device), dy)
    assert_slices(dx, [32] * 3 + [64] * 5)
    assert_slices(dw, [3, 5])


def test_many_runs_with_cuts_along_k(device):
    """A GPU would show a race between its descriptors and its loads. The CPU has none."""
    lengths = [128, 128, 256, 256, 128, 256, 256, 256]
    counts = torch.tensor(lengths, device=device)
    a = ones(768, sum(lengths), device=device)
    b = numbered(8, 2048, device=device).repeat_interleave(counts, 0)
    offs = counts.cumsum(0)
    for x in (a, a.T.contiguous().T) if device == "cuda" else (a[:64],):
        first = grouped_mm_on_dirty_memory(x, b, offs)
        assert_slices(first, [128, 256, 768, 1024, 640, 1536, 1792, 2048])
        out, differs = torch.empty_like(first), torch.zeros_like(first, dtype=torch.bool)
        for _ in range(1000 if device == "cuda" else 1):
            differs |= covey.grouped_mm(x, b, offs, out=out.fill_(math.nan)) != first
        assert not differs.any(), f"a has strides {x.stride()}: {differs.nonzero()[:8].tolist()}"
