"""grouped_mm on streams and in graphs, and what it asks of the GPU."""

import math

import pytest
import torch

import covey
from gemm_checks import integers
from launch_checks import kernels_of_warm_calls
from ragged_checks import (
    FORMS,
    assert_ragged,
    assert_slices,
    ends,
    numbered,
    ones,
    ragged_operands,
    torch_loop,
    trainable_operands,
)
from training_checks import assert_same

pytestmark = pytest.mark.gpu


def test_each_stream_sees_its_own_offsets():
    w, steps = numbered(2, 16, 16, device="cuda"), range(2000)
    lanes = [
        (torch.cuda.Stream(), ones(32, 16, device="cuda"), ends(0, 32, device="cuda"))
        for _ in range(2)
    ]
    torch.cuda.synchronize()
    seen = []
    for step in steps:
        stream, x, offs = lanes[step % 2]
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000)
            x.fill_(step % 7 + 1)
            offs[:1].fill_(step % 31)
            seen.append(covey.grouped_mm(x, w, offs))
    torch.cuda.synchronize()
    rows = [16 * (step % 7 + 1) * (1 + (row >= step % 31)) for step in steps for row in range(32)]
    assert_slices(torch.cat(seen), rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_replay_follows_new_routing(dtype):
    x, w = (
        ones(512, 16, dtype=dtype, device="cuda"),
        numbered(3, 16, 16, dtype=dtype, device="cuda"),
    )
    offs, other = ends(128, 256, 512, device="cuda"), ends(1, 2, 3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = covey.grouped_mm(x, w, offs)
    for _ in range(1000):
        covey.grouped_mm(x[:64], w, other)
    offs.copy_(ends(0, 511, 512, device="cuda"))
    y.fill_(math.nan)
    graph.replay()
    assert_slices(y, [32] * 511 + [48])


def test_captured_training_step_follows_new_routing():
    x, w, offs, bias = trainable_operands("m", (90, 0, 60), 64, dtype=torch.float16, device="cuda")
    dy = integers(len(x), 64, dtype=torch.float16, device="cuda")

    def step(function):
        y = function(x, w, offs, bias)
        return y.detach(), *torch.autograd.grad(y, (x, w, bias), dy)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(covey.grouped_mm)
    offs.copy_(ends(0, 131, 140, device="cuda"))
    graph.replay()
    assert_same(results, step(torch_loop))


def test_one_launch_and_no_scratch(tmp_path):
    """Over every form, a misaligned call, and few tiles with a long K."""
    sizes = [(form, [200, 0, 56], 128) for form in FORMS]
    sizes.append(("m", [5, 9], 33))
    if "wide_128x64" in covey.kernels("cuda", torch.bfloat16):  # Only clusters split K in place.
        sizes.append(("m", [9, 30], (4096, 16)))
    inputs = [ragged_operands(*each, dtype=torch.bfloat16, device="cuda") for each in sizes]
    outs = [covey.grouped_mm(*each).fill_(math.nan) for each in inputs]

    def work():
        for each, out in zip(inputs, outs, strict=True):
            covey.grouped_mm(*each, out=out)

    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    kernels = kernels_of_warm_calls(work, 2, tmp_path)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert [name.startswith("covey_") for name in kernels] == [True] * 2 * len(sizes), kernels
    for each, out in zip(inputs, outs, strict=True):
        assert_ragged(out, *each)
