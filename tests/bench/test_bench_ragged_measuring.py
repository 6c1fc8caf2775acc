"""The ragged suite's check and variants, on tiny cases on the CPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

from bench import ragged_operands, ragged_suite, ragged_variants, timing
from bench.ragged_cases import RaggedCase
from bench.ragged_operands import RaggedOperands
from bench.ragged_variants import CALLS, Call

CPU = torch.device("cpu")
LAYER = RaggedCase("layer", "bf16", 64, 24, [5, 0, 130, 9])
FORMS = ["forward", "dx", "dw", "cut-n", "no-cut", "bias", "dw-f32", "dw-k-major"]


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(timing.Job, "time_us", lambda *_: 3000.0)
    return lambda case, *variants: ragged_suite.run_measure(case, variants, CPU, 1, lambda _: None)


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
    monkeypatch.setattr(ragged_operands, "FULL_CHECK_ELEMENTS", 0)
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
    monkeypatch.setattr(ragged_suite, "replayed", lambda call, n: timing.Job(call, CPU, n))
    sets = [RaggedOperands(LAYER, CPU) for _ in range(3)]
    addresses = []

    def recording(operands):
        def run():
            output = CALLS["torch"](operands).run()
            addresses.append(output.data_ptr())
            return output

        return Call("recording", run)

    job, fault = ragged_suite.checked_job(list(map(recording, sets)), sets[0])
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
    assert ragged_variants.variants_of(LAYER.as_form("dx"), ["deepgemm", "torch"]) == ["torch"]

    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    assert measure(LAYER, "deepgemm")["deepgemm"]["absent"] == "missing"
