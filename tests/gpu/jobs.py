"""Runs programs side by side under one deadline, each with a log of its own."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path

DTYPES = ("f16", "bf16", "f32", "tf32", "f64")
# Each with the dtypes that it takes.
RANDOM_TESTERS = {
    "random": DTYPES,
    "ragged_random": DTYPES,
    "quantized_random": ("f16", "bf16"),
    "attention_random": ("f16", "bf16", "f32", "f64"),
    "experts_random": DTYPES,
    "lora_random": DTYPES,
}
ONLY_GENERAL = {"COVEY_GPU_KERNEL": "general"}
TIMED_OUT = 124


@dataclass
class Job:
    name: str
    command: Sequence[str | Path]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Result:
    name: str
    code: int
    seconds: float
    output: str

    @property
    def verdict(self) -> str:
        return {0: "ok", TIMED_OUT: "out of time"}.get(self.code, f"exit code {self.code}")

    def show_failure(self) -> None:
        lines = self.output.splitlines()
        telling = [line for line in lines if line.startswith(("FAIL", "ERROR", "E  "))]
        shown = "".join(f"\n  {line[:300]}" for line in telling[:6] or lines[-4:])
        print(f"== {self.name}: {self.verdict} after {self.seconds:.0f} s{shown}", flush=True)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("build", type=lambda text: Path(text).resolve())
    parser.add_argument("--logs", type=Path, help="the folder for full logs; else a new one")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for the whole run")
    return parser


def random_tester(build: Path, tester: str, dtype: str) -> list[str | Path]:
    return [build / "tests" / f"test_{tester}", "--backend", "cuda", "--dtype", dtype]


def random_parts() -> list[tuple[str, str]]:
    """Each tester and dtype, the slow 16-bit ones first."""
    return [
        (tester, dtype)
        for dtype in DTYPES
        for tester, taken in RANDOM_TESTERS.items()
        if dtype in taken
    ]


class Runner:
    def __init__(self, options: argparse.Namespace) -> None:
        if not (options.build / "tests" / "test_every_kernel").exists():
            sys.exit("The GPU tests are not built: run 'make build' first, with nvcc on the PATH.")
        self.logs = Path(options.logs or tempfile.mkdtemp(prefix="covey-logs-"))
        self.logs.mkdir(parents=True, exist_ok=True)
        self.timeout: float = options.timeout
        self.pool = ThreadPool(options.jobs)
        self.began = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def run(self, job: Job) -> Result:
        start = self.elapsed
        if start > self.timeout - 1:
            return Result(job.name, TIMED_OUT, 0, "")
        path = self.logs / f"{job.name}.log"
        # timeout ends a job's children too.
        command = ["timeout", "--kill-after=2", f"{self.timeout - start:.1f}", *job.command]
        environment = {**os.environ, "COVEY_REQUIRE_GPU": "1", **job.environment}
        with path.open("w") as log:
            print(*map("=".join, job.environment.items()), *job.command, file=log, flush=True)
            code = subprocess.call(command, stdout=log, stderr=log, env=environment)
        output = path.read_text(errors="replace").partition("\n")[2]
        return Result(job.name, code, self.elapsed - start, output)

    def start(self, jobs: Iterable[Job]) -> list["AsyncResult[Result]"]:
        return [self.pool.apply_async(self.run, (job,)) for job in jobs]

    def finish(self, passed: bool) -> int:
        print(f"{'Passed' if passed else 'FAILED'} in {self.elapsed:.0f} s. Logs: {self.logs}")
        return int(not passed)
