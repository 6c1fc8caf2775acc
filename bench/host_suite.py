"""The host time of plan.run() from Python."""

import torch

import covey
from bench.list_cases import ListCase
from bench.list_operands import DTYPES
from bench.results import Entry, family_count, timed_entry
from bench.timing import host_times_us


def time_plan_run(case: ListCase, device: torch.device, bursts: int) -> Entry:
    """Each input is a tensor of its own, since a run looks at each."""
    a = [torch.ones(m, k, dtype=DTYPES[case.dtype], device=device) for m, _, k in case.sizes]
    b = [torch.ones(k, n, dtype=DTYPES[case.dtype], device=device) for _, n, k in case.sizes]
    plan = covey.plan(a, b)
    entry = timed_entry(host_times_us(plan.run, device, bursts))
    entry["families"] = family_count(plan.explain())
    return entry
