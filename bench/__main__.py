"""Checks covey and its peers against f64, then times them."""

import argparse
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch

from bench.harness import tables, targets, timing
from bench.harness.cases import Case, Settings
from bench.harness.results import (
    ATTENTION_VARIANTS,
    COVEY_C_CALLS,
    CPU_VARIANTS,
    EXPERTS_VARIANTS,
    RAGGED_VARIANTS,
    RESIDENT_SOURCES,
    SOURCES,
    VARIANTS,
    CaseResult,
    Entry,
    Environment,
    Results,
    all_cases,
)
from bench.harness.supervisor import Activity, BenchmarkError, Supervisor, common_versions
from bench.peers.compiled import load_peers
from bench.suites import attention, cpu, experts, host, lists, ragged, training

# Where a case's result goes in results.json.
Section = Literal[
    "cases",
    "training_cases",
    "host_cases",
    "ragged_cases",
    "attention_cases",
    "experts_cases",
    "cpu_cases",
]


def load_cases(seed: int | None = None) -> dict[Section, Mapping[str, Case | cpu.CpuCase]]:
    """In the order in which they run."""
    listed, attentions = lists.load_cases(seed), attention.load_cases(seed)
    return {
        "cases": listed,
        "training_cases": training.derive(listed),
        "host_cases": host.derive(listed),
        "ragged_cases": ragged.load_cases(seed),
        "attention_cases": attentions,
        "experts_cases": experts.load_cases(seed),
        "cpu_cases": cpu.derive(listed, attentions),
    }


BUILD_FOLDER = Path(__file__).parent.parent / "build" / "bench"
LISTED = load_cases()
SECTION_OF = {name: section for section, cases in LISTED.items() for name in cases}
SUITES = {
    "lists": [*LISTED["cases"], *LISTED["training_cases"], *LISTED["host_cases"]],
    "ragged": list(LISTED["ragged_cases"]),
    "attention": list(LISTED["attention_cases"]),
    "experts": list(LISTED["experts_cases"]),
    "cpu": list(LISTED["cpu_cases"]),
}
CASES = list(SECTION_OF)
ALL_VARIANTS = list(
    VARIANTS | RAGGED_VARIANTS | ATTENTION_VARIANTS | CPU_VARIANTS | EXPERTS_VARIANTS
)
DEFAULT_CASES = {
    "cuda": CASES,
    "cpu": ["f32-128", "f64-512", "lora-shrink", "lora-decode", "tiny-16", *SUITES["cpu"]],
}
DEFAULT_VARIANTS = {
    "cuda": ALL_VARIANTS,
    "cpu": [
        "covey",
        "covey-list",
        "covey-deterministic",
        "torch",
        "mkl",
        "openblas",
        "transformers",
    ],
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    option = parser.add_argument
    choice = parser.add_mutually_exclusive_group().add_argument
    choice("--suite", choices=SUITES, help="run only this suite's cases")
    choice("--cases", nargs="+", choices=CASES, metavar="NAME", help="of: %(choices)s")
    option("--variants", nargs="+", choices=ALL_VARIANTS, metavar="NAME", help="of: %(choices)s")
    option("--device", choices=DEFAULT_CASES, default="cuda")
    option("--rounds", type=int, default=7, help="turns that each variant takes (default: 7)")
    option("--seed", type=int, help="redraw the shapes from the same distributions")
    option("--out", type=Path, default=BUILD_FOLDER, metavar="FOLDER", help="for results.json")
    option(
        "--peers",
        type=Path,
        default=BUILD_FOLDER / "libcovey_bench_peers.so",
        metavar="FILE",
        help="the library of compiled peers",
    )
    option(
        "--host-program",
        type=Path,
        default=BUILD_FOLDER / "covey_bench_host",
        metavar="FILE",
        help="the program that times calls from C",
    )
    option(
        "--blas-loop",
        type=Path,
        default=BUILD_FOLDER / "libcovey_bench_blas_loop.so",
        metavar="FILE",
        help="the library that calls OpenBLAS in a loop",
    )
    arguments = parser.parse_args()
    for name in [*(arguments.cases or []), *(arguments.variants or [])]:
        if arguments.device == "cpu" and name in (
            *LISTED["host_cases"],
            training.TF32_CASE,
            *RESIDENT_SOURCES,
            "deepgemm",
            "cudnn",
            "flash3",
        ):
            parser.error(f"{name} is measured on a GPU only")
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be at least 1")
    return arguments


class Recorder:
    """Shows progress, and saves the results after every case."""

    def __init__(self, path: Path, case_count: int, rounds: int, seed: int | None) -> None:
        self._path = path
        self._case_count = case_count
        self._redrawn = seed is not None
        self._started = time.monotonic()
        self.results: Results = {
            "environment": {"device": "", "versions": {}},
            "method": {
                "data": "random normal; checked against f64, large results on a sample",
                "statistic": "median over rounds of the time per call, back to back",
                "rounds": rounds,
                "round_us": timing.ROUND_US,
                "heavy_floor_us": timing.HEAVY_FLOOR_US,
                "heavy_split": timing.HEAVY_SPLIT,
                "burst_calls": timing.BURST_CALLS,
                "bursts": rounds * timing.BURSTS_PER_ROUND,
                "seed": seed,
            },
            "cases": [],
            "host_cases": [],
            "training_cases": [],
            "ragged_cases": [],
            "attention_cases": [],
            "cpu_cases": [],
            "experts_cases": [],
        }

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._started:5.1f} s] {text}", file=sys.stderr, flush=True)

    def environment(self, environment: Environment) -> None:
        self.results["environment"] = environment
        self._say(f"running on {environment['device']}")

    def cpu_environment(self, environment: Environment) -> None:
        self.results["cpu_environment"] = environment
        if not self.results["environment"]["device"]:
            self.environment(environment)

    def failure(self, activity: Activity, reason: str) -> None:
        self._say(f"{activity.variant} failed on {activity.case} ({activity.measure}): {reason}")

    def _save(self, case: CaseResult) -> None:
        device = self.results["environment"]["device"]
        case["targets"] = targets.judge(case, device, redrawn=self._redrawn)
        self._path.write_text(json.dumps(self.results, indent=1) + "\n")

    def case(self, case: CaseResult) -> None:
        self.results[SECTION_OF[case["name"]]].append(case)
        self._save(case)
        place = f"{len(all_cases(self.results))}/{self._case_count}"
        for measure, entries in case["measures"].items():
            if times := ", ".join(f"{name} {tables.entry_text(e)}" for name, e in entries.items()):
                self._say(f"{place} {case['name']}, {measure} in µs: {times}")

    def times_from_c(self, entries_by_case: dict[str, dict[str, Entry]]) -> None:
        for case in self.results["host_cases"]:
            case["measures"]["c"] = entries_by_case[case["name"]]
            self._save(case)
        self._say("the C program has ended")


def _environment(settings: Settings) -> Environment:
    versions = common_versions()
    if settings.device.type == "cpu":
        return {"device": f"CPU, {torch.get_num_threads()} threads", "versions": versions}
    versions |= {"CUDA": str(torch.version.cuda), **load_peers(settings.peer_library).versions}
    return {"device": torch.cuda.get_device_name(), "versions": versions}


def _covey_failed(results: Results) -> bool:
    return any(
        entry.get("absent", "missing") != "missing"
        for case in all_cases(results)
        for entries in case["measures"].values()
        for name, entry in entries.items()
        if name in (*SOURCES, *COVEY_C_CALLS, "covey-tf32", "covey-list", "covey-deterministic")
    )


def main() -> None:
    arguments = _parse_arguments()
    drawn = load_cases(arguments.seed)
    names = dict.fromkeys(arguments.cases or DEFAULT_CASES[arguments.device])
    suite = SUITES.get(arguments.suite, CASES)
    chosen = [drawn[SECTION_OF[name]][name] for name in names if name in suite]
    on_cpu = [case for case in chosen if isinstance(case, cpu.CpuCase)]
    supervised: list[Case] = [case for case in chosen if not isinstance(case, cpu.CpuCase)]
    variants = list(dict.fromkeys(arguments.variants or DEFAULT_VARIANTS[arguments.device]))
    settings = Settings(torch.device(arguments.device), variants, arguments.rounds, arguments.peers)

    path = arguments.out / "results.json"
    recorder = Recorder(path, len(chosen), arguments.rounds, arguments.seed)
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
        supervisor = Supervisor(
            settings, _environment, recorder.environment, recorder.case, recorder.failure
        )
        supervisor.run(supervised)
        if for_c := [case for case in chosen if isinstance(case, host.HostCase)]:
            bursts = arguments.rounds * timing.BURSTS_PER_ROUND
            recorder.times_from_c(host.times_from_c(arguments.host_program, for_c, bursts))
        # Last, since this process can fork no worker once it has used torch's threads.
        if on_cpu:
            recorder.cpu_environment(cpu.environment())
            for case in on_cpu:
                recorder.case(cpu.run_case(case, variants, arguments.rounds, arguments.blas_loop))
    except (BenchmarkError, OSError) as error:
        sys.exit(f"bench: {error}")
    print(tables.markdown(recorder.results))
    print(f"\nSaved in {path}", file=sys.stderr)

    if _covey_failed(recorder.results):
        sys.exit("bench: covey did not pass every case")


if __name__ == "__main__":
    main()
