"""Runs the cases in a child process, and starts another when a variant kills it.

A kernel that faults ruins its process's CUDA context, and one that hangs never returns. This
process must not touch CUDA, or the children that it forks could not.
"""

import faulthandler
import multiprocessing
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

import torch

import covey
from bench.harness.cases import Case, Settings
from bench.harness.results import MEASURES_WITH_A_FLOOR, CaseResult, Entry, Environment

GPU_HANG_SECONDS = 30
FAILURES_BEFORE_GIVING_UP = 2


@dataclass(frozen=True)
class Activity:
    case: str
    measure: str
    variant: str


def common_versions() -> dict[str, str]:
    return {
        "covey": covey.__version__,
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def _run_case(
    case: Case, settings: Settings, failures: dict[Activity, str], pipe: Connection
) -> CaseResult:
    def announce(measure: str, variant: str) -> None:
        pipe.send(("running", Activity(case.name, measure, variant)))

    measures = {}
    for measure, (names, run) in case.measures(settings).items():
        entries = {
            name: Entry(absent="failed", reason=reason)
            for name in names
            if (reason := failures.get(Activity(case.name, measure, name)))
        }
        healthy = [name for name in names if name not in entries]
        measures[measure] = entries | run(healthy, announce=partial(announce, measure))
        pipe.send(("running", None))
    has_floor = settings.device.type == "cuda" and measures.keys() & MEASURES_WITH_A_FLOOR
    return {
        "name": case.name,
        "dtype": case.dtype,
        "problems": case.problems,
        "floor_us": case.floor_us if has_floor else None,
        "measures": measures,
        "targets": {},
    }


def _work(
    cases: list[Case],
    settings: Settings,
    environment: Callable[[Settings], Environment],
    failures: dict[Activity, str],
    pipe: Connection,
) -> None:
    """The child. It sends what it is doing, and each result, down the pipe."""
    faulthandler.enable()
    if settings.device.type == "cuda" and not torch.cuda.is_available():
        pipe.send(("error", "torch finds no GPU; `--suite cpu` and `--device cpu` need none"))
        sys.exit(1)
    try:
        pipe.send(("environment", environment(settings)))
        for case in cases:
            pipe.send(("case", _run_case(case, settings, failures, pipe)))
    except Exception as error:
        pipe.send(("error", f"{type(error).__name__}: {error}".splitlines()[0]))
        raise


class BenchmarkError(Exception):
    """The run cannot go on, and no variant is to blame."""


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        environment: Callable[[Settings], Environment],
        on_environment: Callable[[Environment], None],
        on_case: Callable[[CaseResult], None],
        on_failure: Callable[[Activity, str], None],
    ) -> None:
        self._settings = settings
        self._environment = environment  # The child calls it.
        self._on_environment = on_environment
        self._on_case = on_case
        self._on_failure = on_failure
        self._failures: dict[Activity, str] = {}

    def run(self, cases: list[Case]) -> None:
        remaining = list(cases)
        while remaining:
            culprit, reason = self._run_child(remaining)
            if culprit:
                self._on_failure(culprit, reason)
                self._bar(culprit, reason, remaining)
            elif remaining:
                raise BenchmarkError(reason)

    def _bar(self, culprit: Activity, reason: str, remaining: list[Case]) -> None:
        self._failures[culprit] = reason
        alike = [Activity(case.name, culprit.measure, culprit.variant) for case in remaining]
        count = sum(
            (failed.measure, failed.variant) == (culprit.measure, culprit.variant)
            for failed in self._failures
        )
        if count >= FAILURES_BEFORE_GIVING_UP:
            for activity in alike:
                self._failures.setdefault(activity, f"not tried after {count} failures")

    def _run_child(self, remaining: list[Case]) -> tuple[Activity | None, str]:
        """Drops finished cases from `remaining`. Returns what ran last, and why it ended."""
        fork = multiprocessing.get_context("fork")
        pipe, child_end = fork.Pipe(duplex=False)
        arguments = remaining, self._settings, self._environment, self._failures, child_end
        child = fork.Process(target=_work, args=arguments, daemon=True)
        child.start()
        child_end.close()

        on_gpu = self._settings.device.type == "cuda"
        running: Activity | None = None
        reason = ""
        while pipe.poll(GPU_HANG_SECONDS if running and on_gpu else None):
            try:
                kind, content = pipe.recv()
            except EOFError:
                break
            if kind == "running":
                running = content
            elif kind == "error":
                reason = content
            elif kind == "environment":
                self._on_environment(content)
            else:
                del remaining[0]
                self._on_case(content)
        else:
            child.kill()
            reason = reason or f"no answer for {GPU_HANG_SECONDS} s"
        child.join()
        return running, reason or f"the process ended with code {child.exitcode}"
