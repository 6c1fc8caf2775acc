"""Attention in plain torch, and comparisons of covey's with it."""

import itertools
import math

import torch

import covey
from gemm_checks import assert_within, describe
from ragged_checks import on_dirty_memory


def offsets(lengths, start=0, dtype=torch.int32, device="cpu"):
    return torch.tensor([*itertools.accumulate(lengths, initial=start)], dtype=dtype, device=device)


def packed_operands(queries, keys=None, heads=(4, 2), dims=(16, 16), **where):
    """Random q, k, v, cu_q and cu_k for sequences of those lengths."""
    keys = queries if keys is None else keys
    return (
        torch.randn(sum(queries), heads[0], dims[0], **where),
        torch.randn(sum(keys), heads[1], dims[0], **where),
        torch.randn(sum(keys), heads[1], dims[1], **where),
        offsets(queries, device=where.get("device")),
        offsets(keys, device=where.get("device")),
    )


def as_lists(q, k, v, cu_q, cu_k, seqused_k=None):
    """Q, K and V, as views of a packed call's operands."""
    starts, ends = cu_k[:-1], cu_k[1:] if seqused_k is None else cu_k[:-1] + seqused_k
    keys = list(zip(starts.tolist(), ends.tolist(), strict=True))
    Q = [q[start:end] for start, end in itertools.pairwise(cu_q.tolist())]
    return Q, [k[start:end] for start, end in keys], [v[start:end] for start, end in keys]


def plain_attention(q, k, v, causal=False, scale=None, window=(-1, -1), softcap=0.0):
    """One sequence's out and lse, with every step in the operands' dtype but the lse itself."""
    (queries, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    k, v = (x.repeat_interleave(heads // kv_heads, 1).transpose(0, 1) for x in (k, v))
    scores = q.transpose(0, 1) @ k.mT * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    place = torch.arange(queries, device=q.device) + (0 if causal == "top_left" else keys - queries)
    ahead = torch.arange(keys, device=q.device) - place[:, None]
    left, right = (math.inf if side == -1 else side for side in window)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    scores = scores.masked_fill(hidden, -math.inf)
    out = scores.softmax(-1).masked_fill(hidden, 0) @ v
    return out.transpose(0, 1), scores.to(torch.promote_types(q.dtype, torch.float32)).logsumexp(-1)


def largest(tensors):
    return max((x.abs().max().item() for x in tensors if x.numel()), default=0.0)


def assert_attention(out, lse, Q, K, V, *, strict=False, **options):
    """The lists' error against float64 is at most twice plain torch's in the same dtype.

    On a few elements torch can be right by luck. So, unless `strict`, one rounding of the result is
    always allowed, as are a few of the sums. float64 is its own reference, and has only the latter.
    """
    members = list(zip(Q, K, V, strict=True))
    exact = [plain_attention(*(x.double() for x in each), **options) for each in members]
    plain = [plain_attention(*each, **options) for each in members]
    pairs = list(zip(plain, exact, strict=True))
    out_bound = 2 * largest(rough[0] - right[0] for rough, right in pairs)
    lse_bound = 2 * largest((rough[1] - right[1]).nan_to_num() for rough, right in pairs)

    dtype = Q[0].dtype
    sum_dtype = torch.promote_types(dtype, torch.float32)
    rounding = torch.finfo(dtype).eps
    summing = (64 if dtype == torch.float64 else 8) * torch.finfo(sum_dtype).eps
    if not strict:
        largest_lse = largest(each[1].nan_to_num(neginf=0) for each in exact)
        out_bound = max(out_bound, rounding * largest(x for x, _ in exact), summing * largest(V))
        lse_bound = max(lse_bound, rounding, summing * (1 + largest_lse))

    assert len(out) == len(lse) == len(members)
    for i, (right_out, right_lse) in enumerate(exact):
        context = f"Sequence {i} of {len(Q)}, {options}: " + "; ".join(map(describe, members[i]))
        assert (out[i].dtype, lse[i].dtype) == (dtype, sum_dtype), context
        blind = right_lse.isinf()
        bound = torch.where(blind.T[..., None], 0, torch.tensor(out_bound, dtype=torch.float64))
        assert_within(out[i].to(blind.device), right_out, bound, f"Bound {out_bound}. {context}")
        given = lse[i].to(blind.device)
        assert given.isneginf().equal(blind), f"lse is -inf in the wrong places. {context}"
        finite = [x.masked_fill(blind, 0) for x in (given, right_lse)]
        assert_within(*finite, lse_bound, f"This is lse, bound {lse_bound}. {context}")


def assert_packed(results, q, k, v, cu_q, cu_k, seqused_k=None, **options):
    out, lse = results
    assert (out.shape, lse.shape) == ((*q.shape[:2], v.shape[2]), (q.shape[1], q.shape[0]))
    edges = cu_q.tolist()
    for outside in slice(edges[0]), slice(edges[-1], None):
        assert out[outside].eq(0).all(), f"out at {outside}, with cu_q {edges}"
        assert lse[:, outside].isneginf().all(), f"lse at {outside}, with cu_q {edges}"
    parts = [slice(*each) for each in itertools.pairwise(edges)]
    lists = as_lists(q, k, v, cu_q, cu_k, seqused_k)
    assert_attention([out[s] for s in parts], [lse[:, s] for s in parts], *lists, **options)


def varlen_on_dirty_memory(*operands, **options):
    return on_dirty_memory(lambda: covey.varlen_attention(*operands, return_lse=True, **options))


def attention_on_dirty_memory(Q, K, V, **options):
    def work():
        out, lse = covey.attention(Q, K, V, return_lse=True, **options)
        return out + lse

    results = on_dirty_memory(work)
    return results[: len(Q)], results[len(Q) :]


def counting_operands(queries, keys, heads=(1, 1), dim=64, device="cpu"):
    """q is zero and v's row j is full of j + 1, so an output is the mean of the rows it sees."""
    where = {"dtype": torch.float16, "device": device}
    v = torch.ones(keys, heads[1], dim, **where).cumsum_(0)
    return torch.zeros(queries, heads[0], dim, **where), torch.randn_like(v), v
