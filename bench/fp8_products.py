"""Times ragged products of two FP8 operands, beside the same products in bf16 and DeepGEMM's.

Usage: python -m bench.fp8_products [CASE ...] [--rounds N]
"""

import copy
import importlib
import statistics
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import covey
from bench.harness.command_line import read_cases_and_rounds, verdict_on
from bench.harness.timing import Job, replayed, take_turns
from bench.suites.ragged import (
    DEEPGEMM_ROW_STEP,
    LEAST_CALLS_PER_GRAPH,
    Call,
    RaggedCase,
    RaggedOperands,
    load_cases,
)

# The bar for each case's speed-up over bf16.
BARS = {"a8-qwen3-up": 1.5, "a8-qwen3-down": 1.3, "a8-deepseek-up": 1.72, "a8-qwen3-decode": 1.8}


class Outcome(NamedTuple):
    us: float
    plain_us: float
    peer_us: float | None
    why_no_peer: str | None


def _deepgemm(case: RaggedCase, a: covey.Quantized, weights: covey.Quantized) -> Call:
    """A decoding case gets its masked layout, in which all groups have room for as many rows."""
    peer, device = importlib.import_module("deep_gemm"), a.device
    rooms = [rows + -rows % DEEPGEMM_ROW_STEP for rows in case.rows]
    if case.in_graph:
        rooms = [max(rooms)] * len(rooms)
    owners = []
    for group, rows in enumerate(case.rows):
        owners += [group] * rows + [-1] * (rooms[group] - rows)
    layout = torch.tensor(owners, dtype=torch.int32, device=device)
    stack = (len(rooms), rooms[0]) if case.in_graph else (len(owners),)

    def padded(x: Tensor) -> Tensor:
        room = x.new_zeros(len(owners), x.shape[1])
        room[layout >= 0] = x
        return room.view(*stack, -1)

    data = padded(a.data.view(torch.uint8)).view(a.data.dtype)
    left = data, padded(a.scales).mT.contiguous().mT  # It would turn them round in each call.
    right = weights.data, weights.scales.contiguous()
    out = torch.empty(*stack, case.n, dtype=torch.bfloat16, device=device)
    if case.in_graph:
        counts = torch.tensor(case.rows, dtype=torch.int32, device=device)
        usual_rows = -(-sum(case.rows) // len(case.rows))
        multiply = partial(
            peer.m_grouped_fp8_fp4_gemm_nt_masked, left, right, out, counts, usual_rows
        )
    else:
        multiply = partial(peer.m_grouped_fp8_fp4_gemm_nt_contiguous, left, right, out, layout)

    def run() -> Tensor:
        multiply()
        return out

    return Call("DeepGEMM", run, lambda output: output.view(-1, case.n)[layout >= 0], True)


def _checked_job(call: Call, judge: RaggedOperands) -> Job:
    output = call.unpad(call.run())
    if fault := judge.fault_in(output, rounds_partial_sums=call.rounds_partial_sums):
        raise ArithmeticError(f"the {call.name} product is wrong: {fault}")
    if judge.case.in_graph and output.is_cuda:
        return replayed(call.run, LEAST_CALLS_PER_GRAPH)
    return Job(call.run, output.device)


@torch.no_grad()
def measure(case: RaggedCase, device: torch.device, rounds: int) -> Outcome:
    """Each case's weights are several times the size of L2, so one set of operands serves."""
    plain = RaggedOperands(case, device)
    a = covey.quantize(plain.a, "e4m3", (1, 128))
    weights = covey.quantize(plain.b.mT, "e4m3", (128, 128))
    decoded = copy.copy(plain)
    decoded.a, decoded.b = a.dequantize(torch.float32), weights.dequantize(torch.float32).mT

    # FP8 tensor cores cut their partial sums short.
    fp8 = Call(
        "FP8", partial(covey.grouped_mm, a, weights.mT, plain.offs), rounds_partial_sums=True
    )
    bf16 = Call("bf16", partial(covey.grouped_mm, plain.a, plain.b, plain.offs))
    jobs = {"fp8": _checked_job(fp8, decoded), "bf16": _checked_job(bf16, plain)}
    why_no_peer = None
    try:
        jobs["peer"] = _checked_job(_deepgemm(case, a, weights), decoded)
    except Exception as error:  # It loads a library and runs a compiler, so it fails in many ways.
        why_no_peer = f"{type(error).__name__}: {error.__cause__ or error}"
    times = take_turns(jobs, rounds, case.floor_us, lambda _name: None)
    medians = {name: statistics.median(each) for name, each in times.items()}
    return Outcome(medians["fp8"], medians["bf16"], medians.get("peer"), why_no_peer)


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, BARS, rounds=5)
    print("| Case | FP8 (µs) | bf16 (µs) | DeepGEMM (µs) | Speed | Bar |")
    print("|---|--:|--:|--:|--:|--:|")
    reasons = set()
    for name in names:
        case = load_cases()[name.removeprefix("a8-")]
        us, plain_us, peer_us, why_no_peer = measure(case, torch.device("cuda"), rounds)
        speed, peer = plain_us / us, f"{peer_us:.1f}" if peer_us else "-"
        verdict = verdict_on(speed, BARS[name])
        row = f"| {name} | {us:.1f} | {plain_us:.1f} | {peer} | {speed:.2f}x | {verdict} |"
        print(row, flush=True)
        reasons.add(why_no_peer)
    for reason in sorted(filter(None, reasons)):
        print(f"\nDeepGEMM was not timed. {reason}")


if __name__ == "__main__":
    main()
