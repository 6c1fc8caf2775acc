"""Runs every kernel under each of compute-sanitizer's tools, and sums up the reports."""

import argparse
import re
import sys
from collections import Counter, defaultdict
from typing import NamedTuple

from jobs import DTYPES, ONLY_GENERAL, Job, Result, Runner, new_parser

TOOLS = ("racecheck", "memcheck", "initcheck", "synccheck")
OPERATIONS = ("lists", "ragged", "quantized", "quantize", "attention", "experts", "lora")
PREFIX = "========="
MOST_GROUPS_SHOWN = 22
FIRST_PORT, PORTS_OF_JOB = 20000, 10
REPORTED = 86  # The tools' exit code.
# racecheck's reports that docs/testing.md explains: the kernel, and the text.
EXPLAINED = ((r"covey_general_\w+_RAGGED", r"Race reported between Write access(?!.*Read access)"),)
# The programs, from CMakeLists.txt. racecheck credits only the lane that arrives at a barrier.
AS_SHIPPED = "test_every_kernel"
ALL_LANES = "test_every_kernel_all_lanes"
PLANTED = "test_every_kernel_planted_race"
PLANTED_KERNELS = r"covey_attention_hopper_\d+_bf16_(SMALL|LARGE)"
ATTENTION = ["--operation", "attention"]


class Run(NamedTuple):
    name: str
    tool: str
    program: str
    arguments: list[str]
    environment: dict[str, str]


def runs_of(tool: str, dtype: str, *, only_attention: bool) -> list[Run]:
    def run(suffix: str, arguments: list[str], environment: dict[str, str] | None = None) -> Run:
        program = ALL_LANES if tool == "racecheck" else AS_SHIPPED
        name = f"{tool}-{dtype}{suffix}"
        return Run(name, tool, program, ["--dtype", dtype, *arguments], environment or {})

    is_16_bit = dtype.endswith("16")
    arguments = {"racecheck": [], "memcheck": ["--memcheck"]}.get(tool, ["--rounds", "2"])
    if only_attention:
        return [run("-attention", arguments + ATTENTION)]
    if tool == "racecheck" and is_16_bit:  # The slowest by far.
        return [run(f"-{each}", ["--operation", each]) for each in OPERATIONS]
    if tool == "initcheck" and is_16_bit:  # Also without TMA, whose stores the tool may not see.
        return [run("", arguments), run("-general", ["--operation", "experts"], ONLY_GENERAL)]
    return [run("", arguments)]


def all_jobs(options: argparse.Namespace) -> list[Job]:
    runs = [
        run
        for tool in options.tools
        for dtype in options.dtypes
        for run in runs_of(tool, dtype, only_attention=options.only_attention)
    ]
    if options.planted_race:
        runs.insert(
            0, Run("planted-race", "racecheck", PLANTED, ["--dtype", "bf16", *ATTENTION], {})
        )
    jobs: list[Job] = []
    for name, tool, program, arguments, environment in runs:
        path = options.build / "tests" / program
        if not path.exists():
            sys.exit(
                f"{path} is not built: run 'make racecheck-build' first, with nvcc on the PATH."
            )
        command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", str(REPORTED)]
        command += ["--print-limit", "3000", "--show-backtrace", "device"]
        if tool == "racecheck":
            command += ["--racecheck-num-workers", "2"]
        command += ["--port", str(FIRST_PORT + PORTS_OF_JOB * len(jobs))]
        command += [str(path), "--backend", "cuda", *arguments, "--seed", options.seed]
        jobs.append(Job(name, command, environment))
    return jobs


class Report(NamedTuple):
    kernel: str
    kind: str
    is_explained: bool


def reports_in(output: str) -> list[Report]:
    """A report is a headline and the indented lines below it."""
    found = []
    for headline, details in re.findall(
        rf"^{PREFIX} (\S.*)\n((?:{PREFIX}  .*\n)*)", output, re.MULTILINE
    ):
        if re.search("COMPUTE-SANITIZER|SUMMARY|Target application|didn't terminate", headline):
            continue
        text = " ".join((headline + details).split())
        kernel = named[0] if (named := re.search(r"covey_\w+", text)) else "no kernel"
        kind = re.sub(r" at .*|\b0x\w+|\b\d+\b", "", headline)
        is_explained = any(re.match(k, kernel) and re.search(t, text) for k, t in EXPLAINED)
        found.append(Report(kernel, " ".join(kind.split())[:70], is_explained))
    return found


def has_only_reports(result: Result) -> bool:
    """The tool reported something, but the program ran to its end with the right results."""
    return result.code == REPORTED and "\n0 failed checks" in result.output


def has_passed(result: Result) -> bool:
    reports = reports_in(result.output)
    if not reports:
        return result.code == 0
    return has_only_reports(result) and all(report.is_explained for report in reports)


def show_tool(tool: str, results: list[Result], *, only_attention: bool) -> bool:
    output = "".join(result.output for result in results)
    due, ran = (set(re.findall(rf"^{word} covey_(\w+)$", output, re.M)) for word in ("due", "ran"))
    if only_attention:
        due = {kernel for kernel in due if kernel.startswith("attention_")}
    reports = len(reports_in(output))
    seconds = max(result.seconds for result in results)
    print(f"{tool}: {len(due & ran)} of {len(due)} kernels, {reports} reports, {seconds:.0f} s")
    if missed := sorted(due - ran):
        print(f"  not reached: {' '.join(missed)[:200]}")
    if failed := [
        f"{r.name.partition('-')[2]} ({r.verdict})" for r in results if not has_passed(r)
    ]:
        print(f"  {', '.join(failed)[:400]}")
    if wrong := re.findall("^FAIL.*", output, re.MULTILINE):
        print(f"  {wrong[0][:300]}")
    return bool(due) and not (missed or failed)


def show_planted_race(result: Result) -> bool:
    """Whether the planted race is reported, and fails its run by the rule for every other run."""
    races = [
        report
        for report in reports_in(result.output)
        if re.fullmatch(PLANTED_KERNELS, report.kernel) and "Race reported" in report.kind
    ]
    is_caught = bool(races) and has_only_reports(result) and not has_passed(result)
    print(
        f"planted race: {'caught' if is_caught else 'NOT CAUGHT'}, {len(races)} reports in"
        f" {len({race.kernel for race in races})} kernels, {result.verdict}, {result.seconds:.0f} s"
    )
    return is_caught


def show_reports(results: list[Result]) -> None:
    """A kernel's dtypes share a line."""
    groups: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for result in results:
        tool, _, rest = result.name.partition("-")
        for kernel, kind, is_explained in reports_in(result.output):
            label = "explained" if is_explained else kind
            groups[tool, re.sub(r"_b?f\d\d", "_*", kernel), label][rest] += 1
    for (tool, kernel, kind), counts in sorted(groups.items())[:MOST_GROUPS_SHOWN]:
        where = ", ".join(f"{name} x{count}" for name, count in counts.items())
        print(f"{tool} {kernel}: {kind} ({where})")
    if len(groups) > MOST_GROUPS_SHOWN:
        print(f"... and {len(groups) - MOST_GROUPS_SHOWN} more kinds")


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--seed", default="1")
    parser.add_argument("--only-attention", action="store_true", help="run no other operation")
    parser.add_argument(
        "--planted-race",
        action="store_true",
        help="also fail unless a race that is planted in Hopper's attention would fail the run",
    )
    options = parser.parse_args()
    jobs = all_jobs(options)
    runner = Runner(options)
    results = [each.get() for each in runner.start(jobs)]
    verdicts = [show_planted_race(results.pop(0))] if options.planted_race else []
    for tool in options.tools:
        own = [result for result in results if result.name.startswith(tool)]
        verdicts.append(show_tool(tool, own, only_attention=options.only_attention))
    show_reports(results)
    return runner.finish(all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
