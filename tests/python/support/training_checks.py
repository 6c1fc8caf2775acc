"""A torch loop that does what covey.gemm does, and comparisons of both's gradients."""

import torch

from gemm_checks import integers

SIZES = [(3, 5, 2), (1, 4, 7), (6, 1, 3), (0, 4, 2), (2, 3, 0), (4, 4, 4)]
FACTORS = {"alpha": [2, -1, 0.5, 1, 3, 0], "beta": [0.5, 1, -2, 1, 0, 1]}


def torch_loop(A, B, C=None, alpha=1.0, beta=1.0, *, bias=None):
    def at(value, i):
        return value[i] if isinstance(value, list) else value

    D = []
    for i, (a, b) in enumerate(zip(A, B, strict=True)):
        d = at(alpha, i) * (a @ b)
        d = d if at(C, i) is None else d + at(beta, i) * C[i]
        D.append(d if at(bias, i) is None else d + bias[i])
    return D


def leaves(sizes, dtype=torch.float32, device="cpu", fill=None):
    """A, B, C and bias, with every way to broadcast among the last two, and some absent."""

    def leaf(shape):
        if shape is None:
            return None
        values = integers(*shape, dtype=dtype, device=device)
        return (fill(values) if fill else values).requires_grad_()

    def addend(m, n, turn):
        return leaf([(m, n), (n,), (m, 1), None, (), (1, n), (1, 1)][turn % 7])

    return {
        "A": [leaf((m, k)) for m, _, k in sizes],
        "B": [leaf((k, n)) for _, n, k in sizes],
        "C": [addend(m, n, i) for i, (m, n, _) in enumerate(sizes)],
        "bias": [addend(m, n, i + 1) for i, (m, n, _) in enumerate(sizes)],
    }


def trainable(lists):
    return [x for members in lists.values() for x in members if x is not None and x.requires_grad]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_trains_like(function, reference, lists):
    """For small integers, on which every sum is exact."""
    D, expected = function(**lists), reference(**lists)
    assert_same(D, expected)
    assert [d.requires_grad for d in D] == [d.requires_grad for d in expected]
    used = [i for i, d in enumerate(D) if d.requires_grad]
    dD = [integers(*D[i].shape, dtype=D[i].dtype, device=D[i].device) for i in used]
    grads = [
        torch.autograd.grad([outputs[i] for i in used], trainable(lists), dD)
        for outputs in (D, expected)
    ]
    assert_same(*grads)
