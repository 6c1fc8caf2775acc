"""Times covey.quantize, beside a copy that moves as many bytes.

Usage: python -m bench.quantizing [CASE ...] [--rounds N]
"""

import statistics
from functools import partial
from typing import Any, NamedTuple

import torch

import covey
from bench.harness.command_line import read_cases_and_rounds
from bench.harness.timing import Job, replayed, take_turns

SHAPE = 16384, 7168  # In 16 bits it is several times an H100's L2 cache.
# The element, the block, the scales' dtype and the input's.
CASES: dict[str, Any] = {
    "fp8-1x128": ("e4m3", (1, 128), torch.float32, torch.bfloat16),
    "fp8-1x128-f32": ("e4m3", (1, 128), torch.float32, torch.float32),
    "fp8-128x128": ("e4m3", (128, 128), torch.float32, torch.bfloat16),
    "fp8-row": ("e4m3", (1, -1), torch.float32, torch.bfloat16),
    "fp8-tensor": ("e4m3", (-1, -1), torch.float32, torch.bfloat16),
    "mxfp4": ("e2m1", (1, 32), torch.float8_e8m0fnu, torch.bfloat16),
    "nvfp4": ("e2m1", (1, 16), torch.float8_e4m3fn, torch.bfloat16),
    "int4": ("int4", (1, 128), torch.bfloat16, torch.bfloat16),
}


class Outcome(NamedTuple):
    us: float
    copy_us: float
    bytes: int  # Of the input, counted once, and of the results.


def measure(name: str, shape: tuple[int, int], device: torch.device, rounds: int) -> Outcome:
    element, block, scale_dtype, dtype = CASES[name]
    x = torch.randn(shape, dtype=dtype, device=device)
    quantize = partial(covey.quantize, x, element, block, scale_dtype=scale_dtype)
    result = quantize()
    if not (result.dequantize(dtype) - x).float().norm() < 0.2 * x.float().norm():
        raise ArithmeticError(f"{name} is wrong")
    moved = x.nbytes + result.data.nbytes + result.scales.nbytes
    source, target = (x.new_zeros(moved // 2, dtype=torch.uint8) for _ in range(2))
    calls: dict[str, Any] = {"quantize": quantize, "copy": partial(target.copy_, source)}
    jobs = {
        title: replayed(call, 4) if device.type == "cuda" else Job(call, device)
        for title, call in calls.items()
    }
    times = take_turns(jobs, rounds, 0, lambda _name: None)
    return Outcome(statistics.median(times["quantize"]), statistics.median(times["copy"]), moved)


def main() -> None:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=5)
    print("| Case | quantize (µs) | Copy (µs) | Speed | GB/s |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        us, copy_us, moved = measure(name, SHAPE, torch.device("cuda"), rounds)
        rates = f"{copy_us / us:.2f}x | {moved / us / 1e3:.0f}"
        print(f"| {name} | {us:.1f} | {copy_us:.1f} | {rates} |", flush=True)


if __name__ == "__main__":
    main()
