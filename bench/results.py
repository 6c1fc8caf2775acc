"""The shape of results.json, and the names that it uses."""

from typing import NotRequired, TypedDict

MEASURES = {"call": "Time per call from Python", "gpu": "Time on the GPU"}
VARIANTS = {
    "covey": "covey",
    "torch": "torch.mm loop",
    "cublas": "cuBLAS",
    "ampere-copy": "CUTLASS Ampere, copy",
    "ampere": "CUTLASS Ampere",
    "hopper": "CUTLASS Hopper",
}
# Under this floor a launch costs more than the work, so the distance from it says nothing.
LAUNCH_BOUND_US = 1.0


class Entry(TypedDict, total=False):
    """One variant under one measure: either its times, or why it has none."""

    us: float
    rounds_us: list[float]
    kernel: str
    absent: str  # "missing", "refused", "wrong" or "failed"
    reason: str


class Verdict(TypedDict):
    unit: str  # "x" for a speed-up over torch, "us" for a time
    bar: float
    goal: float
    value: float
    bar_met: NotRequired[bool]
    goal_met: NotRequired[bool]


class CaseResult(TypedDict):
    name: str
    dtype: str
    floor_us: float | None
    measures: dict[str, dict[str, Entry]]
    targets: dict[str, Verdict]


class Environment(TypedDict):
    device: str
    versions: dict[str, str]


class Results(TypedDict):
    environment: Environment
    method: dict[str, float | str | None]
    cases: list[CaseResult]


def speedup_over_best_peer(entries: dict[str, Entry]) -> float | None:
    times = {variant: entry["us"] for variant, entry in entries.items() if "us" in entry}
    covey_us = times.pop("covey", None)
    return min(times.values()) / covey_us if covey_us and times else None


def variants_under(results: Results, measure: str) -> list[str]:
    seen = {variant for case in results["cases"] for variant in case["measures"].get(measure, {})}
    return [variant for variant in VARIANTS if variant in seen]
