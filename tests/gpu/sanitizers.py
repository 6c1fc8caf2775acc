"""Runs every kernel under each of compute-sanitizer's tools, and sums up the reports."""

import re
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from jobs import DTYPES, ONLY_GENERAL, Job, Result, Runner, new_parser

TOOLS = ("racecheck", "memcheck", "initcheck", "synccheck")
OPERATIONS = ("lists", "ragged", "attention", "experts")
PREFIX = "========="
MOST_GROUPS_SHOWN = 22
FIRST_PORT, PORTS_OF_JOB = 20000, 10
REPORTED = 86  # The tools' exit code.
# racecheck's reports that docs/testing.md explains: the kernel, and the text.
EXPLAINED = (
    (r"covey_attention_hopper_", r"Race reported"),
    (r"covey_general_\w+_RAGGED", r"Race reported between Write access(?!.*Read access)"),
)


def jobs_of(tool: str, dtype: str) -> list[tuple[str, list[str], dict[str, str]]]:
    """The name, the tester's arguments and the environment of each."""
    name, is_16_bit = f"{tool}-{dtype}", dtype.endswith("16")
    if tool == "racecheck":  # The slowest by far.
        if is_16_bit:
            return [(f"{name}-{each}", ["--operation", each], {}) for each in OPERATIONS]
        return [(name, [], {})]
    jobs: list[tuple[str, list[str], dict[str, str]]] = [
        (name, ["--memcheck"] if tool == "memcheck" else ["--rounds", "2"], {})
    ]
    if tool == "initcheck" and is_16_bit:  # Without TMA, whose stores the tool may not see.
        jobs.append((f"{name}-general", ["--operation", "experts"], ONLY_GENERAL))
    return jobs


def all_jobs(build: Path, tools: list[str], dtypes: list[str], extra: list[str]) -> list[Job]:
    jobs: list[Job] = []
    for tool in tools:
        options = ["--tool", tool, "--error-exitcode", str(REPORTED), "--print-limit", "3000"]
        options += ["--show-backtrace", "device"]
        if tool == "racecheck":
            options += ["--racecheck-num-workers", "2"]
        for dtype in dtypes:
            tester = [str(build / "tests" / "test_every_kernel"), "--backend", "cuda"]
            for name, arguments, environment in jobs_of(tool, dtype):
                port = ["--port", str(FIRST_PORT + PORTS_OF_JOB * len(jobs))]
                command = ["compute-sanitizer", *options, *port, *tester, "--dtype", dtype]
                jobs.append(Job(name, [*command, *arguments, *extra], environment))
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


def has_passed(result: Result) -> bool:
    reports = reports_in(result.output)
    if not reports:
        return result.code == 0
    is_right = result.code == REPORTED and "\n0 failed checks" in result.output
    return is_right and all(report.is_explained for report in reports)


def show_tool(tool: str, results: list[Result]) -> bool:
    output = "".join(result.output for result in results)
    due, ran = (set(re.findall(rf"^{word} covey_(\w+)$", output, re.M)) for word in ("due", "ran"))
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
    options = parser.parse_args()
    jobs = all_jobs(options.build, options.tools, options.dtypes, ["--seed", options.seed])
    runner = Runner(options)
    results = [each.get() for each in runner.start(jobs)]
    clean = [
        show_tool(tool, [result for result in results if result.name.startswith(tool)])
        for tool in options.tools
    ]
    show_reports(results)
    return runner.finish(all(clean))


if __name__ == "__main__":
    sys.exit(main())
