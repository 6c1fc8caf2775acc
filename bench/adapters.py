"""Times covey.lora beside a gather and bmm, each adding into the output, in a CUDA graph.

Usage: python -m bench.adapters [CASE ...] [--rounds N]
"""

import itertools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import covey
from bench.harness.command_line import read_cases_and_rounds, verdict_on
from bench.harness.timing import Job, replayed, take_turns

SCALE = 0.5
ROTATED_BYTES = 128 << 20  # Layers take turns until they pass L2, as a model's do.
MOST_LAYERS = 32
ROUNDINGS = 2


class Case(NamedTuple):
    requests: int
    length: int
    rank: int = 16
    k: int = 4096
    n: int = 4096
    adapters: int = 32
    dtype: torch.dtype = torch.bfloat16
    is_shuffled: bool = False  # For covey alone. torch always gets each request's tokens together.
    bar: float | None = None


CASES = {
    "lora-64x1": Case(64, 1, bar=2.5),
    "lora-32x512": Case(32, 512, bar=1.1),
    "1x1": Case(1, 1),
    "1x1-rank-128": Case(1, 1, rank=128),
    "64x1-rank-8": Case(64, 1, rank=8),
    "64x1-rank-64": Case(64, 1, rank=64),
    "64x1-up": Case(64, 1, n=14336),
    "64x1-down": Case(64, 1, k=14336),
    "64x1-f32": Case(64, 1, dtype=torch.float32),
    "512x1": Case(512, 1),
    "4x128": Case(4, 128),
    "4x128-rank-64": Case(4, 128, rank=64),
    "8x512": Case(8, 512),
    "32x512-shuffled": Case(32, 512, is_shuffled=True),
    "32x512-rank-12": Case(32, 512, rank=12),
    "32x512-rank-64": Case(32, 512, rank=64),
    "32x512-rank-128": Case(32, 512, rank=128),
    "32x512-rank-256": Case(32, 512, rank=256),
    "32x512-1024-wide": Case(32, 512, k=1024, n=1024),
    "32x512-up": Case(32, 512, n=14336),
    "32x512-down": Case(32, 512, k=14336),
    "32x512-f32": Case(32, 512, dtype=torch.float32),
    "32x512-rank-64-f32": Case(32, 512, rank=64, dtype=torch.float32),
}


class Layer:
    def __init__(self, case: Case, device: torch.device) -> None:
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=case.dtype, device=device)

        tokens = case.requests * case.length
        self.x, self.out = normal(tokens, case.k), normal(tokens, case.n)
        self.a = normal(case.adapters, case.rank, case.k) / math.sqrt(case.k)
        self.b = normal(case.adapters, case.n, case.rank) / math.sqrt(case.rank)
        self.of_request = torch.randint(case.adapters, (case.requests,), device=device)
        self.in_order = self.of_token = self.of_request.repeat_interleave(case.length)
        if case.is_shuffled:
            self.of_token = self.in_order[torch.randperm(tokens, device=device)]

    def with_covey(self) -> None:
        covey.lora(self.x, self.of_token, self.a, self.b, scale=SCALE, out=self.out)

    def with_torch(self) -> None:
        x, out = (y.view(len(self.of_request), -1, y.shape[1]) for y in (self.x, self.out))
        shrunk = torch.bmm(x, self.a[self.of_request].mT)
        out.baddbmm_(shrunk, self.b[self.of_request].mT, alpha=SCALE)

    def check(self) -> None:
        ours = covey.lora(self.x, self.in_order, self.a, self.b, scale=SCALE, out=self.out.clone())
        self.with_torch()
        error = torch.dist(ours.float(), self.out.float()) / self.out.float().square().sum().sqrt()
        # A sum of thousands of terms in float32 loses more than its last rounding does.
        if not error <= max(ROUNDINGS * torch.finfo(ours.dtype).eps, 1e-5):
            raise ArithmeticError(f"covey's result is {error:.1%} off torch's")


def layers_of(case: Case, device: torch.device) -> list[Layer]:
    rows = case.requests * case.length + case.rank * min(case.requests, case.adapters)
    count = math.ceil(ROTATED_BYTES / (rows * (case.k + case.n) * case.dtype.itemsize))
    layers = [Layer(case, device) for _ in range(min(count, MOST_LAYERS))]
    layers[0].check()
    return layers


def job_of(layers: list[Layer], call: Callable[[Layer], None]) -> Job:
    turns = itertools.cycle(layers)
    return replayed(lambda: call(next(turns)), max(len(layers), 4))


def measure(case: Case, device: torch.device, rounds: int) -> list[float]:
    """covey's microseconds, and then torch's."""
    layers = layers_of(case, device)
    jobs = {"covey": job_of(layers, Layer.with_covey), "torch": job_of(layers, Layer.with_torch)}
    return [statistics.median(x) for x in take_turns(jobs, rounds, 0, lambda _name: None).values()]


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=5)
    torch.manual_seed(0)
    print("| Case | covey (µs) | torch (µs) | Speed | Bar |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        ours, theirs = measure(CASES[name], torch.device("cuda"), rounds)
        verdict = verdict_on(theirs / ours, CASES[name].bar)
        print(
            f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}x | {verdict} |", flush=True
        )


if __name__ == "__main__":
    main()
