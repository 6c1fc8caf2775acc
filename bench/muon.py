"""Times one step of covey.optim.Muon on a model's float32 matrices, beside torch.optim.Muon.

Usage: python -m bench.muon [CASE ...] [--rounds N]
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import covey
from bench.harness.command_line import read_cases_and_rounds, verdict_on
from bench.harness.timing import Job, scratch_bytes, take_turns

# Each of the fifteen products rounds to bfloat16, and later steps magnify that.
MOST_DIFFERENCE = 0.05


class Case(NamedTuple):
    layer: Sequence[tuple[int, ...]]
    layers: int
    bar: float | None = None


def llama_layer(hidden: int, kv: int, width: int) -> list[tuple[int, int]]:
    attention = [(hidden, hidden), (kv, hidden), (kv, hidden), (hidden, hidden)]
    return [*attention, (width, hidden), (width, hidden), (hidden, width)]


CASES = {
    "muon-gpt2": Case([(768, 2304), (768, 768), (768, 3072), (3072, 768)], 12, bar=3.5),
    "muon-llama-1b": Case(llama_layer(2048, 512, 8192), 16, bar=1.3),
    "muon-llama-8b-layer": Case(llama_layer(4096, 1024, 14336), 1),
    "muon-qwen3-experts": Case([(128, 1536, 2048), (128, 2048, 768)], 1),
}


class Outcome(NamedTuple):
    us: float
    scratch_bytes: int  # 0 on the CPU.


def _with_gradient(gradient: Tensor) -> Tensor:
    parameter = torch.zeros_like(gradient)
    parameter.grad = gradient
    return parameter


def _check(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    for at, (found, expected) in enumerate(zip(ours, theirs, strict=True)):
        difference = torch.dist(found, expected) / expected.norm()
        if not difference <= MOST_DIFFERENCE:
            raise ArithmeticError(f"covey's update number {at} is {difference:.1%} off torch's")


def _matrices(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [matrix for x in tensors for matrix in x.view(-1, *x.shape[-2:])]


def measure(case: Case, device: torch.device, rounds: int) -> list[Outcome]:
    """covey's, and then torch's, which gets a stack's matrices as separate parameters."""
    torch.manual_seed(0)
    gradients = [torch.randn(x, device=device) for _ in range(case.layers) for x in case.layer]
    ours, theirs = ([*map(_with_gradient, x)] for x in (gradients, _matrices(gradients)))
    steps = {"covey": covey.optim.Muon(ours).step, "torch": torch.optim.Muon(theirs).step}
    for step in steps.values():
        step()
    _check(_matrices(ours), theirs)
    jobs = {name: Job(step, device) for name, step in steps.items()}
    times = take_turns(jobs, rounds, 0, lambda _name: None)
    return [
        Outcome(statistics.median(times[name]), scratch_bytes(step) if device.type == "cuda" else 0)
        for name, step in steps.items()
    ]


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=5)
    print("| Case | covey (ms) | torch (ms) | Speed | Bar | covey (MiB) | torch (MiB) |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        ours, theirs = measure(CASES[name], torch.device("cuda"), rounds)
        speed = theirs.us / ours.us
        print(
            f"| {name} | {ours.us / 1e3:.1f} | {theirs.us / 1e3:.1f} | {speed:.2f}x "
            f"| {verdict_on(speed, CASES[name].bar)} "
            f"| {ours.scratch_bytes / 2**20:.0f} | {theirs.scratch_bytes / 2**20:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
