"""Times an expert layer on quantised weights, beside the same layer on bf16 ones.

Usage: python -m bench.quantized [CASE ...] [--rounds N]
"""

import statistics
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import covey
from bench.harness.command_line import read_cases_and_rounds
from bench.harness.formats import FORMATS
from bench.harness.timing import Job, replayed, take_turns
from bench.suites.experts import ExpertsCase, ExpertsOperands, load_cases

Stack = Tensor | covey.Quantized
# By format and tokens, the bar for the speed-up over bf16, if there is one.
BARS: dict[str, dict[int, float | None]] = {
    "fp8": {1: 1.35, 32: 1.85, 512: 1.72, 8192: None},
    "mxfp4": {1: 1.35, 32: 2.8, 512: 2.2, 8192: 0.8},
    "nvfp4": {1: None, 32: None, 512: None, 8192: None},
    "int4": {1: 1.35, 32: 2.7, 512: 2.15, 8192: 0.75},
}
CASES = {f"{name}-{tokens}": (name, tokens) for name, bars in BARS.items() for tokens in bars}


class Outcome(NamedTuple):
    us: float
    plain_us: float


def _run_batches(operands: ExpertsOperands, gate_up: Stack, down: Stack) -> list[Tensor]:
    return [covey.experts(*batch, gate_up, down) for batch in operands.batches]


@torch.no_grad()
def measure(layer: ExpertsCase, format_name: str, device: torch.device, rounds: int) -> Outcome:
    """The plain layer has the quantised one's values, so one check serves both."""
    operands = ExpertsOperands(layer, device)
    plain = operands.gate_up, operands.down
    stored = [FORMATS[format_name](stack) for stack in plain]
    for stack, quantized in zip(plain, stored, strict=True):
        stack.copy_(quantized.dequantize(stack.dtype))

    calls = {
        "quantised": partial(_run_batches, operands, *stored),
        "bf16": partial(_run_batches, operands, *plain),
    }
    jobs = {}
    for name, call in calls.items():
        if fault := operands.fault_in(call()[:1]):
            raise ArithmeticError(f"the {name} layer is wrong: {fault}")
        job = replayed(call, 1) if device.type == "cuda" else Job(call, device)
        jobs[name] = replace(job, calls_per_run=len(operands.batches))
    times = take_turns(jobs, rounds, layer.floor_us, lambda _name: None)
    return Outcome(*(statistics.median(times[name]) for name in calls))


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=5)
    print("| Case | Quantised (µs) | bf16 (µs) | Speed | Bar |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        format_name, tokens = CASES[name]
        layer = replace(load_cases()["experts-1"], tokens=tokens)
        us, plain_us = measure(layer, format_name, torch.device("cuda"), rounds)
        speed, bar = plain_us / us, BARS[format_name][tokens]
        verdict = f"{bar}x {'met' if speed >= bar else 'missed'}" if bar else "-"
        print(f"| {name} | {us:.1f} | {plain_us:.1f} | {speed:.2f}x | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
