"""Attention on streams and in graphs, and what it asks of the GPU."""

import itertools
import math

import pytest
import torch

import covey
from attention_checks import (
    as_lists,
    assert_attention,
    assert_packed,
    counting_operands,
    packed_operands,
)
from launch_checks import kernels_of_warm_calls
from ragged_checks import assert_slices, ends

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dim", [64, 68])
def test_replay_follows_new_lengths(dim):
    q, k, v = counting_operands(512, 512, dim=dim, device="cuda")
    cu, other = ends(0, 256, 512, device="cuda"), ends(0, 3, 9, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = covey.varlen_attention(q, k, v, cu, cu, return_lse=True)
    for _ in range(100):
        covey.varlen_attention(q[:9], k, v, other, other)
    cu[1] = 1
    out.fill_(math.nan)
    graph.replay()
    assert_slices(out, [1] + [257] * 511)

    q.normal_(), v.normal_(), lse.fill_(math.nan)
    graph.replay()
    assert_packed((out, lse), q, k, v, cu, cu)


def test_replay_of_a_list_follows_new_values():
    operands = packed_operands([150, 0, 9], dims=(64, 64), dtype=torch.bfloat16, device="cuda")
    lists = as_lists(*operands)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = covey.attention(*lists, causal=True, return_lse=True)
    covey.attention(*(members[::-1] for members in lists))
    operands[0].normal_()
    graph.replay()
    assert_attention(*results, *lists, causal=True)


def test_each_stream_sees_its_own_operands():
    q, k, v = counting_operands(1, 32, device="cuda")
    cu_q, steps = ends(0, 1, device="cuda"), range(200)
    lanes = [(torch.cuda.Stream(), ends(0, 32, device="cuda"), v[:1].clone()) for _ in range(2)]
    torch.cuda.synchronize()
    packed, listed = [], []
    for step in steps:
        stream, cu_k, one_row = lanes[step % 2]
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000)
            cu_k[1:].fill_(step % 31 + 1)
            packed.append(covey.varlen_attention(q, k, v, cu_q, cu_k))
            one_row.fill_(step)
            listed += covey.attention([q], [k[:1]], [one_row])
    torch.cuda.synchronize()
    assert_slices(torch.cat(packed), [1 + step % 31 / 2 for step in steps])
    assert_slices(torch.cat(listed), list(steps))


def test_one_launch_and_no_scratch(tmp_path):
    """Over short and long sequences, keys that a cluster shares, and the general kernel."""
    sizes = [
        ([9, 0, 30], None, (4, 4), (64, 64)),
        ([700, 130], None, (4, 2), (128, 128)),
        ([40, 40], [4000, 300], (8, 1), (128, 128)),
        ([70, 5], None, (2, 1), (33, 20)),
    ]
    inputs = [packed_operands(*each, dtype=torch.bfloat16, device="cuda") for each in sizes]
    firsts = [covey.varlen_attention(*each, return_lse=True) for each in inputs]
    outs = [torch.full_like(out, math.nan) for out, _ in firsts]

    def work():
        for each, out in zip(inputs, outs, strict=True):
            covey.varlen_attention(*each, out=out)

    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    kernels = kernels_of_warm_calls(work, 2, tmp_path)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert [name.startswith("covey_") for name in kernels] == [True] * 2 * len(sizes), kernels
    for each, out, (_, lse) in zip(inputs, outs, firsts, strict=True):
        assert_packed((out, lse), *each)


@pytest.mark.parametrize("queries", [[1, 1, 1], [1, 100, 2]], ids=["decoding", "beside-a-prompt"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_graph_splits_keys_by_the_lengths_of_each_replay(queries, dtype):
    """All scores are 0, and so is the sink, which must count once among the parts."""
    capacity = 100_000
    cu_q = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32, device="cuda")
    q = torch.zeros(sum(queries), 4, 64, dtype=dtype, device="cuda")
    k = torch.zeros(capacity, 1, 64, dtype=dtype, device="cuda")
    v = torch.ones_like(k)
    table = torch.arange(capacity // 16, dtype=torch.int32, device="cuda").expand(3, -1)
    lengths = torch.ones(3, dtype=torch.int32, device="cuda")
    sinks = torch.zeros(4, device="cuda")

    def attend():
        pages = k.unflatten(0, (-1, 16)), v.unflatten(0, (-1, 16))
        return covey.varlen_attention(
            q, *pages, cu_q, None, seqused_k=lengths, page_table=table, sinks=sinks, return_lse=True
        )

    attend()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = attend()
    for given in [1, 100, capacity], [capacity, 0, 1], [9000, 20_000, 8193]:
        lengths.copy_(torch.tensor(given))
        graph.replay()
        keys = torch.tensor(given).repeat_interleave(torch.tensor(queries)).cuda().float()
        torch.testing.assert_close(lse, (keys + 1).log().expand(4, -1))
        torch.testing.assert_close(out, (keys / (keys + 1)).to(dtype)[:, None, None].expand_as(out))
