"""Runs the random testers of all operations on fresh seeds, and adds up what they checked."""

import itertools
import random
import re
import sys
from collections import Counter, defaultdict

from jobs import Job, Result, Runner, new_parser, random_parts, random_tester

CENSUS = re.compile(r"^(.+): (\d+) cases, (\d+) problems, (\d+) cases wrong$", re.MULTILINE)
WRONG_ELEMENTS = re.compile(r"^wrong elements in all: (\d+)$", re.MULTILINE)


def report(results: list[Result]) -> int:
    """Returns the number of problems."""
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    output = "".join(result.output for result in results)
    for kind, cases, problems, wrong in CENSUS.findall(output):
        kinds[kind].update(cases=int(cases), problems=int(problems), wrong=int(wrong))
    total = sum(kinds.values(), Counter[str]())
    print(f"{'':24}{'cases':>10}{'problems':>12}{'cases wrong':>13}")
    for kind, row in [*sorted(kinds.items()), ("all", total)]:
        print(f"{kind:24}{row['cases']:10,}{row['problems']:12,}{row['wrong']:13,}")
    print(f"Wrong elements: {sum(map(int, WRONG_ELEMENTS.findall(output))):,}")
    return total["problems"]


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(2, 2**40), help="the first")
    parser.add_argument("--seconds", type=float, default=20, help="how long to start new testers")
    parser.add_argument("--problems", type=int, default=100_000, help="the least that will do")
    options = parser.parse_args()
    runner = Runner(options)
    print(f"Seeds from {options.seed}", flush=True)
    parts = random_parts()
    numbers = itertools.count()
    results: list[Result] = []

    def may_stop() -> bool:
        found = [CENSUS.findall(result.output) for result in results]
        enough = sum(int(row[2]) for rows in found for row in rows) >= options.problems
        return (enough and runner.elapsed > options.seconds) or any(r.code for r in results)

    def work(_: int) -> None:
        for number in numbers:
            rounds, part = divmod(number, len(parts))
            if rounds > 0 and may_stop():
                return
            tester, dtype = parts[part]
            seed = str(options.seed + rounds)
            command = [*random_tester(options.build, tester, dtype), "--seed", seed]
            results.append(result := runner.run(Job(f"{tester}-{dtype}-{seed}", command)))
            if result.code:
                result.show_failure()

    runner.pool.map(work, range(options.jobs), chunksize=1)
    problems = report(results)
    return runner.finish(problems >= options.problems and not any(r.code for r in results))


if __name__ == "__main__":
    sys.exit(main())
