"""Targets, and where they are judged."""

import pytest

from bench.harness.targets import TARGETS, judge
from bench.suites.lists import load_cases

CASES = load_cases()
H100 = "NVIDIA H100 80GB HBM3"


def test_every_case_has_both_targets():
    assert list(TARGETS["call"]) == list(TARGETS["gpu"]) == list(CASES)


def pow2_20(call_us, gpu_us):
    """Its targets are 7x and 14x a call, and 21 and 15 µs on the GPU."""
    measures = {
        "call": {"covey": {"us": call_us}, "torch": {"us": 360}},
        "gpu": {"covey": {"us": gpu_us}},
    }
    return {"name": "pow2-20", "measures": measures}


@pytest.mark.parametrize(
    ("call_us", "gpu_us", "bar_met", "goal_met"),
    [(52, 21.5, False, False), (51, 21, True, False), (22, 14, True, True)],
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


def on_the_gpu(name, **times):
    measures = {"call": {}, "gpu": {source: {"us": us} for source, us in times.items()}}
    verdicts = judge({"name": name, "measures": measures}, H100, redrawn=False)
    return {target: (verdict["bar"], verdict["bar_met"]) for target, verdict in verdicts.items()}


def test_a_plan_has_the_lists_bar_and_a_table_follows_the_plan():
    assert on_the_gpu("pow2-20", covey=22, plan=20, table=30.5) == {
        "gpu": (21, False),
        "gpu plan": (21, True),
        "gpu table": (30, False),
    }
    assert on_the_gpu("pow2-20", table=1) == {}


def test_the_swarms_bar_is_for_the_plan_alone():
    assert on_the_gpu("swarm-4096", covey=40, plan=24) == {"gpu plan": (25, True)}


@pytest.mark.parametrize(("families", "bars"), [(1, [111, 66, 220, 5]), (2, [115.5, 72, 220, 9.5])])
def test_host_bars_grow_with_problems_and_families(families, bars):
    entry = {"us": 9.5, "families": families}
    measures = {"host": {"plan": entry}, "c": dict.fromkeys(["list", "create", "run"], entry)}
    verdicts = judge({"problems": 1000, "measures": measures}, H100, redrawn=True)
    assert list(verdicts) == ["host plan", "c list", "c create", "c run"]
    assert [verdict["bar"] for verdict in verdicts.values()] == pytest.approx(bars)
    assert [verdict["bar_met"] for verdict in verdicts.values()] == [bar >= 9.5 for bar in bars]
