"""Times an expert layer on quantised weights, beside the same layer on bf16 ones and Humming's.

Usage: python -m bench.quantized [CASE ...] [--rounds N]
"""

import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import covey
from bench.harness.checking import DTYPES
from bench.harness.command_line import read_cases_and_rounds, verdict_on
from bench.harness.formats import FORMATS
from bench.harness.results import MissingPeerError
from bench.harness.timing import Job, replayed, take_turns
from bench.peers import humming
from bench.suites.experts import ExpertsCase, ExpertsOperands, load_cases

Stack = Tensor | covey.Quantized
FP8_ACTIVATIONS = "-a8"  # After a format's name.
# By format and tokens, the bar for the speed-up over bf16, if there is one.
BARS: dict[str, dict[int, float | None]] = {
    "fp8": {1: 1.35, 32: 1.85, 512: 1.72, 8192: None},
    "fp8-a8": {1: None, 32: None, 512: None, 8192: 1.35},
    "mxfp4": {1: 1.35, 32: 2.8, 512: 2.2, 8192: 0.8},
    "nvfp4": {1: None, 32: None, 512: None, 8192: None},
    "int4": {1: 1.35, 32: 2.7, 512: 2.15, 8192: 0.75},
}
CASES = {f"{name}-{tokens}": (name, tokens) for name, bars in BARS.items() for tokens in bars}


class Outcome(NamedTuple):
    us: float
    plain_us: float
    humming_us: dict[str, float]  # By way of running it.
    reasons: list[str]  # Why Humming, or one of its ways, is not timed.


def _run_batches(
    operands: ExpertsOperands, gate_up: Stack, down: Stack, *, in_fp8: bool = False
) -> list[Tensor]:
    return [
        covey.experts(*batch, gate_up, down, quantize_activations=in_fp8)
        for batch in operands.batches
    ]


def _run_peer(operands: ExpertsOperands, layer: humming.Layer) -> list[Tensor]:
    return [layer(*batch) for batch in operands.batches]


def _fp8_fault_in(operands: ExpertsOperands, results: Sequence[Tensor]) -> str | None:
    error = operands.worst_token_error(results[0])
    return None if error <= torch.finfo(torch.float8_e4m3fn).eps else f"a token is {error:.0%} off"


def _checked_job(
    name: str, call: Callable[[], list[Tensor]], operands: ExpertsOperands, *, in_fp8: bool = False
) -> Job:
    fault_in = partial(_fp8_fault_in, operands) if in_fp8 else operands.fault_in
    if fault := fault_in(call()[:1]):
        raise ArithmeticError(f"the {name} layer is wrong: {fault}")
    device = operands.device
    job = replayed(call, 1) if device.type == "cuda" else Job(call, device)
    return replace(job, calls_per_run=len(operands.batches))


def _humming_jobs(
    operands: ExpertsOperands, format_name: str, stored: Sequence[covey.Quantized]
) -> tuple[dict[str, Job], list[str]]:
    """Also the reasons for what is left out. Humming refuses with errors of many types."""
    case, (gate_up, down) = operands.case, stored
    try:
        layers = humming.layers(gate_up, down, DTYPES[case.dtype], case.tokens * case.top_k)
    except MissingPeerError as error:
        return {}, [f"Humming is not timed: {error}"]
    except Exception as error:
        return {}, [f"Humming is not timed on {format_name}: {error!r}"]
    jobs, reasons = {}, []
    for way, layer in layers.items():
        try:
            jobs[way] = _checked_job(way, partial(_run_peer, operands, layer), operands)
        except Exception as error:
            reasons.append(f"Humming's {way} layer is not timed on {format_name}: {error!r}")
    return jobs, reasons


@torch.no_grad()
def measure(layer: ExpertsCase, format_name: str, device: torch.device, rounds: int) -> Outcome:
    """The plain layer has the quantised one's values, so one check serves all."""
    operands = ExpertsOperands(layer, device)
    plain = operands.gate_up, operands.down
    in_fp8 = format_name.endswith(FP8_ACTIVATIONS)
    stored = [FORMATS[format_name.removesuffix(FP8_ACTIVATIONS)](stack) for stack in plain]
    for stack, quantized in zip(plain, stored, strict=True):
        stack.copy_(quantized.dequantize(stack.dtype))

    quantised = partial(_run_batches, operands, *stored, in_fp8=in_fp8)
    jobs = {
        "quantised": _checked_job("quantised", quantised, operands, in_fp8=in_fp8),
        "bf16": _checked_job("bf16", partial(_run_batches, operands, *plain), operands),
    }
    peers, reasons = ({}, []) if in_fp8 else _humming_jobs(operands, format_name, stored)
    times = take_turns(jobs | peers, rounds, layer.floor_us, lambda _name: None)
    us = {name: statistics.median(times[name]) for name in times}
    return Outcome(us["quantised"], us["bf16"], {way: us[way] for way in peers}, reasons)


def _humming_cells(outcome: Outcome) -> str:
    if not outcome.humming_us:
        return "- | -"
    us, way = min((us, way) for way, us in outcome.humming_us.items())
    return f"{us:.1f} ({way}) | {us / outcome.us:.2f}x"


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=5)
    print("| Case | Quantised (µs) | bf16 (µs) | Speed | Bar | Humming (µs) | Speed over Humming |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    explained: set[str] = set()
    for name in names:
        format_name, tokens = CASES[name]
        layer = replace(load_cases()["experts-1"], tokens=tokens)
        outcome = measure(layer, format_name, torch.device("cuda"), rounds)
        for reason in outcome.reasons:
            if reason not in explained:
                explained.add(reason)
                print(reason, file=sys.stderr)
        us, plain_us = outcome.us, outcome.plain_us
        speed, bar = plain_us / us, BARS[format_name][tokens]
        verdict = verdict_on(speed, bar)
        cells = f"{name} | {us:.1f} | {plain_us:.1f} | {speed:.2f}x | {verdict}"
        print(f"| {cells} | {_humming_cells(outcome)} |", flush=True)


if __name__ == "__main__":
    main()
