"""Calls of covey.lora on small integers, whose results a loop in float64 gives exactly."""

from typing import NamedTuple

import torch
from torch import Tensor

import covey


class Batch(NamedTuple):
    x: Tensor
    index: Tensor
    a: Tensor
    b: Tensor

    def floats(self):
        return self.x, self.a, self.b

    def trainable(self):
        x, a, b = (y.detach().requires_grad_() for y in self.floats())
        return Batch(x, self.index, a, b)


def sparse_signs(*shape, terms, **where):
    """-1, 0 and 1, with about `terms` that are not 0 in each row, so that sums stay small."""
    kept = torch.rand(shape, device=where["device"]) * shape[-1] < terms
    return torch.randint(-1, 2, shape, **where) * kept


def new_batch(tokens=9, adapters=3, k=16, n=24, rank=4, dtype=torch.float32, device="cpu"):
    where = {"dtype": dtype, "device": device}
    return Batch(
        torch.randint(-1, 2, (tokens, k), **where),
        torch.randint(-1, adapters, (tokens,), device=device),
        sparse_signs(adapters, rank, k, terms=16, **where),
        sparse_signs(adapters, n, rank, terms=16, **where),
    )


def by_loop(x, index, a, b, *, scale=1.0, out=None):
    """It leaves `out` alone, and takes part in autograd."""
    result = x.new_zeros(len(x), b.shape[1], dtype=torch.float64) if out is None else out.double()
    for adapter in index[index >= 0].unique().tolist():
        (rows,) = (index == adapter).nonzero(as_tuple=True)
        added = x[rows].double() @ a[adapter].double().T @ b[adapter].double().T
        result = result.index_add(0, rows, added, alpha=scale)
    return result.to(x.dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def bits_of(x):
    return x.contiguous().view(torch.uint8)


def training_step(batch, function=covey.lora, base=None):
    """The result and the gradients, of which that of `base` is last."""
    batch = batch.trainable()
    leaves = batch.floats() if base is None else (*batch.floats(), base.detach().requires_grad_())
    out = function(*batch, scale=0.5, out=None if base is None else 2 * leaves[-1])
    d_out = (torch.arange(out.numel(), device=out.device) % 7 % 3 - 1).to(out.dtype).view_as(out)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out, materialize_grads=True)


def assert_trains_like_a_loop(batch, function=covey.lora):
    base = torch.randint(-3, 4, (len(batch.x), batch.b.shape[1])).to(batch.x)
    for each in (None, base):
        assert_same(training_step(batch, function, each), training_step(batch, by_loop, each))
