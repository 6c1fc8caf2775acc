"""The ways to compute a ragged product."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import covey
from bench.peer_library import MissingPeerError
from bench.ragged_cases import RaggedCase
from bench.ragged_operands import RaggedOperands

DEEPGEMM_ROW_STEP = 128
DEEPGEMM_K_STEP = 64


@dataclass(frozen=True)
class Call:
    name: str
    run: Callable[[], Tensor]
    unpad: Callable[[Tensor], Tensor] = lambda output: output
    rounds_partial_sums: bool = False  # cuBLAS may, so torch's dense products may.


def _covey(operands: RaggedOperands) -> Call:
    run = partial(covey.grouped_mm, operands.a, operands.b, operands.offs)
    if operands.bias is not None:
        run = partial(run, operands.bias)
    if operands.c is not None:
        run = partial(run, out=operands.c.clone(), accumulate=True)
    return Call("covey.grouped_mm", run)


def _addmm_loop(operands: RaggedOperands) -> Call:
    """Its output and its views are made in advance, from sizes that the host knows."""
    out = operands.a.new_zeros(operands.out_shape, dtype=operands.out_dtype)
    steps = [
        partial(torch.addmm, d, a, b, out_dtype=d.dtype, out=d)
        if operands.bias is None
        else partial(torch.addmm, operands.bias[group], a, b, out=d)
        for group, (a, b, d) in enumerate(operands.groups(out))
    ]

    def run() -> Tensor:
        for step in steps:
            step()
        return out

    return Call("torch.addmm loop", run, rounds_partial_sums=True)


def _torch(operands: RaggedOperands) -> Call:
    a, b, offs = operands.a, operands.b, operands.offs
    if operands.c is not None and not a.is_cuda:
        raise NotImplementedError("it has no bf16 product with an f32 output on the CPU")
    if operands.bias is not None or operands.c is not None:
        return _addmm_loop(operands)
    if offs is None:
        return Call("torch.bmm", partial(torch.bmm, a, b), rounds_partial_sums=True)
    # Wherever it has no fused kernel, the operator is a loop of torch.mm.
    run = partial(torch._grouped_mm, a, b, offs)
    return Call("torch._grouped_mm", run, rounds_partial_sums=True)


def _deepgemm(operands: RaggedOperands) -> Call:
    """Its contiguous layout names each row's group, and -1 for padding."""
    try:
        multiply = importlib.import_module("deep_gemm").m_grouped_bf16_gemm_nt_contiguous
    except ImportError as error:
        raise MissingPeerError(str(error)) from error
    case, weights = operands.case, operands.b.mT
    if case.k % DEEPGEMM_K_STEP:
        raise NotImplementedError(f"k must be a multiple of {DEEPGEMM_K_STEP}")
    owners = []
    for group, rows in enumerate(case.rows):
        owners += [group] * rows + [-1] * (-rows % DEEPGEMM_ROW_STEP)
    layout = torch.tensor(owners, dtype=torch.int32, device=weights.device)
    padded, out = weights.new_zeros(len(owners), case.k), weights.new_empty(len(owners), case.n)
    padded[layout >= 0] = operands.a

    def run() -> Tensor:
        multiply(padded, weights, out, layout)
        return out

    return Call("m_grouped_bf16_gemm_nt_contiguous", run, lambda output: output[layout >= 0])


CALLS = {"covey": _covey, "torch": _torch, "deepgemm": _deepgemm}


def variants_of(case: RaggedCase, chosen: list[str]) -> list[str]:
    for_deepgemm = (case.measure, case.form, case.dtype) == ("ragged", "forward", "bf16")
    return [name for name in CALLS if name in chosen and (for_deepgemm or name != "deepgemm")]
