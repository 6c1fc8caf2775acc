"""Checks, then times, each variant on one list case."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from bench import list_variants
from bench.list_operands import Operands, poison
from bench.peer_library import MissingPeerError, PeerLibrary
from bench.results import Entry, timed_entry
from bench.timing import Job, take_turns


def _fastest(jobs: dict[str, Job]) -> str:
    if len(jobs) == 1:
        return next(iter(jobs))
    return min(jobs, key=lambda name: jobs[name].estimate_us())


def _try_call(
    variant: str, operands: Operands, library: PeerLibrary
) -> tuple[str, Job, list[Tensor]]:
    calls = list_variants.whole_calls(variant, operands, library)
    jobs = {name: Job(call, operands.device) for name, call in calls.items()}
    name = _fastest(jobs)
    # The call makes its own outputs, so poison the blocks that the allocator will hand it next.
    # Twice, because the first call may grow the pool and so change which blocks those are.
    for _ in range(2):
        poison(calls[name]())
    return name, jobs[name], calls[name]()


def _try_resident(
    variant: str, operands: Operands, library: PeerLibrary, out: list[Tensor]
) -> tuple[str, Job, list[Tensor]]:
    jobs = list_variants.resident_jobs(variant, operands, library, out)
    name = _fastest(jobs)
    poison(out)
    jobs[name].run()
    return name, jobs[name], out


def run_measure(
    measure: str,
    variants: list[str],
    operands: Operands,
    library: PeerLibrary,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Entry]:
    """A variant that is missing, refuses the case or gets it wrong is reported and not timed."""
    attempt: Callable[[str, Operands, PeerLibrary], tuple[str, Job, list[Tensor]]] = _try_call
    if measure == "gpu":
        attempt = partial(_try_resident, out=operands.new_outputs())

    entries: dict[str, Entry] = {}
    jobs = {}
    for variant in variants:
        announce(variant)
        try:
            kernel, job, outputs = attempt(variant, operands, library)
        except MissingPeerError as error:
            entries[variant] = {"absent": "missing", "reason": str(error)}
            continue
        except NotImplementedError as error:
            entries[variant] = {"absent": "refused", "reason": str(error)}
            continue
        lenient = variant in list_variants.ROUNDS_PARTIAL_SUMS
        if fault := operands.fault_in(outputs, rounds_partial_sums=lenient):
            entries[variant] = {"kernel": kernel, "absent": "wrong", "reason": fault}
        else:
            entries[variant] = {"kernel": kernel}
            jobs[variant] = job
        del outputs

    for variant, times in take_turns(jobs, rounds, operands.case.floor_us, announce).items():
        entries[variant] |= timed_entry(times)
    return entries
