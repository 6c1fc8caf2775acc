"""The host time of plan.run() from Python."""

import functools

import torch
from torch import Tensor

import covey
from bench.list_cases import ListCase
from bench.list_operands import DTYPES
from bench.results import Entry, family_count, timed_entry
from bench.timing import host_times_us


def time_plan_run(case: ListCase, device: torch.device, bursts: int) -> Entry:
    """Inputs of one shape are one tensor, which makes a long list quick to set up."""

    @functools.cache
    def ones(rows: int, columns: int) -> Tensor:
        return torch.ones(rows, columns, dtype=DTYPES[case.dtype], device=device)

    a = [ones(m, k) for m, _, k in case.sizes]
    b = [ones(k, n) for _, n, k in case.sizes]
    plan = covey.plan(a, b)
    entry = timed_entry(host_times_us(plan.run, device, bursts))
    entry["families"] = family_count(plan.explain())
    return entry
