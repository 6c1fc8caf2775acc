"""The lists suite: its draws, floors, check and variants."""

from pathlib import Path

import pytest
import torch

from bench.harness import timing
from bench.harness.cases import Settings
from bench.harness.checking import DTYPES, poison
from bench.peers.compiled import Kernel, PeerLibrary
from bench.suites import lists
from bench.suites.lists import SIDES, ListCase, Operands, load_cases, run_measure

CASES = load_cases()
CPU = torch.device("cpu")
SIZES = [(3, 5, 7), (1, 1, 1), (9, 4, 200)]


@pytest.mark.parametrize("name", CASES)
def test_listed_and_redrawn_shapes_share_a_distribution(name):
    case = CASES[name]
    redrawn = case.redrawn(1)
    assert {side for size in case.sizes + redrawn.sizes for side in size} <= set(SIDES[name])
    assert (len(redrawn.sizes), redrawn.dtype) == (len(case.sizes), case.dtype)
    assert redrawn == case.redrawn(1)
    assert redrawn.sizes not in (case.sizes, case.redrawn(2).sizes)


def test_floor_is_the_longer_of_operations_and_bytes():
    assert ListCase("", "bf16", [(4000, 4000, 23_000)]).floor_us == pytest.approx(1000)
    assert ListCase("", "f64", [(1, 1, 1)] * 1010).floor_us == pytest.approx(0.008)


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
    monkeypatch.setattr(lists, "whole_calls", lambda *_: {"idle": lambda: right_already})
    entries = run_measure("call", ["covey"], operands, None, 1, lambda _: None)
    assert entries["covey"]["absent"] == "wrong"
    assert "us" not in entries["covey"]


def test_peers_get_the_widest_alignment_that_a_case_allows():
    library = PeerLibrary(Path("not-built.so"))
    wide, narrow = Kernel(0, "ampere", "f16", 8, ""), Kernel(1, "ampere", "f16", 1, "")
    library.kernels = [wide, narrow, Kernel(2, "hopper", "f16", 8, "")]
    odd = [(8, 8, 8), (8, 8, 9)]
    assert library.suitable("ampere", "f16", [(3, 8, 16)]) == [wide]
    assert library.suitable("ampere", "f16", odd) == [narrow]
    with pytest.raises(NotImplementedError, match="multiples of 8"):
        library.suitable("hopper", "f16", odd)


@pytest.mark.parametrize("source", ["plan", "table"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_resident_sources_compute_the_case(monkeypatch, source, dtype):
    monkeypatch.setattr(lists, "replayed", lambda call, _: timing.Job(call, CPU))
    operands, _ = operands_and_products(dtype)
    out = operands.new_outputs()
    poison(out)
    (job,) = lists.resident_jobs(source, operands, None, out).values()
    job.run()
    assert operands.fault_in(out) is None


def test_a_plans_host_time_comes_with_its_families():
    entry = lists.time_plan_run(ListCase("twice", "f16", SIZES * 2), CPU, 3)
    assert (len(entry["rounds_us"]), entry["families"]) == (3, 1)


def test_each_measure_on_a_gpu_gets_its_own_variants(monkeypatch):
    monkeypatch.setattr(lists, "Operands", lambda *_: None)
    chosen = ["covey", "shared", "plan", "table", "ampere-copy", "cudnn"]
    measures = CASES["tiny-8"].measures(Settings(torch.device("cuda"), chosen, 1, Path("none.so")))
    assert {name: measure.variants for name, measure in measures.items()} == {
        "call": ["covey", "shared", "ampere-copy"],
        "gpu": ["covey", "plan", "table"],
        "host": ["plan"],
    }


def test_a_plan_that_failed_earlier_is_not_run():
    variants, run = lists.host_measure(CASES["tiny-8"], Settings(CPU, ["plan"], 1, Path()))
    heard = []
    assert run([], announce=heard.append) == {}
    assert list(run(variants, announce=heard.append)) == heard == ["plan"]
