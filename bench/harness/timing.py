"""Times jobs in turn, and finds their peak memory. It knows nothing of what they compute."""

import functools
import gc
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

ROUND_US = 20_000
# Long, dense work hits the power limit and the clock wanders, so it takes more, shorter turns.
HEAVY_FLOOR_US = 500
HEAVY_SPLIT = 4
# Few enough calls that the launch queue never fills, enough to hide the clock. As in C.
BURST_CALLS = 16
BURSTS_PER_ROUND = 3
WARM_UP_BURSTS = 2
# For turns on the CPU. Longer than the 10 ms tick at which some kernels count a process's time.
WATCH_SECONDS = 0.012
MOST_WATCHES = 40
# A call this long outlasts what an untimed run would warm.
LONG_CALL_US = 3 * ROUND_US
# Long calls take only the rounds that fit in this time, but no fewer than three.
MEASURE_US = 2_500_000
FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Job:
    run: Callable[[], object]
    device: torch.device
    calls_per_run: int = 1
    keeps_alive: object = None
    warms_up: bool = True

    def time_us(self, runs: int) -> float:
        """The time per call, back to back. An untimed run first refills the caches and queue."""
        run = self.run
        gc.disable()
        try:
            if self.warms_up:
                run()
            stop = _start_clock(self.device)
            for _ in range(runs):
                run()
            return stop() / (runs * self.calls_per_run)
        finally:
            gc.enable()

    def runs_within(self, budget_us: float, call_us: float) -> int:
        return max(1, round(budget_us / (call_us * self.calls_per_run)))

    def estimate_us(self) -> float:
        """A quick figure, good enough to size a round or to choose between tile shapes."""
        runs = self.runs_within(ROUND_US / 10, self.time_us(1))
        return min(self.time_us(runs) for _ in range(2))


def _start_clock(device: torch.device) -> Callable[[], float]:
    """Returns a function that waits for the device and gives the microseconds since now."""
    if device.type == "cpu":
        started = time.perf_counter()
        return lambda: (time.perf_counter() - started) * 1e6

    # Events count the GPU's idle time too, so a call that is limited by the host shows its cost.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    stream = torch.cuda.current_stream()
    start.record(stream)

    def stop() -> float:
        end.record(stream)
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return stop


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


def replayed(call: Callable[[], object], calls: int) -> Job:
    """A job that replays a CUDA graph of back-to-back calls."""
    # What a library sets up on its first use of a stream must stay out of the graph.
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream()):
        for _ in range(calls):
            call()
    # The graph holds bare addresses of the tensors that the call owns.
    return Job(graph.replay, torch.device("cuda"), calls, keeps_alive=call)


def host_times_us(call: Callable[[], object], device: torch.device, bursts: int) -> list[float]:
    """How long the call takes to return, in each of some short bursts on an idle device."""
    times = []
    for _ in range(WARM_UP_BURSTS + bursts):
        started = time.perf_counter()
        for _ in range(BURST_CALLS):
            call()
        times.append((time.perf_counter() - started) * 1e6 / BURST_CALLS)
        torch.get_device_module(device).synchronize()
    return times[WARM_UP_BURSTS:]


def scratch_bytes(call: Callable[[], object]) -> int:
    """The most that a warm call holds from torch's allocator, beyond what it returns."""
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def take_turns(
    jobs: Mapping[str, Job],
    rounds: int,
    floor_us: float,
    announce: Callable[[str], None],
    *,
    short: bool = False,
) -> dict[str, list[float]]:
    """Each job's time per call in each round. `announce` hears a job's name before it runs.

    `short` asks for a heavy case's many short rounds, whatever the floor.
    """
    estimates = {}
    for name, job in jobs.items():
        announce(name)
        estimates[name] = job.estimate_us()
    split = HEAVY_SPLIT if short or floor_us > HEAVY_FLOOR_US else 1

    times: dict[str, list[float]] = {name: [] for name in jobs}
    shuffled = random.Random(0).sample
    for _ in range(rounds * split):
        # A new order each round, so that no job always inherits the same rival's heat.
        for name in shuffled(list(jobs), len(jobs)):
            announce(name)
            runs = jobs[name].runs_within(ROUND_US / split, estimates[name])
            times[name].append(jobs[name].time_us(runs))
    return times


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


def take_cpu_turns(
    calls: Mapping[str, Callable[[], object]], rounds: int
) -> dict[str, list[float]]:
    """As take_turns, where one library's idle threads would slow the next. All must have run."""
    jobs = {}
    for name, call in calls.items():
        job = _CpuJob(call, torch.device("cpu"), warms_up=False)
        call_us = job.time_us(1)
        jobs[name] = replace(job, call_us=call_us, warms_up=call_us < LONG_CALL_US)
    round_us = sum(job.call_us for job in jobs.values())
    fitting = int(MEASURE_US / round_us) if jobs else 0
    return take_turns(jobs, min(rounds, max(fitting, FEWEST_ROUNDS)), 0, lambda _: None)
