"""Checks, then times, each variant on one attention case."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.attention_cases import AttentionCase
from bench.attention_operands import AttentionOperands
from bench.attention_variants import Call, call_of
from bench.list_operands import poison
from bench.peer_library import MissingPeerError
from bench.results import Entry, timed_entry
from bench.timing import HEAVY_FLOOR_US, Job, replayed, scratch_bytes, take_turns

# Enough to hide the graph's launch.
CALLS_PER_GRAPH = 20


def checked_job(call: Call, operands: AttentionOperands) -> tuple[Job, str | None]:
    """The job to time, and any fault in its result."""
    latest: list[Any] = []

    def run_and_keep() -> None:
        latest.clear()
        latest.append(call.run())

    job = Job(call.run, operands.q.device)
    checked_run: Callable[[], object] = run_and_keep
    if operands.case.in_graph and operands.q.is_cuda:
        job = replayed(run_and_keep, CALLS_PER_GRAPH)
        checked_run = job.run
    # Twice, because the first run may grow the pool and so change which block comes next.
    for _ in range(2):
        checked_run()
        poison(latest if isinstance(latest[0], Tensor) else latest[0])
    checked_run()
    return job, operands.fault_in(call.pack(latest[0]))


def run_measure(
    case: AttentionCase,
    variants: list[str],
    device: torch.device,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that is missing, refuses the case or gets it wrong is reported and not timed."""
    operands = AttentionOperands(case, device)
    entries: dict[str, Entry] = {}
    jobs = {}
    for variant in variants:
        announce(variant)
        try:
            call = call_of(variant, operands)
            job, fault = checked_job(call, operands)
        except (MissingPeerError, NotImplementedError) as error:
            absent = "missing" if isinstance(error, MissingPeerError) else "refused"
            entries[variant] = {"absent": absent, "reason": str(error)}
            continue
        entry = entries[variant] = Entry(kernel=call.name)
        if fault:
            entry |= {"absent": "wrong", "reason": fault}
            continue
        if device.type == "cuda":
            entry["scratch_bytes"] = scratch_bytes(call.run)
        jobs[variant] = job

    if case.floor_us > HEAVY_FLOOR_US:
        rounds = math.ceil(rounds / 2)  # Here one call often outlasts a heavy case's short turn.
    times = take_turns(jobs, rounds, case.floor_us, announce)
    return entries | {variant: entries[variant] | timed_entry(times[variant]) for variant in jobs}
