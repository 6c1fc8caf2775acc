"""The check against f64, and the taking of turns."""

from pathlib import Path

import pytest
import torch

from bench import host_suite, list_variants, timing
from bench.list_cases import ListCase
from bench.list_operands import DTYPES, Operands, poison
from bench.list_suite import run_measure
from bench.peer_library import Kernel, PeerLibrary

CPU = torch.device("cpu")
SIZES = [(3, 5, 7), (1, 1, 1), (9, 4, 200)]


def operands_and_products(dtype):
    operands = Operands(ListCase("three", dtype, SIZES), CPU)
    pairs = zip(operands.a, operands.b, strict=True)
    return operands, [(a.double() @ b.double()).to(a.dtype) for a, b in pairs]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("error", [torch.nan, 1.0])
def test_check_names_one_wrong_element(dtype, error):
    operands, products = operands_and_products(dtype)
    assert operands.fault_in(products) is None
    products[2][6, 1] += error
    assert "1 of 52 elements are wrong; the first is [6, 1] of problem 2" in operands.fault_in(
        products
    )


def test_check_refuses_f32_computed_with_tf32s_precision():
    operands, _ = operands_and_products("f32")
    pairs = zip(operands.a, operands.b, strict=True)
    rounded = [a.half().float() @ b.half().float() for a, b in pairs]
    assert "are wrong" in operands.fault_in(rounded, rounds_partial_sums=True)


def test_check_refuses_transposed_outputs():
    operands, products = operands_and_products("f32")
    assert "shapes" in operands.fault_in([product.T for product in products])


def test_a_variant_that_leaves_recycled_outputs_unwritten_is_not_timed(monkeypatch):
    operands, right_already = operands_and_products("f32")
    monkeypatch.setattr(list_variants, "whole_calls", lambda *_: {"idle": lambda: right_already})
    entries = run_measure("call", ["covey"], operands, None, 1, lambda _: None)
    assert entries["covey"]["absent"] == "wrong"
    assert "us" not in entries["covey"]


@pytest.mark.parametrize(("floor_us", "rounds"), [(5.0, 3), (2000.0, 3 * timing.HEAVY_SPLIT)])
def test_every_job_runs_once_a_round(monkeypatch, floor_us, rounds):
    monkeypatch.setattr(timing.Job, "time_us", lambda *_: 3000.0)
    heard = []
    times = timing.take_turns(
        dict.fromkeys("abc", timing.Job(list, CPU)), 3, floor_us, heard.append
    )
    assert times == dict.fromkeys("abc", [3000.0] * rounds)
    turns = ["".join(heard[i : i + 3]) for i in range(0, len(heard), 3)]
    assert {"".join(sorted(turn)) for turn in turns} == {"abc"}
    assert len(set(turns)) > 1


def test_peers_get_the_widest_alignment_that_a_case_allows():
    library = PeerLibrary(Path("not-built.so"))
    wide, narrow = Kernel(0, "ampere", "f16", 8, ""), Kernel(1, "ampere", "f16", 1, "")
    library.kernels = [wide, narrow, Kernel(2, "hopper", "f16", 8, "")]
    odd = ListCase("odd", "f16", [(8, 8, 8), (8, 8, 9)])
    assert library.suitable("ampere", ListCase("even", "f16", [(3, 8, 16)])) == [wide]
    assert library.suitable("ampere", odd) == [narrow]
    with pytest.raises(NotImplementedError, match="multiples of 8"):
        library.suitable("hopper", odd)


@pytest.mark.parametrize("source", ["plan", "table"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_resident_sources_compute_the_case(monkeypatch, source, dtype):
    monkeypatch.setattr(list_variants, "replayed", lambda call, _: timing.Job(call, CPU))
    operands, _ = operands_and_products(dtype)
    out = operands.new_outputs()
    poison(out)
    (job,) = list_variants.resident_jobs(source, operands, None, out).values()
    job.run()
    assert operands.fault_in(out) is None


def test_host_time_leaves_out_the_wait_between_bursts(monkeypatch):
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cpu, "synchronize", lambda: spend(1))
    assert timing.host_times_us(lambda: spend(3e-6), CPU, 4) == pytest.approx([3] * 4)
    assert int(clock[0]) == timing.WARM_UP_BURSTS + 4


def test_a_plans_host_time_comes_with_its_families():
    entry = host_suite.time_plan_run(ListCase("twice", "f16", SIZES * 2), CPU, 3)
    assert (len(entry["rounds_us"]), entry["families"]) == (3, 1)
