"""The attention suite's check and variants, on small cases on the CPU."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bench import attention_operands, attention_suite, timing
from bench.attention_cases import AttentionCase, load_cases
from bench.attention_operands import AttentionOperands
from bench.attention_variants import FORWARD_CALLS, Call, call_of, variants_of

CPU = torch.device("cpu")
FULL = AttentionCase("full", "bf16", 4, 2, 16, [5, 1, 70, 9], [5, 30, 70, 4])
CAUSAL = replace(FULL, name="causal", causal=True)
WINDOW = replace(CAUSAL, name="window", window=8)
CASES = [FULL, CAUSAL, WINDOW, replace(CAUSAL, name="f32", dtype="f32")]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(timing.Job, "time_us", lambda *_: 3000.0)

    def outcomes(case, *variants):
        entries = attention_suite.run_measure(case, variants, CPU, 1, lambda _: None)
        return [entry.get("us") or entry["absent"] for entry in entries.values()]

    return outcomes


def torch_result(case):
    call = call_of("torch", AttentionOperands(case, CPU))
    return call.pack(call.run())


@each_case
def test_both_forms_of_covey_and_torch_pass(measure, case):
    assert measure(case, "covey", "covey-list", "torch") == [3000] * 3


@each_case
def test_both_modes_of_covey_and_torch_pass_backward(measure, case):
    assert measure(case.as_backward(), "covey", "covey-deterministic", "torch") == [3000] * 3


def test_check_names_one_wrong_element():
    out = torch_result(CAUSAL)
    out[6 + 40, 3, 7] += 0.125
    fault = AttentionOperands(CAUSAL, CPU).fault_in(out)
    assert fault.startswith("out of sequence 2 (70 queries, 70 keys): 1 of ")
    assert "the first is [40, 3, 7]" in fault


@pytest.mark.parametrize(("at", "name"), list(enumerate(["dQ", "dK", "dV"])))
def test_check_notices_a_gradient_that_is_a_tenth_off(at, name):
    gradients = list(torch_result(CAUSAL.as_backward()))
    gradients[at] *= 1.1
    assert AttentionOperands(CAUSAL.as_backward(), CPU).fault_in(gradients).startswith(f"{name} of")


def test_check_notices_a_window_that_is_one_key_off():
    assert "are wrong" in AttentionOperands(WINDOW, CPU).fault_in(
        torch_result(replace(WINDOW, window=9))
    )


def test_check_notices_a_few_missing_keys_of_a_long_sequence():
    operands = AttentionOperands(AttentionCase("", "bf16", 4, 1, 64, [1], [8192]), CPU)

    def over(keys):
        scores = operands.q.float() @ operands.k[:keys, 0].float().T / 8
        return (scores.softmax(-1).bfloat16().float() @ operands.v[:keys, 0].float()).bfloat16()

    assert operands.fault_in(over(8192)) is None
    assert "are wrong" in operands.fault_in(over(8192 - 16))


def test_a_sample_holds_the_last_row_and_misses_no_unwritten_element(monkeypatch):
    monkeypatch.setattr(attention_operands, "SAMPLE_ROWS", 10)
    operands, out = AttentionOperands(FULL, CPU), torch_result(FULL)
    assert operands.fault_in(out) is None
    out[6 + 68, 1, 0] = torch.nan
    assert operands.fault_in(out).endswith("outside the sample, first at token 74, head 1")
    out[6 + 69] += 1
    assert "the first is [69, " in operands.fault_in(out)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_variant_that_leaves_its_output_unwritten_is_not_timed(measure, monkeypatch, as_list):
    right = torch_result(FULL)
    idle = Call("", lambda: [right], torch.cat) if as_list else Call("", lambda: right)
    monkeypatch.setitem(FORWARD_CALLS, "covey", lambda _: idle)
    assert measure(FULL, "covey") == ["wrong"]


def test_members_have_allocations_of_their_own():
    members = [x for side in AttentionOperands(FULL, CPU).members() for x in side]
    assert len({x.untyped_storage().data_ptr() for x in members}) == 12


def test_cudnn_gets_equal_lengths_and_lists_go_forward_only():
    cases = load_cases().values()
    with_cudnn = [case.name for case in cases if variants_of(case, ["cudnn"])]
    assert with_cudnn == ["long-8k", "long-8k:d64-full", "decode-32k:gpu", "long-8k:bwd"]
    assert all(bool(variants_of(case, ["covey-list"])) != case.backward for case in cases)


def test_the_deterministic_variant_goes_backward_only():
    for case in load_cases().values():
        assert bool(variants_of(case, ["covey-deterministic"])) == case.backward
    assert call_of("covey-deterministic", AttentionOperands(FULL, CPU)).run.keywords[
        "deterministic"
    ]


def test_flash3_gets_the_longest_lengths_and_the_window(measure, monkeypatch):
    def stand_in(q, k, v, cu_q, cu_k, longest_q, longest_k, *, causal, window_size):
        assert (cu_q.tolist(), cu_k.tolist()) == ([0, 5, 6, 76, 85], [0, 5, 35, 105, 109])
        assert (k.shape[1], longest_q, longest_k, causal, window_size) == (2, 70, 70, True, (7, 0))
        return torch_result(WINDOW)

    module = SimpleNamespace(flash_attn_varlen_func=stand_in)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", module)
    assert measure(WINDOW, "flash3") == [3000]
    assert measure(WINDOW.at_dim(68), "flash3") == ["refused"]
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    assert measure(WINDOW, "flash3") == ["missing"]
