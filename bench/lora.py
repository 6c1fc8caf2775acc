"""Times a LoRA training step on an expert layer: PEFT's own, and the same after covey takes over.

Usage: python -m bench.lora [CASE ...] [--rounds N]
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn

import covey.hf
from bench.harness.command_line import read_cases_and_rounds
from bench.harness.timing import Job, take_turns
from bench.suites.experts import ROUNDINGS, ExpertsCase, ExpertsOperands, load_cases, new_module

CASES = {"rank-16": 16, "rank-64": 64}
HEADING = (
    "| Case | covey (µs) | {0} (µs) | Speed | covey (MB) | {0} (MB) |\n|---|--:|--:|--:|--:|--:|"
)


class Outcome(NamedTuple):
    us: float
    peak_bytes: int  # The most that a step adds. 0 on the CPU.


class Step:
    """Both stacks are frozen, and each has an adapter. Every Step draws the same ones."""

    def __init__(self, implementation: str, operands: ExpertsOperands, rank: int) -> None:
        holder: Any = nn.Module()
        holder.experts = new_module(implementation, operands)
        stacks = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(
            r=rank, target_modules=[], target_parameters=stacks, init_lora_weights=False
        )
        torch.manual_seed(0)
        peft.inject_adapter_in_model(config, holder)
        if implementation == "covey":
            covey.hf.take_over_lora(holder)
        self._module, self._operands = holder.experts, operands

    def __call__(self) -> list[Tensor]:
        batch = self._operands.batches[0]
        out = self._module(*batch)
        factors = [x for x in self._module.parameters() if x.requires_grad]
        inputs = batch.hidden, batch.top_k_weights, *factors
        return [out.detach(), *torch.autograd.grad(out, inputs, self._operands.d_out)]


def _peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def outcomes_of(
    steps: Sequence[Callable[[], object]], device: torch.device, rounds: int, floor_us: float = 0
) -> list[Outcome]:
    jobs = {str(at): Job(step, device) for at, step in enumerate(steps)}
    times = take_turns(jobs, rounds, floor_us, lambda _name: None)
    return [Outcome(statistics.median(times[x]), _peak_bytes(jobs[x].run, device)) for x in jobs]


def row_of(name: str, ours: Outcome, theirs: Outcome) -> str:
    return (
        f"| {name} | {ours.us:.0f} | {theirs.us:.0f} | {theirs.us / ours.us:.2f}x "
        f"| {ours.peak_bytes / 1e6:.0f} | {theirs.peak_bytes / 1e6:.0f} |"
    )


def _check(ours: Step, theirs: Step) -> None:
    for at, (found, expected) in enumerate(zip(ours(), theirs(), strict=True)):
        error = torch.dist(found.float(), expected.float()) / expected.float().square().sum().sqrt()
        if not error <= ROUNDINGS * torch.finfo(found.dtype).eps:
            raise ArithmeticError(f"covey's result number {at} is {error:.1%} off PEFT's")


def measure(case: ExpertsCase, rank: int, device: torch.device, rounds: int) -> list[Outcome]:
    """covey's, and then PEFT's."""
    operands = ExpertsOperands(replace(case, train=True), device)
    steps = [Step(name, operands, rank) for name in ("covey", "grouped_mm")]
    _check(*steps)
    return outcomes_of(steps, device, rounds, case.floor_us)


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=5)
    print(HEADING.format("PEFT"))
    for name in names:
        case = load_cases()["experts-8192-train"]
        print(row_of(name, *measure(case, CASES[name], torch.device("cuda"), rounds)), flush=True)


if __name__ == "__main__":
    main()
