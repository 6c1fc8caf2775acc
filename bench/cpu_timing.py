"""Turns on the CPU, where one library's idle threads would slow the next."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from bench.timing import ROUND_US, Job, take_turns

# Longer than the 10 ms tick at which some kernels count a process's time.
WATCH_SECONDS = 0.012
MOST_WATCHES = 40
# A call this long outlasts what an untimed run would warm.
LONG_CALL_US = 3 * ROUND_US
# Long calls take only the rounds that fit in this time, but no fewer than three.
MEASURE_US = 2_500_000
FEWEST_ROUNDS = 3


def wait_for_idle_threads() -> None:
    """OpenMP's and OpenBLAS's threads spin for a while after a call, in case another follows."""
    for _ in range(MOST_WATCHES):
        before = time.process_time()
        time.sleep(WATCH_SECONDS)
        if time.process_time() - before < WATCH_SECONDS / 4:
            return


@dataclass(frozen=True)
class _CpuJob(Job):
    call_us: float = 0

    def time_us(self, runs: int) -> float:
        if torch.get_num_threads() > 1:
            wait_for_idle_threads()
        return super().time_us(runs)

    def estimate_us(self) -> float:
        return self.call_us


def rounds_us(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each call's time in each round. All must have run before."""
    jobs = {}
    for name, call in calls.items():
        job = _CpuJob(call, torch.device("cpu"), warms_up=False)
        call_us = job.time_us(1)
        jobs[name] = replace(job, call_us=call_us, warms_up=call_us < LONG_CALL_US)
    round_us = sum(job.call_us for job in jobs.values())
    fitting = int(MEASURE_US / round_us) if jobs else 0
    return take_turns(jobs, min(rounds, max(fitting, FEWEST_ROUNDS)), 0, lambda _: None)
