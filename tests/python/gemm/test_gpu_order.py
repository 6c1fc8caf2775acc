"""Work runs in the order of the caller's stream, on the tensors' GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import covey
from gemm_checks import (
    assert_exact_products,
    assert_full,
    assert_within,
    integers,
    lay_out,
    mixed_sizes,
    operands,
)

pytestmark = pytest.mark.gpu

STEPS = 40


def delay_stream(cycles):
    """Lets the host run ahead, so that what it queues next starts back to back."""
    torch.cuda._sleep(cycles)


def test_each_stream_sees_its_own_writes():
    sizes = [(512, 512, 64), (9, 7, 64)]
    streams = [torch.cuda.Stream() for _ in range(2)]
    lists = [operands(sizes, torch.float16, "cuda", torch.ones) for _ in streams]
    torch.cuda.synchronize()
    seen = []
    for step in range(200):
        A, B = lists[step % 2]
        with torch.cuda.stream(streams[step % 2]):
            delay_stream(200_000)
            for a in A:
                a.fill_(step)
            seen.append(torch.cat([d.flatten() for d in covey.gemm(A, B)]))
    torch.cuda.synchronize()
    for step, values in enumerate(seen):
        assert_full(values, 64 * step)


def test_threads_on_their_own_streams():
    lists = [operands(mixed_sizes(4 + i), torch.bfloat16, "cuda") for i in range(4)]
    torch.cuda.synchronize()

    def repeat(pair):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [covey.gemm(*pair) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(repeat, lists))
    torch.cuda.synchronize()
    for (A, B), calls in zip(lists, results, strict=True):
        for D in calls:
            assert_exact_products(D, A, B)


def test_thread_that_never_used_cuda():
    A, B = operands(mixed_sizes(4), torch.float16, "cuda")
    out = covey.gemm(A, B, alpha=0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(covey.gemm, A, B, out=out).result()
    assert_exact_products(out, A, B)


def test_tensors_choose_the_gpu_and_the_current_one_stays():
    current = torch.cuda.current_device()
    for gpu in range(torch.cuda.device_count()):
        A, B = operands(mixed_sizes(4), torch.float16, f"cuda:{gpu}")
        D = covey.gemm(A, B)
        assert torch.cuda.current_device() == current
        assert {d.device.index for d in D} == {gpu}
        assert_exact_products(D, A, B)


@pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("reuse_outputs", [False, True], ids=["new", "ping-pong"])
@pytest.mark.parametrize(
    "layouts",
    [["rows"], ["odd address"], ["rows", "odd address"]],
    ids=["aligned", "misaligned", "alternating"],
)
def test_chain_of_dependent_calls(layouts, reuse_outputs, in_graph):
    """Each step rolls the rows and adds 1, so a read that comes too early shows in the end.

    With alternating layouts a problem changes kernel family at each step.
    """
    shapes = [(1024, 2048), (512, 768), (16, 24), (256, 128)]
    start = [integers(*shape, dtype=torch.float16, device="cuda") for shape in shapes]
    rolls = [torch.eye(rows, dtype=torch.float16).roll(9, 0) for rows, _ in shapes]
    A = [
        [lay_out(roll, layouts[(i + phase) % len(layouts)], "cuda") for i, roll in enumerate(rolls)]
        for phase in range(2)
    ]
    ones = [torch.ones(columns, dtype=torch.float16, device="cuda") for _, columns in shapes]
    buffers = [[torch.zeros_like(x) for x in start] if reuse_outputs else None for _ in range(2)]

    def chain():
        X = start
        for step in range(STEPS):
            X = covey.gemm(A[step % 2], X, bias=ones, out=buffers[step % 2])
        return X

    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            X = chain()
        graph.replay()
    else:
        delay_stream(10_000_000)
        X = chain()
    kernels = [covey.explain(a, start, bias=ones) for a in A]
    for x, first in zip(X, start, strict=True):
        assert_within(x, first.double().roll(9 * STEPS, 0) + STEPS, 0, f"Kernels: {kernels}")
