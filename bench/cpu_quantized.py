"""Times a product by quantised weights on the CPU, in each format, beside bf16 weights.

Usage: python -m bench.cpu_quantized [--threads N] [--rounds N] [--megabytes N]
"""

import argparse
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from math import ceil
from statistics import median
from typing import Any

import torch
from torch import Tensor

import covey
from bench.harness.formats import FORMATS
from bench.harness.timing import take_cpu_turns

SIDE = 4096
TOKENS = (1, 8, 64, 512)
MOST_DIFFERENCE = 2**-7  # Of a row's norm. The weights and the result may each be rounded to bf16.


@dataclass(frozen=True)
class Variant:
    multiply: Callable[[Tensor, Any], Tensor]
    copies: Iterator[
        Any
    ]  # Of the transposed weights. Each call takes the next, which is not cached.
    values: Tensor  # What they stand for, in f32.

    def run(self, x: Tensor) -> Tensor:
        return self.multiply(x, next(self.copies))


def _by_covey(x: Tensor, weights: Tensor | covey.Quantized) -> Tensor:
    return covey.gemm([x], [weights])[0]


def _copies(weights: Tensor | covey.Quantized, least_bytes: int) -> Iterator[Any]:
    return cycle([deepcopy(weights).mT for _ in range(ceil(least_bytes / weights.data.nbytes))])


def variants(side: int, least_bytes: int) -> dict[str, Variant]:
    """One random square matrix in each format, copied until each takes that many bytes."""
    weights = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).bfloat16()
    plain, values = _copies(weights, least_bytes), weights.float().mT
    found = {
        "torch bf16": Variant(torch.mm, plain, values),
        "covey bf16": Variant(_by_covey, plain, values),
    }
    for name, quantize in FORMATS.items():
        stored = quantize(weights)
        found[name] = Variant(
            _by_covey, _copies(stored, least_bytes), stored.dequantize(torch.float32).mT
        )
    return found


def times_us(each: dict[str, Variant], x: Tensor, rounds: int) -> dict[str, float]:
    for name, variant in each.items():
        expected = x.float() @ variant.values
        difference = float(((variant.run(x) - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not difference <= MOST_DIFFERENCE:
            raise ArithmeticError(f"{name} differs from f32 by {difference:.3g} of a row's size")
    calls = {name: partial(variant.run, x) for name, variant in each.items()}
    return {name: median(times) for name, times in take_cpu_turns(calls, rounds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--megabytes", type=int, default=256, help="of each format; well over the caches' size"
    )
    asked = parser.parse_args()
    torch.set_num_threads(asked.threads)
    each = variants(SIDE, asked.megabytes * 10**6)
    print(f"| tokens | threads | {' | '.join(f'{name} (µs)' for name in each)} |")
    print("|--:" * (2 + len(each)) + "|")
    for tokens in TOKENS:
        times = times_us(each, torch.randn(tokens, SIDE).bfloat16(), asked.rounds)
        cells = " | ".join(f"{time:.0f}" for time in times.values())
        print(f"| {tokens} | {asked.threads} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
