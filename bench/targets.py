"""covey's speed targets: a bar that it should reach, and a goal that it is heading for."""

import json
from pathlib import Path

from bench.results import CaseResult, Verdict

TARGETS = json.loads(Path(__file__).with_name("targets.json").read_text())


def judge(case: CaseResult, device: str, *, redrawn: bool) -> dict[str, Verdict]:
    """Compares covey's times with its targets, for each measure that has the times it needs."""
    verdicts = {}
    for measure, entries in case["measures"].items():
        target = TARGETS[measure][case["name"]]
        is_speedup = target["unit"] == "x"
        covey_us = entries.get("covey", {}).get("us")
        torch_us = entries.get("torch", {}).get("us")
        value = covey_us
        if is_speedup:
            value = torch_us / covey_us if torch_us and covey_us else None
        if value is None:
            continue
        verdict = Verdict(unit=target["unit"], bar=target["bar"], goal=target["goal"], value=value)
        # The targets are an H100's, and a target time holds only for the listed amount of work.
        if "H100" in device and (is_speedup or not redrawn):
            verdict["bar_met"] = value >= target["bar"] if is_speedup else value <= target["bar"]
            verdict["goal_met"] = value >= target["goal"] if is_speedup else value <= target["goal"]
        verdicts[measure] = verdict
    return verdicts
