"""The attention cases: their draws, floors, targets and tables."""

import statistics
from dataclasses import replace

import pytest
import torch

from bench import tables, targets
from bench.attention_cases import DRAWS, AttentionCase, load_cases
from bench.attention_reference import seen_keys

LISTED, REDRAWN = load_cases(), load_cases(seed=1)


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
