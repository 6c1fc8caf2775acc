"""Builds transformers' architectures small, and compares covey's attention with their eager code.

It fails if one is wrong, or ends in an error that is no refusal.
"""

import argparse
import json
import multiprocessing
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from . import small, table
from .checkpoints import CHECKPOINTS, judge_checkpoint
from .compare import ERROR, WRONG, Verdict
from .sweep import judge, prepare


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.architectures", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="model types, such as llama; by default, all")
    add("--checkpoints", action="store_true", help="download and compare real checkpoints instead")
    add("--sample", type=int, default=0, help="take this many at random, beside any names")
    add("--seed", type=int, default=0, help="of the sample")
    add("--device", default="cpu")
    add("--processes", type=int, default=1)
    add("--seconds", type=float, default=60, help="the most processor time for one architecture")
    add("--record", type=Path, help="a JSON file of results, which this run makes or updates")
    add("--page", type=Path, help="write the results, with the record's, as the manual's page")
    asked = parser.parse_args()
    known = list(CHECKPOINTS) if asked.checkpoints else small.names()
    if unknown := set(asked.names) - set(known):
        parser.error(f"no model is named {', '.join(sorted(unknown))}")
    if not 0 <= asked.sample <= len(known):
        parser.error(f"--sample must be from 0 to {len(known)}")
    drawn = random.Random(asked.seed).sample(known, asked.sample)
    asked.names = list(dict.fromkeys(asked.names + drawn)) or known
    return asked


def _run(work: Callable[[str], Verdict], asked: argparse.Namespace) -> Iterator[Verdict]:
    setup = partial(prepare, may_download=asked.checkpoints)
    if asked.processes == 1:
        setup()
        yield from map(work, asked.names)
        return
    # A fork inherits the imports, which take longer than most architectures, but cannot use CUDA.
    context = multiprocessing.get_context("fork" if asked.device == "cpu" else "spawn")
    with ProcessPoolExecutor(asked.processes, context, setup) as pool:
        yield from pool.map(work, asked.names)


def main() -> int:
    asked = _arguments()
    work: Callable[[str], Verdict] = partial(judge_checkpoint, device=asked.device)
    if not asked.checkpoints:
        work = partial(judge, device=asked.device, seconds=asked.seconds)
    verdicts: dict[str, Verdict] = {}
    if asked.record and asked.record.exists():
        verdicts = {k: Verdict(*x) for k, x in json.loads(asked.record.read_text()).items()}
    for name, verdict in zip(asked.names, _run(work, asked), strict=True):
        verdicts[name] = verdict
        status, detail, _, inputs, calls, difference = verdict
        print(f"{name}: {status} [{inputs}; {calls} calls; {difference:.0e}] {detail}", flush=True)
        if asked.record:
            asked.record.write_text(json.dumps(verdicts))
    print(table.summary(verdicts))
    if asked.page:
        asked.page.write_text(table.page(verdicts, asked.device))
    return int(any(verdicts[name].status in (WRONG, ERROR) for name in asked.names))


if __name__ == "__main__":
    sys.exit(main())
