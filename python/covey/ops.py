"""The torch operators that tracers, modes and tensor subclasses see in place of covey's functions.

Importing this module registers them, which loading an exported program needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import covey._attention_ops
import covey._experts_ops  # noqa: F401
from covey import _native, _ragged_autograd, _ragged_call, _rule
from covey._autograd import differentiable
from covey._call import Call, compute, named_tensors
from covey._operator import below_autograd, refuse_tangents, register
from covey._ragged_call import RaggedCall, named_operands

__all__: list[str] = []

_GEMM_SCHEMA = (
    "(Tensor[] A, Tensor[] B, Tensor?[] C, Tensor?[] bias, float[] alpha, float[] beta, "
    "ScalarType? out_dtype, str? kernel) -> Tensor[]"
)
_GROUPED_MM_SCHEMA = (
    "(Tensor a, Tensor b, Tensor? offs, Tensor? bias, Tensor? c, ScalarType? out_dtype, "
    "bool true_f32) -> Tensor"
)


def _gemm(*arguments: Any) -> list[Tensor]:
    # Compilers take an operator's outputs to be separate allocations, and plan memory by that.
    return compute(Call(*arguments), flags=_native.FLAG_SEPARATE_OUTPUTS)


def _gemm_shapes(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    dtype = _rule.check(call)
    D = []
    for a, b in zip(call.A, call.B, strict=True):
        torch._check(a.shape[1] == b.shape[0])  # type: ignore[no-untyped-call]
        D.append(a.new_empty((a.shape[0], b.shape[1]), dtype=dtype))
    return D


def _gemm_below_autograd(call: Call) -> Sequence[Tensor]:
    return below_autograd("gemm", *call)  # type: ignore[no-any-return]


# torch.library.register_autograd would not see the tensors of a list that holds a None.
def _gemm_with_autograd(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    refuse_tangents(named_tensors, call)
    return differentiable(call, _gemm_below_autograd)


def _grouped_mm(*arguments: Any) -> Tensor:
    return _ragged_call.compute(RaggedCall(*arguments))


def _grouped_mm_shape(*arguments: Any) -> Tensor:
    call = RaggedCall(*arguments)
    dtype = _rule.check_ragged(call)
    a, b = call.a, call.b
    torch._check(a.shape[-1] == b.shape[-2])  # type: ignore[no-untyped-call]
    groups = (a if call.offs is None else call.offs).shape[:1] if a.ndim == b.ndim else ()
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=dtype)


def _grouped_mm_below_autograd(call: RaggedCall) -> Tensor:
    return below_autograd("grouped_mm", *call)  # type: ignore[no-any-return]


def _grouped_mm_with_autograd(*arguments: Any) -> Tensor:
    call = RaggedCall(*arguments)
    refuse_tangents(named_operands, call)
    return _ragged_autograd.differentiable(call, _grouped_mm_below_autograd)


register("gemm", _GEMM_SCHEMA, _gemm, _gemm_with_autograd, _gemm_shapes)
register(
    "grouped_mm", _GROUPED_MM_SCHEMA, _grouped_mm, _grouped_mm_with_autograd, _grouped_mm_shape
)
