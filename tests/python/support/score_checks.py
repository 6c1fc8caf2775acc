"""A batch of attentions with all that changes the scores: in plain torch, and in each of covey's
forms. Tensors are [batch, tokens, heads, dim]."""

import math

import pytest
import torch

import covey
from attention_checks import largest, offsets
from gemm_checks import assert_within

TRAINABLE = "q", "k", "v", "bias", "sinks"


def batch(members=2, tokens=(5, 7), heads=(4, 2), dims=(16, 8), **where):
    return {
        "q": torch.randn(members, tokens[0], heads[0], dims[0], **where),
        "k": torch.randn(members, tokens[1], heads[1], dims[0], **where),
        "v": torch.randn(members, tokens[1], heads[1], dims[1], **where),
    }


def batched(q, k, v, **options):
    return covey.batched_attention(q, k, v, return_lse=True, **options)


def heads_first(q, k, v, **options):
    out, lse = batched(*(x.transpose(1, 2) for x in (q, k, v)), heads_first=True, **options)
    return out.transpose(1, 2), lse


def listed(q, k, v, bias=None, **options):
    if bias is not None:
        bias = list(bias.expand(len(q), -1, -1, -1)) if bias.ndim == 4 else [bias] * len(q)
    out, lse = covey.attention(list(q), list(k), list(v), bias=bias, return_lse=True, **options)
    return torch.stack(out), torch.stack(lse)


def packed(q, k, v, **options):
    cu = [offsets([x.shape[1]] * len(x), device=x.device) for x in (q, k)]
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    out, lse = covey.varlen_attention(*flat, *cu, return_lse=True, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


each_form = pytest.mark.parametrize("form", [batched, listed, packed])
each_form_with_bias = pytest.mark.parametrize("form", [batched, listed])


def plain_batch(
    q,
    k,
    v,
    causal=False,
    scale=None,
    window=(-1, -1),
    softcap=0.0,
    sinks=None,
    alibi_slopes=None,
    bias=None,
    key_mask=None,
    dropout=0.0,
    kept=None,
):
    """out and lse. Both products are in the operands' dtype. `kept` is dropout's mask."""
    (_, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    k, v = (x.repeat_interleave(heads // kv_heads, 2).transpose(1, 2) for x in (k, v))
    scores = q.transpose(1, 2) @ k.mT * (dim**-0.5 if scale is None else scale)
    scores = scores.to(torch.promote_types(q.dtype, torch.float32))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    place = torch.arange(queries, device=q.device) + (0 if causal == "top_left" else keys - queries)
    ahead = torch.arange(keys, device=q.device) - place[:, None]
    left, right = (math.inf if side == -1 else side for side in window)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None].to(scores.dtype) * ahead.abs()
    if key_mask is not None:
        hidden = hidden | ~key_mask[:, None, None]
    if bias is not None and bias.dtype == torch.bool:
        hidden = hidden | ~bias
    elif bias is not None:
        scores = scores + bias.to(scores.dtype)
    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks.to(scores.dtype)
    sink = sink[:, None, None].expand(*scores.shape[:-1], 1)
    logits = torch.cat([scores.masked_fill(hidden, -math.inf), sink], -1)
    blind = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(-1).masked_fill(blind, 0)[..., :-1]
    if dropout:
        weights = weights * kept / (1 - dropout)
    out = (weights.to(v.dtype) @ v).transpose(1, 2)
    top = logits.detach().amax(-1, keepdim=True)  # logsumexp's own gradient fails on huge logits.
    lse = top + (logits - top).logsumexp(-1, keepdim=True)
    return out, lse.masked_fill(blind, -math.inf)[..., 0]


def kept_weights(q, k, dropout, seed):
    """What the first call after torch.manual_seed(seed) keeps. With v the identity, out tells."""
    keys = k.shape[1]
    eye = torch.eye(keys, device=q.device)[None, :, None].expand(len(q), -1, 1, -1)
    zeros = eye.new_zeros(*q.shape[:3], keys)
    torch.manual_seed(seed)
    return covey.batched_attention(zeros, eye, eye, dropout=dropout).transpose(1, 2) != 0


def with_leaves(call, dtype=None):
    def leaf(x):
        return x.detach().to(dtype or x.dtype).requires_grad_()

    return call | {
        name: leaf(call[name])
        for name in TRAINABLE
        if call.get(name) is not None and call[name].is_floating_point()
    }


def results_and_gradients(function, call, incoming):
    """By name. `call` has leaves."""
    results = function(**call)
    leaves = {name: x for name, x in call.items() if getattr(x, "requires_grad", False)}
    given = [d.to(x.dtype) for d, x in zip(incoming, results, strict=True)]
    gradients = torch.autograd.grad(results, list(leaves.values()), given)
    named = {f"d_{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return dict(zip(("out", "lse"), results, strict=False)) | named


def random_incoming(q, v, **_):
    d_out = torch.randn(*q.shape[:3], v.shape[3], device=q.device).to(q.dtype)
    return d_out, torch.randn(len(q), q.shape[2], q.shape[1], device=q.device)


def assert_as_exact(actual, plain, exact, dtype, inherited=None):
    """Each result's error against float64 is at most twice plain torch's.

    On a few elements torch can be right by luck, so four roundings of the largest element are
    always allowed, as are a few of the sums, whose terms are about 1 and may cancel. On top comes
    the error that a gradient has `inherited` from rounded values.
    """
    assert actual.keys() == exact.keys()
    summing = 64 * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for name, right in exact.items():
        assert actual[name].dtype == plain[name].dtype, name
        assert actual[name].isneginf().equal(right.isneginf()), name
        given, rough, right = (
            x.detach().masked_fill(right.isneginf(), 0) for x in (actual[name], plain[name], right)
        )
        rounding = max(torch.finfo(x).eps for x in (dtype, given.dtype)) / 2
        size = largest([right])
        bound = max(2 * largest([rough - right]), 4 * rounding * size, summing * (1 + size))
        bound += largest([inherited[name]]) if inherited and name.startswith("d_") else 0
        assert_within(given, right, bound, f"This is {name}, bound {bound}.")


def _rounding_of_terms(call, extra, incoming):
    """torch may be left to sum a broadcast bias's gradient, from terms in the bias's dtype."""
    bias, (members, queries, heads, _) = call["bias"], call["q"].shape
    whole = call | {"bias": bias.expand(members, heads, queries, call["k"].shape[1])}
    terms = results_and_gradients(plain_batch, with_leaves(whole, torch.float64) | extra, incoming)
    return torch.finfo(bias.dtype).eps * terms["d_bias"].square().sum_to_size(bias.shape).sqrt()


def assert_trains_like_plain_torch(form, call, seed=5):
    incoming = random_incoming(**call)
    extra = {}
    if call.get("dropout"):
        extra["kept"] = kept_weights(call["q"], call["k"], call["dropout"], seed)
    plain = results_and_gradients(plain_batch, with_leaves(call) | extra, incoming)
    exact = results_and_gradients(plain_batch, with_leaves(call, torch.float64) | extra, incoming)
    torch.manual_seed(seed)
    actual = results_and_gradients(form, with_leaves(call), incoming)
    # The backward pass takes the dot of d_out and out from d_lse.
    shift = (incoming[0] * (actual["out"] - exact["out"]).detach()).sum(-1).mT
    inherited = results_and_gradients(
        plain_batch, with_leaves(call, torch.float64) | extra, (0 * incoming[0], shift)
    )
    if "d_bias" in exact:
        inherited["d_bias"] = inherited["d_bias"].abs() + _rounding_of_terms(call, extra, incoming)
    assert_as_exact(actual, plain, exact, call["q"].dtype, inherited)

    torch.manual_seed(seed)
    unrecorded = dict(zip(("out", "lse"), form(**call), strict=True))
    assert_as_exact(unrecorded, plain, {x: exact[x] for x in unrecorded}, call["q"].dtype)
