"""The attention suite: its draws, floors, targets, tables, check and variants."""

import statistics
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bench.harness import tables, targets, timing
from bench.suites import attention
from bench.suites.attention import (
    DRAWS,
    FORWARD_CALLS,
    AttentionCase,
    AttentionOperands,
    Call,
    call_of,
    load_cases,
    seen_keys,
    variants_of,
)

LISTED, REDRAWN = load_cases(), load_cases(seed=1)
CPU = torch.device("cpu")
FULL = AttentionCase("full", "bf16", 4, 2, 16, [5, 1, 70, 9], [5, 30, 70, 4])
CAUSAL = replace(FULL, name="causal", causal=True)
WINDOW = replace(CAUSAL, name="window", window=8)
CASES = [FULL, CAUSAL, WINDOW, replace(CAUSAL, name="f32", dtype="f32")]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.mark.parametrize("name", DRAWS)
def test_redraws_are_like_the_listed_lengths(name):
    listed = LISTED[name].k_lengths
    drawn = [length for seed in range(20) for length in load_cases(seed)[name].k_lengths]
    assert min(drawn) <= min(listed) <= max(listed) <= max(drawn) <= 1.05 * max(listed)
    assert statistics.mean(drawn) == pytest.approx(statistics.mean(listed), rel=0.15)


def test_a_seed_repeats_and_keeps_each_kind_of_batch():
    assert load_cases(seed=1) == REDRAWN
    unchanged = {name.partition(":")[0] for name in LISTED if LISTED[name] == REDRAWN[name]}
    assert unchanged == {"long-8k", "decode-32k"}
    assert REDRAWN["decode-64"].q_lengths == [1] * 64
    assert REDRAWN["packed-32k:d80:bwd"].q_lengths == REDRAWN["packed-32k"].k_lengths
    assert sum(REDRAWN["packed-32k"].q_lengths) == 32_768


@pytest.mark.parametrize("window", [None, 1, 3, 100])
def test_the_floor_counts_the_scores_that_the_mask_leaves(window):
    case = AttentionCase("", "bf16", 1, 1, 8, [2, 5, 7, 0], [5, 2, 7, 3], True, window)
    lengths = zip(case.q_lengths, case.k_lengths, strict=True)
    masks = [seen_keys(case, torch.arange(queries), queries, keys) for queries, keys in lengths]
    assert case.seen_pairs == sum(mask.sum() for mask in masks)
    assert replace(case, causal=False).seen_pairs == 69


def test_floors_of_the_listed_cases():
    floors = {"bert-256": 125, "packed-32k": 1431, "decode-64": 367}
    floors |= {"bert-256:bwd": 251, "long-8k:bwd": 3735}
    assert {name: LISTED[name].floor_us for name in floors} == pytest.approx(floors, abs=1)


def test_which_cases_have_targets():
    assert set(targets.TARGETS["attention"]) < set(LISTED)
    assert [name for name in LISTED if name not in targets.TARGETS["attention"]] == [
        "long-8k:d64-full",
        "decode-32k:gpu",
        "packed-32k:window",
        "bert-256:f32",
        "bert-256:d68",
    ]


def timed(name, covey, as_list, torch, *, redrawn=False):
    case = LISTED[name]
    entries = {"covey": covey, "covey-list": as_list, "torch": torch}
    result = {"name": name, "problems": len(case.q_lengths), "floor_us": 10.0}
    result["measures"] = {case.measure: entries}
    return result | {"targets": targets.judge(result, "H100", redrawn=redrawn)}


def test_tables_give_both_forms_memory_and_verdicts():
    refused = {"absent": "refused", "reason": "no memory"}
    cases = [
        timed("tiny-16", {"us": 15, "scratch_bytes": 0}, {"us": 45}, {"us": 60}),
        timed("long-8k", {"us": 1800}, {"us": 1830, "scratch_bytes": 70e6}, {"us": 3600}),
        timed("packed-32k:d80", {"us": 1000}, {"us": 1100}, {"us": 800, "scratch_bytes": 4e6}),
        timed("bert-256:f32", {"us": 50}, {"us": 60}, {"us": 100, "kernel": "a loop"}),
        timed("tiny-16:bwd", refused, {}, {"us": 238, "scratch_bytes": 9e6}),
    ]
    run = {"environment": {"device": "H100", "versions": {}}, "method": {"seed": None}, "cases": []}
    text = " ".join(tables.markdown(run | {"attention_cases": cases}).split())
    assert "| 15.0 | 45.0 (44 missed) | 60.0 | 4.00x | 10.0 | 1.50x | 20 met | 10 missed |" in text
    assert "| 1800 | 1830 (1838 met) | 3600 | 2.00x | 10.0 | 180x | 1750 missed |" in text
    assert "| 1000 | 1100 (1050 missed) | 800 | 0.80x | 10.0 | 100x | 0.8x met | - |" in text
    assert "| bert-256:f32 | 50.0 | 60.0 | 100 | 2.00x | 10.0 | 5.00x | a loop |" in text
    assert "| tiny-16:bwd | refused | 238 |" in text
    assert "| forward | 0.00 | 70.0 | 4.00 | 64 missed | | backward | - | - | 9.00 | - |" in text
    assert text.endswith("- covey (refused): no memory (tiny-16:bwd)")


@pytest.mark.parametrize(("name", "marked"), [("packed-32k", False), ("packed-32k:d96", True)])
def test_another_draw_is_marked_only_against_torch(name, marked):
    verdicts = timed(name, {"us": 1}, {"us": 1}, {"us": 1}, redrawn=True)["targets"]
    assert ["bar_met" in verdict for verdict in verdicts.values()] == [marked] * 2


@pytest.fixture
def measure(monkeypatch):
    monkeypatch.setattr(timing.Job, "time_us", lambda *_: 3000.0)

    def outcomes(case, *variants):
        entries = attention.run_measure(case, variants, CPU, 1, lambda _: None)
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
    monkeypatch.setattr(attention, "SAMPLE_ROWS", 10)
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
