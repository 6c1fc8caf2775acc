"""The ragged suite: its draws, floors, targets, tables, check and variants."""

import itertools
import sys
from types import SimpleNamespace

import pytest
import torch

from bench.harness import tables, targets, timing
from bench.suites import ragged
from bench.suites.ragged import CALLS, ROUTINGS, Call, RaggedCase, RaggedOperands, load_cases

LISTED, REDRAWN = load_cases(), load_cases(seed=1)
CPU = torch.device("cpu")
LAYER = RaggedCase("layer", "bf16", 64, 24, [5, 0, 130, 9])
FORMS = ["forward", "dx", "dw", "cut-n", "no-cut", "bias", "dw-f32", "dw-k-major"]


@pytest.mark.parametrize("name", ROUTINGS)
def test_a_redraw_has_the_listed_total_and_spread(name):
    listed, redrawn = LISTED[name].rows, REDRAWN[name].rows
    assert redrawn != listed
    assert sum(redrawn) == sum(listed)
    assert max(redrawn) <= ROUTINGS[name].tokens
    moved = sum(abs(a - b) for a, b in zip(sorted(listed), sorted(redrawn), strict=True))
    assert moved <= (0.06 if sum(listed) > 1000 else 0.2) * sum(listed)


def test_a_seed_repeats_and_reaches_every_case_with_uneven_groups():
    assert REDRAWN["lora-shrink"].rows == ROUTINGS["lora-shrink"].draw(1)
    assert [name for name in LISTED if LISTED[name] == REDRAWN[name]] == ["qwen3-up:no-cut"]


def test_cuts_along_a_contiguous_side_are_aligned():
    for name in ("qwen3-up:cut-n", "qwen3-up:dw-k-major"):
        assert {end % 8 for end in itertools.accumulate(LISTED[name].rows)} == {0}
        assert sum(LISTED[name].rows) == sum(LISTED["qwen3-up"].rows)


def test_idle_groups_cost_bytes_only_where_their_gradient_is_written():
    layer = RaggedCase("", "bf16", 10, 100, [3, 0, 0, 2])
    touched = [layer.as_form(form).touched_bytes for form in ("dx", "dw", "dw-f32")]
    assert touched == [1100 + 4000, 1100 + 8000, 1100 + 16_000]
    assert LISTED["qwen3-token"].floor_us == pytest.approx(16.6, abs=0.05)
    assert LISTED["mixtral-up:dw"].floor_us == pytest.approx(2614, abs=0.5)


def test_every_listed_layer_and_gradient_has_a_target():
    assert list(targets.TARGETS["ragged"]) == list(LISTED)[:20]
    assert [name for name, case in LISTED.items() if case.in_graph] == [
        *list(ROUTINGS)[5:],
        "lora-decode",
    ]


def test_tables_give_speedups_costs_and_verdicts():
    def timed(name, covey, torch, **others):
        entries = {"covey": covey, "torch": torch, **others}
        return {"name": name, "floor_us": 10.0, "measures": {"ragged": entries}}

    cases = [
        timed(
            "lora-shrink",
            {"us": 20, "scratch_bytes": 0},
            {"us": 30, "scratch_bytes": 2e6},
            deepgemm={"us": 25},
        ),
        timed(
            "qwen3-up:no-cut", {"us": 50, "scratch_bytes": 40e6}, {"us": 40, "kernel": "torch.bmm"}
        ),
        timed("lora-expand", {"us": 20}, {"absent": "failed", "reason": "it hung"}),
        {"name": "ragged-host", "measures": {"ragged-host": {"covey": {"us": 9}}}},
    ]
    for case in cases:
        case["targets"] = targets.judge(case, "H100", redrawn=True)
    run = {"environment": {"device": "H100", "versions": {}}, "method": {"seed": 1}, "cases": []}
    text = " ".join(tables.markdown(run | {"ragged_cases": cases}).split())
    assert "| 20.0 | 30.0 | 25.0 | 1.50x | 1.25x | 10.0 | 2.00x | 1.4x met | 2.1x missed |" in text
    assert "| qwen3-up:no-cut | 50.0 | 40.0 | 0.80x | 10.0 | 5.00x | torch.bmm |" in text
    assert "| host time from Python (µs) | 9.00 | - | 12 met |" in text
    assert "worst case (MB) | 40.0 | 2.00 | 32 missed |" in text
    assert text.endswith("- torch (failed): it hung (lora-expand)")


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(timing.Job, "time_us", lambda *_: 3000.0)
    return lambda case, *variants: ragged.run_measure(case, variants, CPU, 1, lambda _: None)


@pytest.mark.parametrize("form", FORMS)
def test_covey_and_torch_pass_every_form(measure, form):
    entries = measure(LAYER.as_form(form), "covey", "torch")
    outcomes = [entry.get("us") or entry["absent"] for entry in entries.values()]
    assert outcomes == [3000, "refused" if form == "dw-f32" else 3000], entries


@pytest.mark.parametrize("form", FORMS)
def test_check_names_one_wrong_element(form):
    operands = RaggedOperands(LAYER.as_form(form), CPU)
    result = CALLS["covey"](operands).run()
    list(operands.groups(result))[2][2][3, 4] += 2
    fault = operands.fault_in(result, rounds_partial_sums=True)
    assert fault.startswith("group 2 ")
    assert "): 1 of " in fault
    assert "the first is [3, 4]" in fault


def test_a_sample_finds_wrong_columns_and_any_unwritten_element(monkeypatch):
    monkeypatch.setattr(ragged, "FULL_CHECK_ELEMENTS", 0)
    operands = RaggedOperands(LAYER, CPU)
    result = CALLS["torch"](operands).run()
    assert operands.fault_in(result) is None
    result[6, 1] = torch.nan
    assert "outside the sample" in operands.fault_in(result)
    result[6, 8:16] += 2
    assert "the first is [1, 14]" in operands.fault_in(result)


def test_check_notices_a_few_missing_rows_of_a_long_sum():
    operands = RaggedOperands(RaggedCase("", "f32", 8, 8, [100_000], "dw"), CPU)
    assert operands.fault_in((operands.a @ operands.b)[None]) is None
    assert "are wrong" in operands.fault_in((operands.a[:, 64:] @ operands.b[64:])[None])


def test_a_variant_that_leaves_its_output_unwritten_is_not_timed(measure, monkeypatch):
    def idle(operands):
        right_already = CALLS["torch"](operands).run()
        return Call("idle", lambda: right_already)

    monkeypatch.setitem(CALLS, "covey", idle)
    entry = measure(LAYER, "covey")["covey"]
    assert (entry["absent"], entry.get("us")) == ("wrong", None)


def test_a_rotation_keeps_its_outputs_apart_and_counts_every_call(monkeypatch):
    monkeypatch.setattr(ragged, "replayed", lambda call, n: timing.Job(call, CPU, n))
    sets = [RaggedOperands(LAYER, CPU) for _ in range(3)]
    addresses = []

    def recording(operands):
        def run():
            output = CALLS["torch"](operands).run()
            addresses.append(output.data_ptr())
            return output

        return Call("recording", run)

    job, fault = ragged.checked_job(list(map(recording, sets)), sets[0])
    assert (fault, job.calls_per_run, len(set(addresses[-3:]))) == (None, 21, 3)


def test_deepgemm_gets_padded_groups(measure, monkeypatch):
    def stand_in(a, b, d, layout):
        assert layout[::128].tolist() == [0, 2, 2, 3]
        assert b.is_contiguous()
        for start in range(0, len(a), 128):
            d[start : start + 128] = a[start : start + 128] @ b[layout[start]].T

    module = SimpleNamespace(m_grouped_bf16_gemm_nt_contiguous=stand_in)
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    assert measure(LAYER, "deepgemm")["deepgemm"].get("us") == 3000
    assert (
        measure(RaggedCase("", "bf16", 16, 8, [1]), "deepgemm")["deepgemm"]["absent"] == "refused"
    )
    assert ragged.variants_of(LAYER.as_form("dx"), ["deepgemm", "torch"]) == ["torch"]

    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    assert measure(LAYER, "deepgemm")["deepgemm"]["absent"] == "missing"
