"""covey's speed targets: a bar that it should reach, and a goal that it is heading for."""

import json
import operator
from pathlib import Path

from bench.harness.results import (
    ATTENTION_MEASURES,
    CPU_MEASURES,
    CaseResult,
    Verdict,
    speedup_over_best_peer,
)

TARGETS = json.loads((Path(__file__).parents[1] / "targets.json").read_text())


def _list_verdicts(case: CaseResult) -> dict[str, Verdict]:
    """The speed-up of a call over the torch loop, and each source's time on the GPU."""
    call, gpu = (
        {name: entry["us"] for name, entry in case["measures"][measure].items() if "us" in entry}
        for measure in ("call", "gpu")
    )

    def against(measure: str, value: float) -> Verdict:
        target = TARGETS[measure][case["name"]]
        return Verdict(unit=target["unit"], bar=target["bar"], goal=target["goal"], value=value)

    verdicts = {}
    if "covey" in call and "torch" in call:
        verdicts["call"] = against("call", call["torch"] / call["covey"])
    if "covey" in gpu and not TARGETS["gpu"][case["name"]].get("plan_only"):
        verdicts["gpu"] = against("gpu", gpu["covey"])
    if "plan" in gpu:
        verdicts["gpu plan"] = against("gpu", gpu["plan"])
    if "plan" in gpu and "table" in gpu:
        bar = TARGETS["table"]["times_plan"] * gpu["plan"] + TARGETS["table"]["plus_us"]
        verdicts["gpu table"] = Verdict(unit="us", bar=bar, value=gpu["table"])
    return verdicts


def _host_verdicts(case: CaseResult) -> dict[str, Verdict]:
    verdicts = {}
    for measure in ("host", "c"):
        for name, target in TARGETS[measure].items():
            entry = case["measures"].get(measure, {}).get(name, {})
            if "us" in entry:
                bar = target["us"] + target["problem_us"] * case["problems"]
                bar += target["second_family_us"] * (entry.get("families", 1) - 1)
                verdicts[f"{measure} {name}"] = Verdict(unit="us", bar=bar, value=entry["us"])
    return verdicts


def _training_verdicts(case: CaseResult) -> dict[str, Verdict]:
    verdicts = {}
    for measure, target in TARGETS["training"].items():
        entries = case["measures"].get(measure, {})
        slow, fast = (entries.get(target[role], {}).get("us") for role in ("slow", "fast"))
        if slow and fast:
            verdicts[measure] = Verdict(unit="x", bar=target["bar"], value=slow / fast)
    return verdicts


def _ragged_verdicts(case: CaseResult) -> dict[str, Verdict]:
    """The speed-up over torch, where the case has a bar; the host's time; and scratch memory."""
    verdicts = {}
    entries = case["measures"].get("ragged", {})
    ours, torch_us = entries.get("covey", {}), entries.get("torch", {}).get("us")
    if "us" in ours and torch_us and (target := TARGETS["ragged"].get(case["name"])):
        speedup = torch_us / ours["us"]
        verdicts["ragged"] = Verdict(
            unit="x", bar=target["bar"], goal=target["goal"], value=speedup
        )
    limits = TARGETS["ragged_call"]
    if "scratch_bytes" in ours:
        megabytes = ours["scratch_bytes"] / 1e6
        verdicts["scratch"] = Verdict(unit="MB", bar=limits["scratch_mb"], value=megabytes)
    if host_us := case["measures"].get("ragged-host", {}).get("covey", {}).get("us"):
        verdicts["ragged-host"] = Verdict(unit="us", bar=limits["host_us"], value=host_us)
    return verdicts


def _attention_verdicts(case: CaseResult, measure: str) -> dict[str, Verdict]:
    """The packed call's time or speed-up over torch, the list's time, and scratch memory."""
    verdicts = {}
    entries = case["measures"][measure]
    ours = [entries.get(name, {}) for name in ("covey", "covey-list")]
    sizes = [entry["scratch_bytes"] for entry in ours if "scratch_bytes" in entry]
    if sizes and measure == "attention":
        bar = TARGETS["attention_call"]["scratch_mb"]
        verdicts["scratch"] = Verdict(unit="MB", bar=bar, value=max(sizes) / 1e6)

    packed_us, list_us = (entry.get("us") for entry in ours)
    target = TARGETS["attention"].get(case["name"], {})
    if target.get("unit") == "us":
        bar_us = target["bar"]
        if packed_us:
            verdicts[measure] = Verdict(unit="us", bar=bar_us, goal=target["goal"], value=packed_us)
    elif target and (torch_us := entries.get("torch", {}).get("us")):
        bar_us = torch_us / target["bar"]
        if packed_us:
            verdicts[measure] = Verdict(unit="x", bar=target["bar"], value=torch_us / packed_us)
    else:
        return verdicts
    if list_us:
        rule = TARGETS["attention_list"]
        host_us = rule["us"] + rule["sequence_us"] * case["problems"]
        bar = max(rule["times_packed"] * bar_us, host_us)
        verdicts[f"{measure} covey-list"] = Verdict(unit="us", bar=bar, value=list_us)
    return verdicts


def _experts_verdicts(case: CaseResult) -> dict[str, Verdict]:
    """The speed-up over transformers, and covey's share of its peak memory in training."""
    verdicts = {}
    entries = case["measures"].get("experts", {})
    ours, theirs = (entries.get(name, {}) for name in ("covey", "transformers"))
    if "us" in ours and "us" in theirs:
        target, speedup = TARGETS["experts"][case["name"]], theirs["us"] / ours["us"]
        verdicts["experts"] = Verdict(
            unit="x", bar=target["bar"], goal=target["goal"], value=speedup
        )
    if "peak_bytes" in ours and "peak_bytes" in theirs:
        bar, share = TARGETS["experts_memory"]["bar"], ours["peak_bytes"] / theirs["peak_bytes"]
        verdicts["peak"] = Verdict(unit="share", bar=bar, value=share)
    return verdicts


def _cpu_verdicts(case: CaseResult, measure: str) -> dict[str, Verdict]:
    """The speed-ups over MKL's batched call and over the fastest peer."""
    entries = case["measures"][measure]
    rivals = {"mkl": {name: entries.get(name, {}) for name in ("covey", "mkl")}, "best": entries}
    verdicts = {}
    for rival, target in TARGETS[measure][case["name"]].items():
        if speedup := speedup_over_best_peer(rivals[rival]):
            verdict = Verdict(unit="x", bar=target["bar"], value=speedup)
            if "goal" in target:
                verdict["goal"] = target["goal"]
            verdicts[f"{measure} {rival}"] = verdict
    return verdicts


def judge(case: CaseResult, device: str, *, redrawn: bool) -> dict[str, Verdict]:
    """Compares covey's times with its targets, wherever the case has the times that one needs."""
    verdicts = (_list_verdicts(case) if "gpu" in case["measures"] else {}) | _host_verdicts(case)
    verdicts |= _training_verdicts(case) | _ragged_verdicts(case) | _experts_verdicts(case)
    for_listed_work = ["gpu", "gpu plan"]
    for measure in ATTENTION_MEASURES.keys() & case["measures"]:
        verdicts |= _attention_verdicts(case, measure)
        if TARGETS["attention"].get(case["name"], {}).get("unit") == "us":
            for_listed_work += [measure, f"{measure} covey-list"]
    on_cpu = [measure for measure in case["measures"] if measure in CPU_MEASURES]
    for measure in on_cpu:
        verdicts |= _cpu_verdicts(case, measure)
    for name, verdict in verdicts.items():
        # A GPU's targets are an H100's, and a time holds only for the listed amount of work.
        if not (on_cpu or "H100" in device) or (redrawn and name in for_listed_work):
            continue
        reaches = operator.ge if verdict["unit"] == "x" else operator.le
        verdict["bar_met"] = reaches(verdict["value"], verdict["bar"])
        if "goal" in verdict:
            verdict["goal_met"] = reaches(verdict["value"], verdict["goal"])
    return verdicts
