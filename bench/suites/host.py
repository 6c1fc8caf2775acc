"""How a call's host time grows with a list's length and its kernel families.

The program in host_program/ times the calls from C.
"""

import subprocess
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bench.harness.cases import Measure, Settings
from bench.harness.results import C_CALLS, Entry, family_count, timed_entry
from bench.suites.lists import ListCase, host_measure

SMALL_COUNTS = (8, 64, 256, 4096, 100_000)
SECONDS_PER_BURST = 2  # For all lists and calls together; far more than they need.
SECONDS_TO_START = 20


class HostCase(ListCase):
    def measures(self, settings: Settings) -> dict[str, Measure]:
        return {"host": host_measure(self, settings)}


def derive(listed: dict[str, ListCase]) -> dict[str, HostCase]:
    """They take their shapes from the listed cases, and so follow a redraw."""
    swarm, aligned, odd = (listed[name].sizes for name in ("swarm-4096", "pow2-20", "odd-64"))
    sizes = {f"host-{n}": [swarm[i % len(swarm)] for i in range(n)] for n in SMALL_COUNTS}
    sizes["host-pow2-20"] = aligned
    # The C program lays matrices end to end, so the odd ones go last to leave the rest aligned.
    sizes["host-mixed-32"] = aligned + odd[:12]
    return {name: HostCase(name, "f16", shapes) for name, shapes in sizes.items()}


def _run(program: Path, cases: Sequence[ListCase], bursts: int) -> tuple[str, str]:
    """Returns the program's output, and why it would be incomplete."""
    lists = "\n".join(
        f"{case.name} {len(case.sizes)} " + " ".join(f"{m} {n} {k}" for m, n, k in case.sizes)
        for case in cases
    )
    limit = SECONDS_TO_START + SECONDS_PER_BURST * bursts
    try:
        done = subprocess.run(
            [program.absolute(), str(bursts)],
            input=lists.encode(),
            capture_output=True,
            timeout=limit,
            check=False,
        )
    except subprocess.TimeoutExpired as expired:
        return (expired.stdout or b"").decode(), f"the C program did not end within {limit} s"
    said = " ".join(done.stderr.decode().split())
    return done.stdout.decode(), f"the C program ended with code {done.returncode}: {said}"


def _entry(facts: dict[str, list[str]], bursts: int, why_incomplete: str) -> Entry:
    for absence in ("failed", "wrong"):
        if facts[absence]:
            return {"absent": absence, "reason": facts[absence][0]}
    if len(facts["us"]) < bursts:
        return {"absent": "failed", "reason": why_incomplete}
    entry = timed_entry([float(us) for us in facts["us"]])
    if facts["kernel"]:
        entry["families"] = family_count(facts["kernel"])
    return entry


def times_from_c(
    program: Path, cases: Sequence[ListCase], bursts: int
) -> dict[str, dict[str, Entry]]:
    """Each case's entry for each call."""
    if not program.exists():
        missing = Entry(absent="missing", reason=f"{program} is not built: run `make build`")
        return {case.name: dict.fromkeys(C_CALLS, missing) for case in cases}

    output, why_incomplete = _run(program, cases, bursts)
    facts: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for line in output.split("\n")[:-1]:  # A crash may cut the last line short.
        name, call, fact, value = line.split(" ", 3)
        facts[name, call][fact].append(value)
    return {
        case.name: {
            call: _entry(facts[case.name, call], bursts, why_incomplete) for call in C_CALLS
        }
        for case in cases
    }
