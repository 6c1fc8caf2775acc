"""Attention's backward pass on streams and in graphs, and the memory that it takes."""

import math

import pytest
import torch

import covey
from attention_checks import as_lists, counting_operands, packed_operands
from attention_gradient_checks import (
    as_leaves,
    assert_gradients,
    assert_packed_gradients,
    incoming_lists,
    random_incoming,
)
from gemm_checks import assert_within
from ragged_checks import ends

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [64, 68])
def test_replay_follows_new_lengths(dim, deterministic):
    q, k, v = counting_operands(512, 512, dim=dim, device="cuda")
    cu, d_out = ends(0, 256, 512, device="cuda"), torch.ones_like(q)

    def step():
        inputs = as_leaves((q, k, v))
        out = covey.varlen_attention(*inputs, cu, cu, deterministic=deterministic)
        return torch.autograd.grad(out, inputs, d_out)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gradients = step()
    step()
    cu[1] = 1
    gradients[2].fill_(math.nan)
    graph.replay()
    # Each of 511 queries adds 1 / 511, which float16 rounds.
    assert_within(gradients[2], torch.ones_like(v).double(), torch.finfo(v.dtype).eps)

    q.normal_(), v.normal_(), d_out.normal_()
    graph.replay()
    assert_packed_gradients(gradients, d_out, None, q, k, v, cu, cu)


def test_replay_of_a_list_follows_new_values():
    operands = packed_operands([150, 0, 9], dims=(64, 64), dtype=torch.bfloat16, device="cuda")
    Q, K, V = map(as_leaves, as_lists(*operands))
    d_out, _ = random_incoming(operands[0], operands[2])
    incoming = incoming_lists(d_out, None, operands[3])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        flat = torch.autograd.grad(covey.attention(Q, K, V, causal=True), Q + K + V, incoming[0])
    for _ in range(2):
        operands[0].normal_(), d_out.normal_()
        graph.replay()
    assert_gradients([flat[:3], flat[3:6], flat[6:]], *incoming, Q, K, V, causal=True)


def test_streams_share_no_scratch():
    q, k, v, *cu = packed_operands([600, 200], dims=(64, 64), dtype=torch.float16, device="cuda")
    lanes = [(torch.cuda.Stream(), random_incoming(q, v)[0]) for _ in range(2)]
    torch.cuda.synchronize()
    results = []
    for stream, d_out in lanes * 10:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000)
            inputs = as_leaves((q.clone(), k, v))
            results.append(torch.autograd.grad(covey.varlen_attention(*inputs, *cu), inputs, d_out))
    torch.cuda.synchronize()
    for (_, d_out), gradients in zip(lanes, results[-2:], strict=True):
        assert_packed_gradients(gradients, d_out, None, q, k, v, *cu)


def scratch_bytes(out, inputs):
    """All that the backward pass asks of torch's allocator besides its results."""
    d_out = [torch.ones_like(x) for x in out]
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    gradients = torch.autograd.grad(out, inputs, d_out)
    after = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    return after - before - sum(x.nbytes for x in gradients)


@pytest.mark.parametrize("dim", [64, 128, 68])
@pytest.mark.parametrize("tokens", [1024, 8192])
def test_scratch_grows_linearly(tokens, dim):
    q, k, v, *cu = packed_operands([tokens], dims=(dim, dim), dtype=torch.float16, device="cuda")
    inputs = as_leaves((q, k, v))
    limit = 4 * (dim + 8) * tokens * q.shape[1]
    if dim % 8:  # Then q, k, v, out and their gradients are copied, with the dim rounded up.
        limit += 8 * q.element_size() * (dim + -dim % 8) * tokens * q.shape[1]
    assert 0 <= scratch_bytes([covey.varlen_attention(*inputs, *cu)], inputs) <= limit
    assert 0 <= scratch_bytes(covey.attention(*([x] for x in inputs)), inputs) <= limit


@pytest.mark.parametrize("dim", [64, 128, 68])
def test_list_members_with_few_keys_take_no_scratch(dim):
    operands = packed_operands(
        [304, 128, 16], [128, 48, 16], dims=(dim, dim), dtype=torch.float16, device="cuda"
    )
    Q, K, V = map(as_leaves, as_lists(*operands))
    assert scratch_bytes(covey.attention(Q, K, V), Q + K + V) == 0


@pytest.mark.parametrize(
    ("options", "unseen"),
    [
        ({"causal": "top_left"}, slice(3100, None)),
        ({"causal": True, "window": (3500, 0)}, slice(0, 1400)),
    ],
)
def test_nan_in_keys_that_no_query_sees_stays_out_of_long_gradients(options, unseen):
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, 1, 128, device="cuda").bfloat16() for n in (3100, 8000, 8000))
    k[unseen] = v[unseen] = torch.nan
    leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
    gradients = []
    for deterministic in (False, True):
        [out] = covey.attention([q], [k], [v], deterministic=deterministic, **options)
        gradients.append(torch.autograd.grad(out, leaves, torch.ones_like(out)))
    for fast, ordered in zip(*gradients, strict=True):
        assert fast.isfinite().all()
        torch.testing.assert_close(fast, ordered)
    assert not gradients[0][1][unseen].any()
    assert not gradients[0][2][unseen].any()
