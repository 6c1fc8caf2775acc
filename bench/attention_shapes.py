"""Times scaled_dot_product_attention at many dims and lengths, beside torch and FlashAttention-4.

Usage: python -m bench.attention_shapes [CASE ...] [--rounds N]
"""

import importlib
import importlib.util
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import covey
from bench.harness.command_line import read_cases_and_rounds, verdict_on
from bench.harness.timing import Job, take_turns
from bench.scores import TIMES_TORCHS_ERROR, Attend, relative_error

FLASH4 = "FlashAttention-4"


class Case(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    dim: int
    v_dim: int
    causal: bool = False
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False
    bar: float | None = None


def _passes(name: str, case: Case, bar: float | None, bwd_bar: float | None) -> dict[str, Case]:
    return {name: case._replace(bar=bar), f"{name}:bwd": case._replace(backward=True, bar=bwd_bar)}


def _long(dim: int, bar: float, bwd_bar: float) -> dict[str, Case]:
    return _passes(f"long-d{dim}", Case(4, 8192, 8192, 16, dim, dim, causal=True), bar, bwd_bar)


CASES = {
    **_long(64, 1.15, 1.25),
    **_long(96, 1.35, 1.3),
    **_long(128, 1.15, 1.14),
    **_long(256, 1.12, 1.0),
    **_passes("d40", Case(4, 4096, 4096, 8, 40, 40), 0.95, 0.95),
    **_passes("d160", Case(4, 4096, 4096, 8, 160, 160), 0.95, 0.95),
    **_passes("d192-v128", Case(2, 4096, 4096, 32, 192, 128, causal=True), 0.95, 0.95),
    **_passes("d36", Case(8, 1024, 1024, 16, 36, 36), None, 0.95),
    **_passes("windows-49", Case(4096, 49, 49, 3, 32, 32), 0.95, None),
    **_passes("keys-77", Case(16, 4096, 77, 8, 40, 40), None, 0.95),
    **_passes("f32", Case(8, 1024, 1024, 8, 128, 128, dtype=torch.float32), 0.95, 0.95),
}


def _flash4(q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool) -> Tensor:
    attend = importlib.import_module("flash_attn.cute").flash_attn_func
    out: Tensor = attend(*(x.transpose(1, 2) for x in (q, k, v)), causal=is_causal)[0]
    return out.transpose(1, 2)


def _variants(case: Case) -> dict[str, Attend]:
    variants: dict[str, Attend] = {
        "covey": covey.scaled_dot_product_attention,
        "torch": scaled_dot_product_attention,
    }
    is_installed = importlib.util.find_spec("flash_attn") and importlib.util.find_spec(
        "flash_attn.cute"
    )
    if is_installed and case.dtype.itemsize == 2 and case.dim % 8 == 0:
        variants[FLASH4] = _flash4
    return variants


def _call(attend: Attend, case: Case, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """The tensors are d_out, q, k and v. A backward case runs its forward pass now."""
    leaves = [x.detach().requires_grad_(case.backward) for x in tensors[1:]]
    forward = partial(attend, *leaves, is_causal=case.causal)
    if not case.backward:
        return lambda: [forward()]
    return partial(torch.autograd.grad, forward(), leaves, tensors[0], retain_graph=True)


class Outcome(NamedTuple):
    """The error is against f64, in the batch's last member and head."""

    us: float
    error: float


def measure(case: Case, device: torch.device, rounds: int) -> dict[str, Outcome]:
    def last(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [x[-1:, -1:].double() for x in tensors]

    torch.manual_seed(0)
    tokens = case.queries, case.queries, case.keys, case.keys
    tensors = [
        torch.randn(case.batch, case.heads, length, dim, dtype=case.dtype, device=device)
        for length, dim in zip(tokens, (case.v_dim, case.dim, case.dim, case.v_dim), strict=True)
    ]
    with sdpa_kernel(SDPBackend.MATH):
        exact = _call(scaled_dot_product_attention, case, last(tensors))()
    calls = {name: _call(attend, case, tensors) for name, attend in _variants(case).items()}
    errors = {name: relative_error(last(call()), exact) for name, call in calls.items()}
    jobs = {name: Job(call, device) for name, call in calls.items()}
    times = take_turns(jobs, rounds, 0, lambda _name: None, short=True)
    return {name: Outcome(statistics.median(times[name]), errors[name]) for name in calls}


def main() -> int:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=3)
    print(f"| Case | covey | torch | {FLASH4} | Speed | Bar | covey's error | torch's error |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    all_exact = True
    for name in names:
        found = measure(CASES[name], torch.device("cuda"), rounds)
        ours, torchs = found["covey"], found["torch"]
        all_exact &= ours.error <= TIMES_TORCHS_ERROR * torchs.error
        flash4 = f"{found[FLASH4].us:.0f}" if FLASH4 in found else "-"
        speed = torchs.us / ours.us
        print(
            f"| {name} | {ours.us:.0f} | {torchs.us:.0f} | {flash4} | {speed:.2f}x "
            f"| {verdict_on(speed, CASES[name].bar)} | {ours.error:.1e} | {torchs.error:.1e} |",
            flush=True,
        )
    return int(not all_exact)


if __name__ == "__main__":
    sys.exit(main())
