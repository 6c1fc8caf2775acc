"""Attention's gradients from covey and from plain torch, and comparisons of them."""

import itertools

import torch

import covey
from attention_checks import as_lists, largest, plain_attention
from gemm_checks import assert_within, describe
from ragged_checks import on_dirty_memory


def as_leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def pull_back(results, incoming, inputs):
    """torch.autograd.grad on dirty memory, from the results whose gradient is not None."""
    pairs = [pair for pair in zip(results, incoming, strict=True) if pair[1] is not None]
    used, given = zip(*pairs, strict=True)
    return on_dirty_memory(lambda: torch.autograd.grad(used, inputs, given, retain_graph=True))


def packed_gradients(d_out, d_lse, q, k, v, cu_q, cu_k, seqused_k=None, **options):
    inputs = as_leaves((q, k, v))
    results = covey.varlen_attention(
        *inputs, cu_q, cu_k, seqused_k=seqused_k, return_lse=True, **options
    )
    return pull_back(results, (d_out, d_lse), inputs)


def list_gradients(d_out, d_lse, Q, K, V, **options):
    Q, K, V = map(as_leaves, (Q, K, V))
    out, lse = covey.attention(Q, K, V, return_lse=True, **options)
    flat = pull_back(out + lse, [*d_out, *d_lse], Q + K + V)
    return [flat[start : start + len(Q)] for start in range(0, len(flat), len(Q))]


def random_incoming(q, v):
    """d_out and d_lse."""
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty((*q.shape[:2], v.shape[2])).normal_(), torch.randn(
        q.shape[1], q.shape[0], dtype=wide, device=q.device
    )


def incoming_lists(d_out, d_lse, cu_q):
    parts = [slice(*each) for each in itertools.pairwise(cu_q.tolist())]
    return [d_out[s] for s in parts], [None if d_lse is None else d_lse[:, s] for s in parts]


def plain_gradients(d_out, d_lse, *operands, **options):
    inputs = as_leaves(operands)
    out, lse = plain_attention(*inputs, **options)
    return torch.autograd.grad(
        (out, lse), inputs, (d_out, torch.zeros_like(lse) if d_lse is None else d_lse)
    )


def assert_gradients(gradients, d_out, d_lse, Q, K, V, *, strict=False, **options):
    """Each of dQ, dK and dV is at most twice as far from float64 as plain torch's in that dtype.

    On a few elements torch can be right by luck. So, unless `strict`, four roundings of the largest
    element are always allowed, as are a few of the sums, whose terms may cancel.
    """
    members = list(zip(d_out, d_lse, Q, K, V, strict=True))
    exact = [
        plain_gradients(*(None if x is None else x.double() for x in each), **options)
        for each in members
    ]
    plain = [plain_gradients(*each, **options) for each in members]

    dtype = Q[0].dtype
    rounding = torch.finfo(dtype).eps / 2
    sum_dtype = torch.promote_types(dtype, torch.float32)
    summing = (64 if dtype == torch.float64 else 8) * torch.finfo(sum_dtype).eps
    scale = options.get("scale") or min(q.shape[2] for q in Q) ** -0.5
    terms = abs(scale) * largest([*Q, *K]) * max(v.shape[2] for v in V)

    for at, name in enumerate(("d_q", "d_k", "d_v")):
        rights = [each[at] for each in exact]
        bound = 2 * largest(rough[at] - right for rough, right in zip(plain, rights, strict=True))
        if not strict:
            size = largest(rights)
            bound = max(bound, 4 * rounding * size, summing * (size + (name != "d_v") * terms))
        for i, (given, right) in enumerate(zip(gradients[at], rights, strict=True)):
            operands = "; ".join(describe(x) for x in members[i] if x is not None)
            context = f"{name} of sequence {i} of {len(Q)}, bound {bound}, {options}: {operands}"
            assert given.dtype == dtype, context
            assert_within(given.to(right.device), right, bound, context)


def assert_packed_gradients(
    gradients, d_out, d_lse, q, k, v, cu_q, cu_k, seqused_k=None, **options
):
    """Also expects exact zeros for the tokens that no sequence uses."""
    assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]
    cuts = cu_q, cu_k, seqused_k
    rest = [x.clone() for x in gradients]
    for name, x, used in zip("qkv", rest, as_lists(*rest, *cuts), strict=True):
        for part in used:
            part.zero_()
        assert x.eq(0).all(), f"d_{name} of unused tokens {x.flatten(1).any(1).nonzero().T}; {cuts}"
    incoming = incoming_lists(d_out, d_lse, cu_q)
    assert_gradients(as_lists(*gradients, *cuts), *incoming, *as_lists(q, k, v, *cuts), **options)
