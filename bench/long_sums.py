"""Few outputs with a long K, thin products and very many groups, beside torch's fastest call."""

import argparse
import itertools
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import covey
from bench.harness.checking import DTYPES
from bench.harness.timing import Job, replayed, take_turns

Call = Callable[[], Sequence[Tensor]]
GRAPHED_BELOW_US = 400
CALLS_PER_GRAPH = 8
TIMES_TORCHS_ERROR = 10


class Work(NamedTuple):
    """Calls that give the same tensors, and those tensors in f64."""

    covey: Call
    peers: dict[str, Call]
    exact: Sequence[Tensor]
    can_capture: bool = True


def _draw(dtype: str, *shape: int, transposed: bool = False) -> Tensor:
    if transposed:
        return _draw(dtype, *shape[:-2], shape[-1], shape[-2]).mT
    return torch.randn(*shape, dtype=DTYPES[dtype])


def _loop(A: Sequence[Tensor], B: Sequence[Tensor]) -> list[Tensor]:
    return [a @ b for a, b in zip(A, B, strict=True)]


def _in_f64(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().double() for x in tensors]


def listed(count: int, m: int, n: int, k: int, dtype: str, layout: str) -> Work:
    A = [_draw(dtype, m, k, transposed=layout[0] == "t") for _ in range(count)]
    B = [_draw(dtype, k, n, transposed=layout[1] == "t") for _ in range(count)]
    exact = _loop(_in_f64(A), _in_f64(B))
    return Work(partial(covey.gemm, A, B), {"mm": partial(_loop, A, B)}, exact)


def trained(count: int, m: int, n: int, k: int, dtype: str) -> Work:
    """Linear layers, forward and backward."""
    X, W, bias, dY = (
        [_draw(dtype, *shape) for _ in range(count)] for shape in ((m, k), (k, n), (n,), (m, n))
    )

    def step(forward: Any, operands: Sequence[list[Tensor]], incoming: list[Tensor]) -> Any:
        leaves = [x.requires_grad_() for members in operands for x in members]
        return torch.autograd.grad(forward(*operands), leaves, incoming)

    def by_torch(X: list[Tensor], W: list[Tensor], bias: list[Tensor]) -> list[Tensor]:
        return list(map(torch.addmm, bias, X, W))

    def by_covey(X: list[Tensor], W: list[Tensor], bias: list[Tensor]) -> list[Tensor]:
        return covey.gemm(X, W, bias=bias)

    operands = X, W, bias
    exact = step(by_torch, [_in_f64(members) for members in operands], _in_f64(dY))
    peers: dict[str, Call] = {"addmm": partial(step, by_torch, operands, dY)}
    return Work(partial(step, by_covey, operands, dY), peers, exact, can_capture=False)


def batched(count: int, m: int, n: int, k: int, dtype: str) -> Work:
    a, b = _draw(dtype, count, m, k), _draw(dtype, count, k, n)
    peers: dict[str, Call] = {"bmm": lambda: [a @ b]}
    return Work(lambda: [covey.grouped_mm(a, b)], peers, [a.double() @ b.double()])


def weight_gradient(groups: int, rows: int, n: int, k: int, dtype: str, falloff: float) -> Work:
    """Group g's share of the rows goes as g to the power of -falloff."""
    shares = torch.arange(1, groups + 1, dtype=torch.float64) ** -falloff
    offs = (shares.cumsum(0) / shares.sum() * rows / 8).round().int() * 8
    dy, x = _draw(dtype, n, rows, transposed=True), _draw(dtype, rows, k)
    spans = list(itertools.pairwise([0, *offs.tolist()]))
    A, B = [dy[:, start:end] for start, end in spans], [x[start:end] for start, end in spans]
    peers: dict[str, Call] = {"mm": partial(_loop, A, B)}
    if dtype == "bf16":
        peers["_grouped_mm"] = lambda: [torch._grouped_mm(dy, x, offs)]
    return Work(lambda: [covey.grouped_mm(dy, x, offs)], peers, _loop(_in_f64(A), _in_f64(B)))


def tiny_groups(groups: int, m: int, n: int, k: int, dtype: str) -> Work:
    """Equal groups, which only torch knows to be so."""
    a, b = _draw(dtype, groups, m, k), _draw(dtype, groups, k, n)
    offs = torch.arange(1, groups + 1, dtype=torch.int32) * m
    peers: dict[str, Call] = {"bmm": lambda: [a @ b]}
    exact = a.double() @ b.double()
    return Work(lambda: [covey.grouped_mm(a.flatten(0, 1), b, offs)], peers, [exact])


CASES: list[tuple[Callable[..., Work], tuple[Any, ...]]] = [
    (listed, (8, 64, 64, 100_000, "f32", "tn")),
    (listed, (8, 128, 128, 200_000, "bf16", "tn")),
    (listed, (16, 32, 32, 50_000, "f64", "tn")),
    (listed, (1, 512, 512, 131_072, "bf16", "tn")),
    (listed, (1, 1, 4096, 14_336, "bf16", "nt")),
    (listed, (8, 1, 4096, 4096, "f32", "nn")),
    (listed, (2, 8192, 8, 8192, "f32", "nn")),
    (listed, (2, 4, 4096, 8192, "f64", "nt")),
    (listed, (2, 16_384, 1, 8192, "f16", "tn")),
    (listed, (1, 8, 8, 10_000_000, "bf16", "tn")),
    (listed, (1, 1, 1, 50_000_000, "f32", "nn")),
    (trained, (4, 100_000, 128, 128, "f32")),
    (batched, (65_536, 1, 1, 128, "f32")),
    (weight_gradient, (8, 1_000_000, 128, 128, "bf16", 1.5)),
    (weight_gradient, (16, 1_000_000, 64, 64, "f32", 1.5)),
    (weight_gradient, (200, 1_000_000, 128, 128, "bf16", 3)),
    (tiny_groups, (1_000_000, 4, 16, 16, "bf16")),
]


def _error(call: Call, exact: Sequence[Tensor]) -> float:
    """The largest error, over the largest value."""
    got, wanted = (torch.cat([x.flatten() for x in tensors]) for tensors in (call(), exact))
    return float((got - wanted).abs().max() / wanted.abs().max())


def _job(call: Call, device: torch.device, can_capture: bool) -> Job:
    job = Job(call, device)
    if device.type == "cuda" and can_capture and job.estimate_us() < GRAPHED_BELOW_US:
        return replayed(call, CALLS_PER_GRAPH)
    return job


class Outcome(NamedTuple):
    us: float
    error: float
    peer: str
    peer_us: float
    peer_error: float


def measure(work: Work, device: torch.device, rounds: int) -> Outcome:
    calls = {"covey": work.covey} | work.peers
    jobs = {name: _job(call, device, work.can_capture) for name, call in calls.items()}
    times = take_turns(jobs, rounds, 0, lambda _name: None, short=True)
    us = {name: statistics.median(each) for name, each in times.items()}
    peer = min(work.peers, key=us.__getitem__)
    error, peer_error = (_error(calls[name], work.exact) for name in ("covey", peer))
    return Outcome(us["covey"], error, peer, us[peer], peer_error)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, device = parser.parse_args().rounds, torch.device("cuda")
    print("| Case | covey | torch | Its call | Speed | covey's error | torch's error |")
    print("|---|--:|--:|---|--:|--:|--:|")
    all_exact = True
    for make, arguments in CASES:
        torch.manual_seed(0)
        with device:
            work = make(*arguments)
        us, error, peer, peer_us, peer_error = measure(work, device, rounds)
        all_exact &= error <= TIMES_TORCHS_ERROR * peer_error
        print(
            f"| {make.__name__} {' '.join(map(str, arguments))} | {us:.1f} | {peer_us:.1f} "
            f"| {peer} | {peer_us / us:.2f}x | {error:.0e} | {peer_error:.0e} |",
            flush=True,
        )
    return int(not all_exact)


if __name__ == "__main__":
    sys.exit(main())
