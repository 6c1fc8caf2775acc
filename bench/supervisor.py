"""Runs the cases in a child process, and starts another when a variant kills it.

A kernel that faults ruins its process's CUDA context, and one that hangs never returns. This
process must not touch CUDA, or the children that it forks could not.
"""

import multiprocessing
from collections.abc import Callable

from bench.results import CaseResult, Environment
from bench.worker import Activity, Case, Settings, work

GPU_HANG_SECONDS = 30
FAILURES_BEFORE_GIVING_UP = 2


class BenchmarkError(Exception):
    """The run cannot go on, and no variant is to blame."""


class Supervisor:
    def __init__(
        self,
        settings: Settings,
        on_environment: Callable[[Environment], None],
        on_case: Callable[[CaseResult], None],
        on_failure: Callable[[Activity, str], None],
    ) -> None:
        self._settings = settings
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
        child = fork.Process(
            target=work, args=(remaining, self._settings, self._failures, child_end), daemon=True
        )
        child.start()
        child_end.close()

        on_gpu = self._settings.device == "cuda"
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
