"""Checks, then times, each variant on one ragged case."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from bench.peer_library import MissingPeerError
from bench.ragged_cases import RaggedCase
from bench.ragged_operands import RaggedOperands
from bench.ragged_variants import CALLS, Call
from bench.results import Entry, timed_entry
from bench.timing import BURSTS_PER_ROUND, Job, host_times_us, replayed, scratch_bytes, take_turns

# L2 does not always evict its oldest line, so a rotation touches several times its size.
L2_FILLS_PER_ROTATION = 4
# Enough to hide the graph's launch.
LEAST_CALLS_PER_GRAPH = 20


def operand_sets(case: RaggedCase, device: torch.device) -> list[RaggedOperands]:
    """One set; or for a graph, so many that each has left L2 before its next turn."""
    count = 1
    if case.in_graph and device.type == "cuda":
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        count = max(2, math.ceil(L2_FILLS_PER_ROTATION * l2_bytes / case.touched_bytes))
    torch.manual_seed(0)
    return [RaggedOperands(case, device) for _ in range(count)]


def checked_job(calls: list[Call], first: RaggedOperands) -> tuple[Job, str | None]:
    """A job of one call on each operand set, and any fault in its result for the first set."""
    outputs: list[Tensor] = []

    def rotate() -> None:
        # Outputs live for a whole rotation, or all calls would write one block that stays in L2.
        outputs.clear()
        outputs.extend(call.run() for call in calls)

    job = Job(rotate, first.a.device)
    if len(calls) > 1:
        rotations = math.ceil(LEAST_CALLS_PER_GRAPH / len(calls))
        job = replace(replayed(rotate, rotations), calls_per_run=rotations * len(calls))
    # Twice, because the first run may grow the pool and so change which block comes next.
    for _ in range(2):
        job.run()
        first.reset(outputs[0])
    job.run()
    result = calls[0].unpad(outputs[0])
    return job, first.fault_in(result, rounds_partial_sums=calls[0].rounds_partial_sums)


def run_measure(
    case: RaggedCase,
    variants: list[str],
    device: torch.device,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that is missing, refuses the case or gets it wrong is reported and not timed."""
    sets = operand_sets(case, device)
    entries: dict[str, Entry] = {}
    jobs = {}
    for variant in variants:
        announce(variant)
        try:
            calls = [CALLS[variant](operands) for operands in sets]
        except (MissingPeerError, NotImplementedError) as error:
            absent = "missing" if isinstance(error, MissingPeerError) else "refused"
            entries[variant] = {"absent": absent, "reason": str(error)}
            continue
        entry = entries[variant] = Entry(kernel=calls[0].name)
        job, fault = checked_job(calls, sets[0])
        if fault:
            entry |= {"absent": "wrong", "reason": fault}
            continue
        if device.type == "cuda":
            entry["scratch_bytes"] = scratch_bytes(calls[0].run)
        if case.measure == "ragged-host":
            entry |= timed_entry(host_times_us(calls[0].run, device, rounds * BURSTS_PER_ROUND))
        else:
            jobs[variant] = job

    times = take_turns(jobs, rounds, case.floor_us, announce, short=not case.in_graph)
    return entries | {variant: entries[variant] | timed_entry(times[variant]) for variant in jobs}
