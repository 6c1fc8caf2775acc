"""Lists and attentions on the CPU, with every variant on equal numbers of threads.

It must not run in a forked process, where covey would use its own threads and not torch's.
"""

import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import covey
from bench.harness.checking import poison
from bench.harness.results import (
    CPU_MEASURES,
    CPU_VARIANTS,
    CaseResult,
    Entry,
    Environment,
    MissingPeerError,
    absent_entry,
    timed_entry,
)
from bench.harness.supervisor import common_versions
from bench.harness.timing import take_cpu_turns
from bench.peers import blas
from bench.suites.attention import AttentionCase, AttentionOperands, call_of, checked_job
from bench.suites.lists import ListCase, Operands, torch_loop

LARGE_SIDE = 2048
# One thread takes seconds over the whole batch.
SEQUENCES_ON_ONE_THREAD = 32
CPU = torch.device("cpu")
ATTENTION_VARIANTS = ("covey", "torch")
# From a variant to its call's name, the call, and any fault in its result.
Attempt = Callable[[str], tuple[str, Callable[[], object], str | None]]


@dataclass(frozen=True)
class CpuCase:
    work: ListCase | AttentionCase
    measures: tuple[str, ...] = tuple(CPU_MEASURES)

    @property
    def name(self) -> str:
        return f"cpu-{self.work.name}"


def derive(
    lists: Mapping[str, ListCase], attentions: Mapping[str, AttentionCase]
) -> dict[str, CpuCase]:
    bert = replace(attentions["bert-256"], dtype="f32")
    first = bert.q_lengths[:SEQUENCES_ON_ONE_THREAD]
    short_bert = replace(bert, name=f"bert-{len(first)}", q_lengths=first, k_lengths=first)
    cases = [
        CpuCase(lists["f32-128"]),
        CpuCase(lists["f64-512"]),
        CpuCase(ListCase("square", "f32", [(LARGE_SIDE, LARGE_SIDE, LARGE_SIDE)])),
        CpuCase(short_bert, ("cpu-one",)),
        CpuCase(bert, ("cpu-all",)),
        CpuCase(ListCase("bf16-groups", "bf16", [(m, 1024, 1024) for m in range(64, 185, 8)])),
        CpuCase(ListCase("bf16-square", "bf16", [(LARGE_SIDE, LARGE_SIDE, LARGE_SIDE)])),
        CpuCase(ListCase("bf16-rows", "bf16", [(1, 1024, 1024)] * 16)),
        CpuCase(AttentionCase("bf16-attention", "bf16", 12, 12, 64, [512] * 8, [512] * 8)),
    ]
    return {case.name: case for case in cases}


def environment() -> Environment:
    model = re.search(
        r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.+)$",
        Path("/proc/cpuinfo").read_text(),
        re.MULTILINE,
    )
    # A virtual machine may hide the name, but leaves the numbers.
    processor = f"{model[3]} (family {model[1]}, model {model[2]})" if model else platform.machine()
    return {"device": processor, "versions": common_versions() | blas.versions()}


def _list_attempt(case: ListCase, blas_loop: Path) -> Attempt:
    operands = Operands(case, CPU)
    out = operands.new_outputs()

    def named_call(variant: str) -> tuple[str, Callable[[], object]]:
        if variant == "covey":
            plan = covey.plan(operands.a, operands.b, out=out)
            return ", ".join(sorted(set(plan.explain()))), plan.run
        if variant == "mkl":
            return "cblas_?gemm_batch", blas.mkl_batch(case.dtype, operands.a, operands.b, out)
        if variant == "openblas":
            loop = blas.openblas_loop(case.dtype, operands.a, operands.b, out, blas_loop)
            return "cblas_?gemm", loop
        return "torch.mm", partial(torch_loop, operands.a, operands.b, out)

    def attempt(variant: str) -> tuple[str, Callable[[], object], str | None]:
        name, call = named_call(variant)
        poison(out)
        call()
        return name, call, operands.fault_in(out)

    return attempt


def _attention_attempt(
    operands: AttentionOperands, variant: str
) -> tuple[str, Callable[[], object], str | None]:
    call = call_of(variant, operands)
    return call.name, call.run, checked_job(call, operands)[1]


def _run_measure(attempt: Attempt, variants: list[str], rounds: int) -> dict[str, Entry]:
    """A variant that is missing, refuses the case or gets it wrong is reported and not timed."""
    entries: dict[str, Entry] = {}
    calls = {}
    for variant in variants:
        try:
            name, call, fault = attempt(variant)
        except (MissingPeerError, NotImplementedError) as error:
            entries[variant] = absent_entry(error)
            continue
        entries[variant] = {"kernel": name, "threads": torch.get_num_threads()}
        if fault:
            entries[variant] |= {"absent": "wrong", "reason": fault}
        else:
            calls[variant] = call
    for variant, times in take_cpu_turns(calls, rounds).items():
        entries[variant] |= timed_entry(times)
    return entries


def run_case(case: CpuCase, chosen: list[str], rounds: int, blas_loop: Path) -> CaseResult:
    variants = [name for name in CPU_VARIANTS if name in chosen]
    if isinstance(case.work, ListCase):
        attempt = _list_attempt(case.work, blas_loop)
    else:
        attempt = partial(_attention_attempt, AttentionOperands(case.work, CPU))
        variants = [name for name in variants if name in ATTENTION_VARIANTS]

    all_threads = torch.get_num_threads()
    measures = {}
    try:
        for measure in case.measures:
            torch.set_num_threads(1 if measure == "cpu-one" else all_threads)
            measures[measure] = _run_measure(attempt, variants, rounds)
    finally:
        torch.set_num_threads(all_threads)
    return {
        "name": case.name,
        "dtype": case.work.dtype,
        "problems": case.work.problems,
        "floor_us": None,
        "measures": measures,
        "targets": {},
    }
