"""What plans and tables ask of the GPU's streams and memory."""

import gc
import itertools
import math
import statistics
import subprocess
import sys

import pytest
import torch

import covey
from gemm_checks import assert_exact_products, assert_within, integers, mixed_sizes, operands
from table_checks import blank_outputs, table_of

pytestmark = pytest.mark.gpu

SIZES = mixed_sizes(8)


@pytest.mark.parametrize("ending", ["rebind", "drop"])
def test_letting_go_while_a_run_is_queued_on_another_stream(ending, route):
    A, B = operands(SIZES, torch.float16, "cuda")
    side = torch.cuda.Stream()
    # The first round loads kernels and fills pools, which may wait for the GPU.
    for delay in (0, 500_000_000):
        D, spare = blank_outputs(A, B), blank_outputs(A, B)
        plan = covey.plan([a.clone() for a in A], [b.clone() for b in B], out=D)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(delay)
            plan.run()
        if ending == "rebind":
            plan.run(A=A, B=B, alpha=2, out=spare)
        else:
            del plan
        assert not (delay and side.query()), "letting go waited for the run"

        # These would get the clones' memory, and the plan's table, if either were free.
        intruders = [torch.full_like(x, math.nan) for x in (A + B) * 4]
        covey.plan(A, B, alpha=3, out=spare).run()
        torch.cuda.synchronize()
        assert_exact_products(D, A, B)
        del intruders


def test_plan_runs_on_a_stream_other_than_its_busy_makers():
    A, B = operands(SIZES, torch.float16, "cuda")
    D = blank_outputs(A, B)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        plan = covey.plan(A, B, out=D)
    assert_exact_products(plan.run(), A, B)


@pytest.mark.alone
def test_rounds_of_create_run_rebind_and_destroy_do_not_grow_memory():
    A, B = operands(SIZES, torch.float16, "cuda")
    streams = [torch.cuda.Stream() for _ in range(2)]

    def used_after_rounds():
        for round_number in range(500):
            with torch.cuda.stream(streams[round_number % 2]):
                plan = covey.plan(A, B)
                plan.run()
                plan.run(A=A, alpha=2)
                del plan
            if round_number % 20 == 0:
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return torch.cuda.memory_allocated(), total - free

    torch.cuda.synchronize()
    in_torch, on_device = zip(*(used_after_rounds() for _ in range(8)), strict=True)
    assert in_torch[-1] <= in_torch[0], in_torch
    # The driver's figure counts other processes too; a leak would show in every step.
    steps = [later - earlier for earlier, later in itertools.pairwise(on_device)]
    assert statistics.median(steps) <= 0, steps


@pytest.mark.alone
def test_rebinds_behind_a_busy_stream_keep_no_tables():
    a, b = integers(2, 4096, 8, 8, dtype=torch.float16, device="cuda")
    d = torch.zeros(4096, 8, 8, device="cuda")
    plan = covey.plan(a.unbind(), b.unbind(), d.unbind(), out=d.unbind())
    torch.cuda.synchronize()
    free = torch.cuda.mem_get_info()[0]
    torch.cuda._sleep(4_000_000_000)
    for alpha in range(1, 201):
        plan.run(alpha=alpha)
    torch.cuda.synchronize()
    assert free - torch.cuda.mem_get_info()[0] <= 16 << 20
    assert_within(d, sum(range(201)) * (a.double() @ b.double()), 0)


@pytest.mark.alone
@pytest.mark.parametrize("first_call", [False, True])
def test_plan_gets_memory_that_torchs_cache_holds(first_call):
    script = f"""
import torch, covey
a = torch.ones(8, 8, device="cuda")
A = [a] * 100_000
out = torch.empty(len(A), 8, 8, device="cuda").unbind()
if not {first_call}:
    covey.gemm([a], [a])
blocks, size = [], 2**36
while size >= 2**20:
    try:
        blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        size //= 2
del blocks
assert covey.plan(A, A, out=out).run()[-1].sum().item() == 512
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_table_borrows_scratch_from_torch_and_returns_it(route):
    A, B = operands(SIZES, torch.float16, "cuda")
    D = blank_outputs(A, B)
    table = table_of(A, B, D)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    covey.gemm_table(table, dtype=torch.float16)
    assert torch.cuda.max_memory_allocated() > before == torch.cuda.memory_allocated()
    assert_exact_products(D, A, B)


def test_no_memory_for_scratch_raises_torchs_error():
    A, B = operands(SIZES, torch.float16, "cuda")
    D = blank_outputs(A, B)
    gc.collect()
    torch.cuda.empty_cache()
    table = covey.new_table(2**22, device="cuda")
    table[: len(A)] = table_of(A, B, D)
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            covey.gemm_table(table, dtype=torch.float16)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    covey.gemm_table(table, len(A), dtype=torch.float16)
    assert_exact_products(D, A, B)
