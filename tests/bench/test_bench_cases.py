"""Workloads, floors and targets."""

import pytest

from bench.list_cases import SIDES, ListCase, load_cases
from bench.targets import TARGETS, judge

CASES = load_cases()
H100 = "NVIDIA H100 80GB HBM3"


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


def test_every_case_has_both_targets():
    assert list(TARGETS["call"]) == list(TARGETS["gpu"]) == list(CASES)


def pow2_20(call_us, gpu_us):
    """Its targets are 9x and 16x a call, and 21 and 15 µs on the GPU."""
    measures = {
        "call": {"covey": {"us": call_us}, "torch": {"us": 360}},
        "gpu": {"covey": {"us": gpu_us}},
    }
    return {"name": "pow2-20", "measures": measures}


@pytest.mark.parametrize(
    ("call_us", "gpu_us", "bar_met", "goal_met"),
    [(41, 21.5, False, False), (40, 21, True, False), (22, 14, True, True)],
)
def test_speedups_must_reach_their_target_and_times_stay_under(call_us, gpu_us, bar_met, goal_met):
    verdicts = judge(pow2_20(call_us, gpu_us), H100, redrawn=False)
    assert [(v["bar_met"], v["goal_met"]) for v in verdicts.values()] == [(bar_met, goal_met)] * 2


def test_targets_are_judged_only_where_they_apply():
    def judged(device, redrawn):
        verdicts = judge(pow2_20(10, 10), device, redrawn=redrawn)
        return [measure for measure, verdict in verdicts.items() if "bar_met" in verdict]

    assert judged("NVIDIA H200", redrawn=False) == []
    assert judged(H100, redrawn=True) == ["call"]
