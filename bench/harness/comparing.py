"""Checks and times a call of covey's beside torch's fastest call for the same work."""

import argparse
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.harness.timing import Job, replayed, take_turns

Call = Callable[[], Sequence[Tensor]]
GRAPHED_BELOW_US = 400
CALLS_PER_GRAPH = 8
TIMES_TORCHS_ERROR = 10
# In f64 the reference is torch's own sum, which shows no error but has about this one.
REFERENCE_ERROR = 2e-15


class Work(NamedTuple):
    """Calls that give the same tensors, and those tensors in f64."""

    covey: Call
    peers: dict[str, Call]
    exact: Sequence[Tensor]
    can_capture: bool = True


class Case(NamedTuple):
    """A function that makes a Work, and its arguments. Among them, "tf32" allows TF32."""

    make: Callable[..., Work]
    arguments: tuple[Any, ...]

    def __str__(self) -> str:
        return " ".join(map(str, (self.make.__name__, *self.arguments)))


def _error(call: Call, exact: Sequence[Tensor]) -> float:
    """The largest error, over the largest value."""
    got, wanted = (torch.cat([x.flatten() for x in tensors]) for tensors in (call(), exact))
    return float((got - wanted).abs().max() / wanted.abs().max())


def _job(call: Call, device: torch.device, can_capture: bool) -> Job:
    job = Job(call, device)
    if device.type == "cuda" and can_capture and job.estimate_us() < GRAPHED_BELOW_US:
        return replayed(call, CALLS_PER_GRAPH)
    return job


class Outcome(NamedTuple):
    us: float
    error: float
    peer: str
    peer_us: float
    peer_error: float
    roundoff: float

    @property
    def speed(self) -> float:
        return self.peer_us / self.us

    @property
    def is_exact(self) -> bool:
        """torch's error may be nothing, by luck or in f64."""
        return self.error <= TIMES_TORCHS_ERROR * max(self.peer_error, self.roundoff)


def measure(work: Work, device: torch.device, rounds: int) -> Outcome:
    calls = {"covey": work.covey} | work.peers
    jobs = {name: _job(call, device, work.can_capture) for name, call in calls.items()}
    times = take_turns(jobs, rounds, 0, lambda _name: None, short=True)
    us = {name: statistics.median(each) for name, each in times.items()}
    peer = min(work.peers, key=us.__getitem__)
    error, peer_error = (_error(calls[name], work.exact) for name in ("covey", peer))
    dtype = work.covey()[0].dtype
    roundoff = REFERENCE_ERROR if dtype == torch.float64 else torch.finfo(dtype).eps
    return Outcome(us["covey"], error, peer, us[peer], peer_error, roundoff)


def measure_case(case: Case, device: torch.device, rounds: int) -> Outcome:
    torch.manual_seed(0)
    with torch.backends.flags(fp32_precision="tf32" if "tf32" in case.arguments else "ieee"):
        with device:
            work = case.make(*case.arguments)
        return measure(work, device, rounds)


def print_table(rows: Iterable[tuple[Case, Outcome]]) -> bool:
    """Prints each row as it comes, and returns whether covey was always exact enough."""
    print("| Case | covey | torch | Its call | Speed | covey's error | torch's error |")
    print("|---|--:|--:|---|--:|--:|--:|")
    all_exact = True
    for case, got in rows:
        all_exact &= got.is_exact
        print(
            f"| {case} | {got.us:.1f} | {got.peer_us:.1f} | {got.peer} | {got.speed:.2f}x "
            f"| {got.error:.0e}{'' if got.is_exact else ', too large'} | {got.peer_error:.0e} |",
            flush=True,
        )
    return all_exact


def run_as_command(description: str | None, cases: Sequence[Case]) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, device = parser.parse_args().rounds, torch.device("cuda")
    return int(not print_table((case, measure_case(case, device, rounds)) for case in cases))
