"""The ragged cases: their draws, floors, targets and tables."""

import itertools

import pytest

from bench import tables, targets
from bench.ragged_cases import ROUTINGS, RaggedCase, load_cases

LISTED, REDRAWN = load_cases(), load_cases(seed=1)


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
    assert "| 20.0 | 30.0 | 25.0 | 1.50x | 1.25x | 10.0 | 2.00x | 1.4x met | 1.8x missed |" in text
    assert "| qwen3-up:no-cut | 50.0 | 40.0 | 0.80x | 10.0 | 5.00x | torch.bmm |" in text
    assert "| host time from Python (µs) | 9.00 | - | 12 met |" in text
    assert "worst case (MB) | 40.0 | 2.00 | 32 missed |" in text
    assert text.endswith("- torch (failed): it hung (lora-expand)")
