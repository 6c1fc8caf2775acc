"""Checks, then times, each variant on one CPU case, at equal numbers of threads.

It must not run in a forked process, where covey would use its own threads and not torch's.
"""

import platform
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import covey
from bench import attention_suite, attention_variants, cpu_blas, cpu_timing
from bench.attention_operands import AttentionOperands
from bench.cpu_cases import CpuCase
from bench.list_cases import ListCase
from bench.list_operands import Operands, poison
from bench.list_variants import torch_loop
from bench.peer_library import MissingPeerError
from bench.results import CPU_VARIANTS, CaseResult, Entry, Environment, timed_entry
from bench.worker import common_versions

CPU = torch.device("cpu")
ATTENTION_VARIANTS = ("covey", "torch")

# From a variant to its call's name, the call, and any fault in its result.
Attempt = Callable[[str], tuple[str, Callable[[], object], str | None]]


def environment() -> Environment:
    model = re.search(
        r"^cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.+)$",
        Path("/proc/cpuinfo").read_text(),
        re.MULTILINE,
    )
    # A virtual machine may hide the name, but leaves the numbers.
    processor = f"{model[3]} (family {model[1]}, model {model[2]})" if model else platform.machine()
    return {"device": processor, "versions": common_versions() | cpu_blas.versions()}


def _list_attempt(case: ListCase, blas_loop: Path) -> Attempt:
    operands = Operands(case, CPU)
    out = operands.new_outputs()

    def named_call(variant: str) -> tuple[str, Callable[[], object]]:
        if variant == "covey":
            plan = covey.plan(operands.a, operands.b, out=out)
            return ", ".join(sorted(set(plan.explain()))), plan.run
        if variant == "mkl":
            return "cblas_?gemm_batch", cpu_blas.mkl_batch(operands, out)
        if variant == "openblas":
            return "cblas_?gemm", cpu_blas.openblas_loop(operands, out, blas_loop)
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
    call = attention_variants.call_of(variant, operands)
    return call.name, call.run, attention_suite.checked_job(call, operands)[1]


def _run_measure(attempt: Attempt, variants: list[str], rounds: int) -> dict[str, Entry]:
    """A variant that is missing, refuses the case or gets it wrong is reported and not timed."""
    entries: dict[str, Entry] = {}
    calls = {}
    for variant in variants:
        try:
            name, call, fault = attempt(variant)
        except (MissingPeerError, NotImplementedError) as error:
            absent = "missing" if isinstance(error, MissingPeerError) else "refused"
            entries[variant] = {"absent": absent, "reason": str(error)}
            continue
        entries[variant] = {"kernel": name, "threads": torch.get_num_threads()}
        if fault:
            entries[variant] |= {"absent": "wrong", "reason": fault}
        else:
            calls[variant] = call
    for variant, times in cpu_timing.rounds_us(calls, rounds).items():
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
        "problems": case.problems,
        "floor_us": None,
        "measures": measures,
        "targets": {},
    }
