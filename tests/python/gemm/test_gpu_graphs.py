"""Calls captured in CUDA graphs."""

import gc
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import covey
from gemm_checks import (
    assert_exact_products,
    assert_product,
    assert_within,
    integers,
    mixed_sizes,
    operands,
)
from launch_checks import capture
from table_checks import blank_outputs, is_blank, table_of

pytestmark = pytest.mark.gpu


def test_first_call_inside_a_capture():
    script = Path(__file__).parents[1] / "support" / "first_call_in_capture.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_replay_follows_new_values_after_other_calls(dtype):
    A, B = operands(mixed_sizes(16), dtype, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        D = covey.gemm(A, B)
    for _ in range(2):
        for _ in range(100):
            covey.gemm(A[::-1], B[::-1], alpha=3)
        for a, d in zip(A, D, strict=True):
            a.random_(-3, 4)
            d.fill_(math.nan)
        graph.replay()
        assert_exact_products(D, A, B)


def test_list_of_several_launches():
    a, b = integers(2, 3000, 16, 16, dtype=torch.float16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        D = covey.gemm(a.unbind(), b.unbind())
    a.random_(-3, 4)
    graph.replay()
    assert_within(torch.stack(D), a.double() @ b.double(), 0)


def replay_on_new_values(graph, D, A, B):
    for a, d in zip(A, D, strict=True):
        a.random_(-3, 4)
        d.fill_(math.nan)
    graph.replay()
    assert_exact_products(D, A, B)


@pytest.mark.parametrize("made_inside", [False, True], ids=["made before", "made inside"])
def test_graph_outlives_a_rebind_and_the_plan(made_inside):
    A, B = operands(mixed_sizes(16), torch.bfloat16, "cuda")
    other_A, other_B = operands(mixed_sizes(16), torch.bfloat16, "cuda")
    plans = [] if made_inside else [covey.plan(A, B)]

    def work():
        if made_inside:
            plans.append(covey.plan(A, B))
        return plans[0].run()

    graph, D = capture(work)
    assert_exact_products(plans[0].run(), A, B, "An eager run before the first replay.")
    replay_on_new_values(graph, D, A, B)
    other_D = plans[0].run(A=other_A, out=blank_outputs(A, B))
    replay_on_new_values(graph, D, A, B)
    assert_exact_products(other_D, other_A, B)

    plans.clear()
    for _ in range(50):  # These would take over the table's memory, were it free.
        covey.plan(other_A, other_B, out=other_D).run()
    replay_on_new_values(graph, D, A, B)


def test_plans_rebound_and_dropped_inside_a_capture():
    A, B = operands(mixed_sizes(8), torch.float16, "cuda")
    garbage = [covey.plan(*operands(mixed_sizes(8), torch.float16, "cuda"))]
    garbage.append(garbage)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        garbage[0].run()
    holder = [garbage]
    del garbage
    gc.collect()  # Collecting some other test's graph would end the capture.

    def work():
        plan = covey.plan(A, B)
        first = plan.run()
        holder.clear()
        gc.collect()
        return first, plan.run(alpha=-1, out=[torch.empty_like(d) for d in first])

    graph, (first, second) = capture(work)
    for _ in range(2):
        replay_on_new_values(graph, first, A, B)
        assert_exact_products([-d for d in second], A, B)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_replay_follows_new_records_and_count(dtype):
    A, B = operands(mixed_sizes(12), dtype, "cuda")
    D = blank_outputs(A, B)
    template = table_of(A, B, D)
    rows = torch.zeros(len(A), dtype=torch.int64, device="cuda")
    count = torch.zeros((), dtype=torch.int32, device="cuda")

    def work():
        table = covey.new_table(len(A), device="cuda").add_(template)
        fields = covey.table_fields(table)
        fields.m.copy_(rows)
        fields.alpha.fill_(-1)
        covey.gemm_table(table, count, dtype=dtype)

    graph, _ = capture(work)
    for used, share in [(12, 1), (5, 2), (0, 1), (9, 3)]:
        heights = [len(a) // share for a in A]
        rows.copy_(torch.tensor(heights))
        count.fill_(used)
        for d in D:
            d.fill_(math.nan)
        graph.replay()
        covey.check_errors()
        for i, (a, b, d) in enumerate(zip(A, B, D, strict=True)):
            m = heights[i] if i < used else 0
            assert_product(d[:m], a[:m], b, alpha=-1, exact=True, context=f"Problem {i} of {used}.")
            assert is_blank(d[m:]), f"problem {i} of {used}"

    rows[3] = -1
    graph.replay()
    with pytest.raises(ValueError, match="problem 3"):
        covey.check_errors()


def test_check_errors_leaves_a_capture_intact():
    A, B = operands(mixed_sizes(4), torch.float16, "cuda")

    def work():
        D = covey.gemm(A, B)
        with pytest.raises(ValueError, match="captur"):
            covey.check_errors()
        return D

    replay_on_new_values(*capture(work), A, B)


def test_four_threads_on_four_streams_beside_a_replaying_graph():
    """Each worker sums the results of lists, plans and tables, so that one wrong run shows."""
    rounds, dtype = 30, torch.bfloat16

    def worker_on(A, B):
        totals = [d.zero_() for d in blank_outputs(A, B, torch.float32)]
        table = table_of(A, B, totals, totals, beta=1.0)

        def step():
            covey.gemm(A, B, totals, out=totals)
            plan = covey.plan(A, B, totals, out=totals)
            plan.run()
            covey.gemm_table(table, dtype=dtype, out_dtype=torch.float32)
            plan.run(alpha=2)

        return step, totals

    def repeat(work):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(rounds):
                work()

    lists = [operands(mixed_sizes(4 + i), dtype, "cuda") for i in range(5)]
    steps, totals = zip(*(worker_on(*pair) for pair in lists), strict=True)
    graph, _ = capture(steps[0])
    torch.cuda.synchronize()
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(repeat, [graph.replay, *steps[1:]]))
    torch.cuda.synchronize()
    covey.check_errors()
    for worker, ((A, B), D) in enumerate(zip(lists, totals, strict=True)):
        for a, b, d in zip(A, B, D, strict=True):
            assert_product(d, a, b, alpha=5 * rounds, exact=True, context=f"Worker {worker}.")
