"""Times scaled_dot_product_attention with dropout, biases and masks, beside torch's back ends.

Usage: python -m bench.scores [CASE ...] [--rounds N]
"""

import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import covey
from bench.harness.command_line import read_cases_and_rounds, verdict_on
from bench.harness.timing import Job, replayed, take_turns

Attend = Callable[..., Tensor]
Shape = tuple[int, int, int, int]  # batch, heads, tokens, dim
BACK_ENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
CALLS_PER_GRAPH = 4
TIMES_TORCHS_ERROR = 2


def shared_bias(shape: Shape) -> Tensor:
    return torch.randn(1, shape[1], shape[2], shape[2], dtype=torch.bfloat16)


def own_bias(shape: Shape) -> Tensor:
    return torch.randn(*shape[:3], shape[2], dtype=torch.bfloat16)


def padding(shape: Shape) -> Tensor:
    """Lengths run evenly from an eighth of the tokens to all."""
    lengths = torch.linspace(shape[2] / 8, shape[2], shape[0])
    return torch.arange(shape[2]) < lengths[:, None, None, None]


def documents(shape: Shape) -> Tensor:
    """Each row is about eight causal sequences."""
    numbers = (torch.rand(shape[0], 1, shape[2]) < 8 / shape[2]).cumsum(-1)
    return (numbers[..., None] == numbers[..., None, :]).tril()


def scattered(shape: Shape) -> Tensor:
    return torch.rand(shape[0], 1, shape[2], shape[2]) < 0.5


class Case(NamedTuple):
    mask: Callable[[Shape], Tensor] | None = None
    dropout: float = 0.0
    trains: bool = False
    learns_mask: bool = False
    shape: Shape = (32, 12, 512, 64)
    bar: float | None = None


CASES = {
    "plain": Case(bar=0.97),
    "plain:train": Case(trains=True, bar=1.05),
    "dropout": Case(dropout=0.1, bar=1.1),
    "dropout:train": Case(dropout=0.1, trains=True, bar=1.1),
    "shared-bias": Case(shared_bias, bar=1.1),
    "shared-bias:train": Case(shared_bias, trains=True, bar=1.1),
    "own-bias": Case(own_bias, bar=1.0),
    "own-bias:train": Case(own_bias, trains=True, bar=1.1),
    "learned-bias:train": Case(shared_bias, trains=True, learns_mask=True, bar=1.1),
    "padding": Case(padding),
    "padding:train": Case(padding, trains=True),
    "scattered-mask": Case(scattered),
    "odd-bias": Case(shared_bias, shape=(64, 12, 197, 64)),
    "documents-d128": Case(documents, shape=(4, 16, 2048, 128)),
    "documents-d128:train": Case(documents, trains=True, shape=(4, 16, 2048, 128)),
    "dropout-d128:train": Case(dropout=0.1, trains=True, shape=(4, 16, 2048, 128)),
    "plain-d512": Case(shape=(4, 8, 1024, 512)),
}


def _step(attend: Attend, case: Case, tensors: Sequence[Tensor], dropout: float) -> list[Tensor]:
    """The tensors are d_out, q, k, v and any mask."""
    d_out, *operands = (x.detach() for x in tensors)
    leaves = [x.requires_grad_() for x in operands[: 3 + case.learns_mask] if case.trains]
    out = attend(*operands, dropout_p=dropout)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out)] if case.trains else [out]


def _by_torch(back_end: SDPBackend, *operands: Tensor, dropout_p: float) -> Tensor:
    with sdpa_kernel(back_end):
        attend: Attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*operands, dropout_p=dropout_p)


def relative_error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    return max(float((x - y).norm() / y.norm()) for x, y in zip(got, wanted, strict=True))


class Outcome(NamedTuple):
    """An error is against f32 without dropout. With dropout, it shows how much that disturbs."""

    us: float
    error: float
    peer: str
    peer_us: float
    peer_error: float


def measure(case: Case, device: torch.device, rounds: int, peers: dict[str, SDPBackend]) -> Outcome:
    torch.manual_seed(0)
    with device:
        tensors = [torch.randn(case.shape, dtype=torch.bfloat16) for _ in range(4)]
        tensors += [] if case.mask is None else [case.mask(case.shape)]
    widened = [x.float() if x.is_floating_point() else x for x in tensors]
    exact = _step(partial(_by_torch, SDPBackend.MATH), case, widened, 0.0)

    variants: dict[str, Attend] = {name: partial(_by_torch, x) for name, x in peers.items()}
    jobs, errors = {}, {}
    for name, attend in (variants | {"covey": covey.scaled_dot_product_attention}).items():
        call = partial(_step, attend, case, tensors, case.dropout)
        try:
            with warnings.catch_warnings(action="ignore"):
                errors[name] = relative_error(call(), exact)
        except RuntimeError as error:
            if "No available kernel" in str(error):
                continue
            raise
        jobs[name] = replayed(call, CALLS_PER_GRAPH) if device.type == "cuda" else Job(call, device)
    times = take_turns(jobs, rounds, 0, lambda _name: None, short=True)
    us = {name: statistics.median(each) for name, each in times.items()}
    peer = min(us.keys() - {"covey"}, key=us.__getitem__)
    return Outcome(us["covey"], errors["covey"], peer, us[peer], errors[peer])


def main() -> int:
    names, rounds = read_cases_and_rounds(__doc__, CASES, rounds=3)
    print("| Case | covey | torch | Its back end | Speed | Bar | covey's error | torch's error |")
    print("|---|--:|--:|---|--:|--:|--:|--:|")
    all_exact = True
    for name in names:
        case = CASES[name]
        found = measure(case, torch.device("cuda"), rounds, BACK_ENDS)
        all_exact &= found.error <= TIMES_TORCHS_ERROR * found.peer_error
        speed = found.peer_us / found.us
        bar = verdict_on(speed, case.bar)
        print(
            f"| {name} | {found.us:.1f} | {found.peer_us:.1f} | {found.peer} | {speed:.2f}x "
            f"| {bar} | {found.error:.1e} | {found.peer_error:.1e} |",
            flush=True,
        )
    return int(not all_exact)


if __name__ == "__main__":
    sys.exit(main())
