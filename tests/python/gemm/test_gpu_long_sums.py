"""Split sums and indexed groups in graphs, on streams, with bad offsets and without memory."""

import contextlib
import gc
import itertools

import pytest
import torch

import covey
from gemm_checks import assert_exact_products, assert_within, integers, operands
from table_checks import blank_outputs, is_blank, table_of

pytestmark = pytest.mark.gpu

SIZES = [(200, 136, 30_000), (40, 24, 50_000), (1, 1, 99_999), (3, 300, 20_000), (8, 8, 8)]


def call_of(source, A, B, D):
    if source == "list":
        return lambda: covey.gemm(A, B, out=D)
    if source == "plan":
        return covey.plan(A, B, out=D).run
    table = table_of(A, B, D)
    return lambda: covey.gemm_table(table, dtype=A[0].dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("source", ["list", "plan", "table"])
def test_a_replay_follows_new_values(source, dtype):
    A, B = operands(SIZES, dtype, "cuda")
    D = blank_outputs(A, B)
    call, graph = call_of(source, A, B, D), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    for _ in range(2):
        for a in A:
            a.random_(-3, 4)
        graph.replay()
        assert_exact_products(D, A, B)


def test_streams_share_no_parts():
    lists = [operands(SIZES, device="cuda") for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in lists]
    torch.cuda.synchronize()
    results = []
    for step in range(40):
        with torch.cuda.stream(streams[step % 2]):
            results.append(covey.gemm(*lists[step % 2]))
    torch.cuda.synchronize()
    for step, D in enumerate(results):
        assert_exact_products(D, *lists[step % 2])


@pytest.mark.parametrize("places", [(7, 5000, 8999), (8999,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("source", ["list", "plan", "table"])
def test_long_products_among_thousands_of_short_ones(source, dtype, places):
    a, b = integers(2, 9000, 8, 8, dtype=dtype, device="cuda")
    A, B = list(a), list(b)
    for at in places:
        (A[at],), (B[at],) = operands([(40, 24, 100_000)], dtype, "cuda")
    D = blank_outputs(A, B)
    call_of(source, A, B, D)()
    for at in (0, 7, 4999, 5000, 8998, 8999):
        assert_exact_products([D[at]], [A[at]], [B[at]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_replay_splits_whichever_group_is_huge(dtype):
    rows, groups = 200_000, 50
    a, b = (integers(rows, side, dtype=dtype, device="cuda") for side in (136, 72))
    offs, graph = torch.zeros(groups, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        d = covey.grouped_mm(a.T, b, offs, out_dtype=torch.float32)
    for huge in (0, 17, groups - 1):
        lengths = [rows - 40 * groups if g == huge else g % 37 for g in range(groups)]
        ends = [0, *itertools.accumulate(lengths)]
        offs.copy_(torch.tensor(ends[1:]))
        graph.replay()
        spans = itertools.pairwise(ends)
        assert_within(d, torch.stack([a[i:j].T.double() @ b[i:j].double() for i, j in spans]), 0)

    offs[3] = -5
    graph.replay()
    assert d.isnan().all()
    with pytest.raises(ValueError, match="earlier"):
        covey.check_errors()


@pytest.mark.parametrize("side", [8, 256])
def test_very_many_uneven_groups(side):
    groups = 70_000 if side == 8 else 2500
    lengths = torch.randint(0, 4 if side == 8 else 300, (groups,), device="cuda")
    lengths[groups // 3 : groups // 2] = 0
    lengths[-7] = 5000
    offs, owners = lengths.cumsum(0), torch.arange(groups, device="cuda").repeat_interleave(lengths)
    x = integers(len(owners) + 9, side, dtype=torch.float16, device="cuda")
    scales = integers(groups, dtype=torch.float16, device="cuda")
    w = scales[:, None, None] * torch.eye(side, dtype=torch.float16, device="cuda")
    expected = torch.cat([x[:-9] * scales[owners, None], torch.zeros_like(x[-9:])])
    assert torch.equal(covey.grouped_mm(x, w, offs), expected)

    offs[-100] = 0
    assert covey.grouped_mm(x, w, offs).isnan().all()
    with pytest.raises(ValueError, match=str(groups - 100)):
        covey.check_errors()


@pytest.mark.parametrize("experts", [288, 289, 1152, 5000, 65_536])
def test_routing_to_many_experts_is_a_stable_sort(experts):
    index = torch.randint(-1, experts + 1, (150_000, 2), device="cuda")
    offsets, order, rows = covey.route(index, experts)
    keys = index.flatten().where(index.flatten() >= 0, experts)
    assert torch.equal(order.long(), keys.sort(stable=True).indices)
    assert torch.equal(rows.flatten().long(), order.argsort())
    assert torch.equal(offsets.long(), keys.bincount(minlength=experts + 1).cumsum(0)[:-1])


@pytest.mark.parametrize("source", ["list", "plan"])
def test_no_memory_for_the_parts_writes_nothing(source):
    A, B = operands([(8, 8, 8), (512, 512, 20_000)], device="cuda")
    D = blank_outputs(A, B)
    call = call_of(source, A, B, D)
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    fillers = []
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                fillers.append(torch.empty(2 << 20, dtype=torch.uint8, device="cuda"))
        with pytest.raises(torch.OutOfMemoryError):
            call()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert all(map(is_blank, D))
    call()
    assert_exact_products(D, A, B)


@pytest.mark.parametrize(("m", "n"), [(2897, 2897), (256, 32_768)])
def test_the_longest_sum_in_one_level_is_as_exact_as_torchs(m, n):
    a, b = torch.rand(m, 8192, device="cuda"), torch.rand(8192, n, device="cuda")
    exact = a.double() @ b[:, :2048].double()
    ours, torchs = ((d[:, :2048] - exact).abs().max() for d in (*covey.gemm([a], [b]), a @ b))
    assert ours <= 10 * torchs
