"""covey.varlen_attention with a page_table, against the same keys in a packed batch."""

import io
from functools import partial

import numpy as np
import pytest
import torch

import covey
from attention_checks import assert_packed, offsets, packed_operands
from training_checks import assert_same

QUERIES, KEYS = [40, 1, 3, 0, 1], [45, 300, 20, 7, 0]


def in_pages(packed, size, dead=0):
    """A paged call's arguments. Each sequence's first `dead` keys are left out."""
    q, k, v, cu_q, cu_k = packed
    lengths = cu_k.diff()
    sequences, width = len(lengths), int(lengths.max()) // size + 2
    table = torch.randperm(sequences * width, dtype=torch.int32).view(sequences, width)
    caches = [x.new_full((table.numel(), size, *x.shape[1:]), torch.nan) for x in (k, v)]
    for s, (start, length) in enumerate(zip(cu_k.tolist(), lengths.tolist(), strict=False)):
        slots = torch.arange(min(dead, length), length)
        for cache, x in zip(caches, (k, v), strict=True):
            cache[table[s, slots // size], slots % size] = x[start + slots]
        table[s, : dead // size] = -1
        table[s, -(-length // size) :] = 2**31 - 1
    call = {"q": q, "k": caches[0], "v": caches[1], "cu_q": cu_q, "cu_k": None}
    return call | {"seqused_k": lengths, "page_table": table.to(q.device)}


def small_call(**where):
    return in_pages(packed_operands([2, 3], [6, 3], **where), 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1, 7, 16, 256])
def test_prefill_and_decoding_in_one_call(device, dtype, size):
    packed = packed_operands(QUERIES, KEYS, dims=(64, 32), dtype=dtype, device=device)
    options = {"causal": True, "softcap": 5.0}
    results = covey.varlen_attention(**in_pages(packed, size), return_lse=True, **options)
    assert_packed(results, *packed, **options)


def test_sinks_slopes_and_pages_behind_the_window(device):
    packed = packed_operands([1, 4], [100, 90], device=device)
    options = {"window": (20, 0), "return_lse": True}
    options |= {"sinks": torch.randn(4).to(device), "alibi_slopes": torch.rand(2, 4).to(device)}
    results = covey.varlen_attention(**in_pages(packed, 8, dead=66), **options)
    torch.testing.assert_close(results, covey.varlen_attention(*packed, **options))


def test_any_strides(device, route):
    call = small_call(device=device)
    right = covey.varlen_attention(**call)
    both = torch.stack([call["k"], call["v"]], 1).transpose(2, 3).contiguous().transpose(2, 3)
    call |= {"k": both[:, 0], "v": both[:, 1], "page_table": call["page_table"].T.contiguous().T}
    out = torch.full_like(right, torch.nan)
    assert covey.varlen_attention(**call, out=out) is out
    torch.testing.assert_close(out, right)


def test_pages_past_four_billion_elements(device):
    call = in_pages(packed_operands([1], [6], dtype=torch.float16, device=device), 4)
    right = covey.varlen_attention(**call)
    stride = 2**31 + 8  # Untouched memory costs the CPU nothing.
    memory = torch.empty(2 * stride + 256, dtype=torch.float16, device=device)
    for name, start in ("k", 0), ("v", 128):
        call[name] = memory.as_strided((3, 4, 2, 16), (stride, 32, 16, 1), start).copy_(call[name])
    torch.testing.assert_close(covey.varlen_attention(**call), right)


def test_sequences_that_share_one_row_of_slots(device):
    packed = q, k, v, cu_q, cu_k = packed_operands([1, 3], [70, 9], device=device)
    order = torch.randperm(len(k), device=device)
    paging = {"page_table": order.argsort().int().expand(2, -1), "first_slots": cu_k[:-1]}
    k, v = k[order, None], v[order, None]
    results = covey.varlen_attention(
        q, k, v, cu_q, None, seqused_k=cu_k.diff(), return_lse=True, **paging
    )
    assert_packed(results, *packed)


def test_arrays():
    call = small_call()
    arrays = {name: x if x is None else x.numpy() for name, x in call.items()}
    assert np.array_equal(covey.varlen_attention(**arrays), covey.varlen_attention(**call))


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float32])
def test_autocast_leaves_the_cache_as_it_is(device, cache_dtype):
    call = small_call(dtype=cache_dtype, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = covey.varlen_attention(**call | {"q": call["q"].float()})
    assert_same(out, covey.varlen_attention(**call).bfloat16())


def table_of(rows):
    return torch.tensor(rows, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"page_table": table_of([[0, 6], [1, 0]])}, ValueError, r"page_table\[0, 1\] is 6"),
        ({"page_table": table_of([[0], [1]])}, ValueError, r"seqused_k\[0\] is 6, which passes"),
        ({"page_table": table_of([[0, 1]])}, ValueError, "but there are 2 sequences"),
        ({"page_table": table_of([0, 1])}, ValueError, "page_table must be 2-D"),
        ({"page_table": torch.zeros(2, 2).long()}, TypeError, "page_table has dtype .*int64"),
        ({"page_table": torch.zeros(2, 2)}, TypeError, "page_table has dtype torch.float32"),
        ({"page_table": [[0, 1], [2, 3]]}, TypeError, "page_table must be a torch.Tensor"),
        ({"k": torch.ones(24, 2, 16)}, ValueError, r"k must be 4-D, \[pages, "),
        ({"v": torch.ones(5, 4, 2, 16)}, ValueError, "numbers of pages differ"),
        ({"v": torch.ones(6, 5, 2, 16)}, ValueError, "lengths differ"),
        (dict.fromkeys("kv", torch.ones(6, 0, 2, 16)), ValueError, "must hold a token"),
        ({"first_slots": table_of([13, 0])}, ValueError, r"first_slots\[0\] is 13"),
        ({"first_slots": table_of([0]), "page_table": None}, ValueError, "page_table is None"),
        ({"seqused_k": None}, ValueError, "seqused_k gives the lengths"),
        ({"cu_k": offsets([6, 3])}, ValueError, "cu_k must be None"),
        ({"dropout": 0.5}, ValueError, "dropout is for training"),
    ],
)
def test_mistakes(change, kind, message):
    with pytest.raises(kind, match=message):
        covey.varlen_attention(**small_call() | change)


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks"])
def test_a_gradient_is_refused(name):
    call = small_call() | {"sinks": torch.ones(4)}
    right = covey.varlen_attention(**call)
    call[name].requires_grad_()
    out = covey.varlen_attention(**call)
    assert_same(out.detach(), right)
    with pytest.raises(NotImplementedError, match="page_table has no backward pass"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("_compile_afresh")
def test_new_sizes_need_no_new_graph():
    attend = partial(covey.varlen_attention, causal=True, return_lse=True)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    first = in_pages(packed_operands([2, 9, 3, 1, 1, 1], [6, 47, 3, 1, 1, 1]), 5)
    assert_same(compiled(**first), attend(**first))
    second = in_pages(packed_operands([2, 1, 1, 4, 5], [60, 3, 8, 9, 5]), 7)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(**second), attend(**second))


def test_export():
    class Attend(torch.nn.Module):
        def forward(self, call):
            return covey.varlen_attention(**call, window=(2, 0))

    saved, call = io.BytesIO(), small_call()
    torch.export.save(torch.export.export(Attend(), (small_call(),)), saved)
    assert_same(torch.export.load(saved).module()(call), Attend()(call))


@pytest.mark.gpu
def test_a_replay_follows_new_lengths_and_pages():
    packed = packed_operands([1, 1], [5000, 70], dims=(128, 128), dtype=torch.half, device="cuda")
    call = in_pages(packed, 16)
    early = {name: torch.zeros_like(call[name]) for name in ("seqused_k", "page_table")}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = covey.varlen_attention(**call | early, return_lse=True)
    for name, x in early.items():
        x.copy_(call[name])
    graph.replay()
    assert_packed(results, *packed)


@pytest.mark.gpu
def test_a_bad_page_on_a_gpu_is_reported_later():
    call = small_call(device="cuda")
    right = covey.varlen_attention(**call)
    call["page_table"][0, 1] = len(call["k"])
    out = covey.varlen_attention(**call)
    assert out[:2].isnan().all()
    assert_same(out[2:], right[2:])
    with pytest.raises(ValueError, match=r"page_table\[0\] of an earlier"):
        covey.check_errors()
