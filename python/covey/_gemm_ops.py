"""The torch operator of a list of products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _rule
from covey._gemm_autograd import differentiable
from covey._gemm_call import Call, compute, named_tensors
from covey._operator import below_autograd, refuse_tangents, register

# A Scalar may be computed from a dynamic size. A float would be fixed at its traced value.
_SCHEMA = (
    "(Tensor[] A, Tensor[] B, Tensor?[] C, Tensor?[] bias, Scalar[] alpha, Scalar[]? beta, "
    "ScalarType? out_dtype, str? kernel) -> Tensor[]"
)


def _run(*arguments: Any) -> list[Tensor]:
    return compute(Call(*arguments))


def _shapes(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    dtype = _rule.check(call)
    D = []
    for a, b in zip(call.A, call.B, strict=True):
        torch._check(a.shape[1] == b.shape[0])  # type: ignore[no-untyped-call]
        D.append(a.new_empty((a.shape[0], b.shape[1]), dtype=dtype))
    return D


def _below_autograd(call: Call) -> Sequence[Tensor]:
    return below_autograd("gemm", *call)  # type: ignore[no-any-return]


# torch.library.register_autograd would not see the tensors of a list that holds a None.
def _with_autograd(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    refuse_tangents(named_tensors, call)
    return differentiable(call, _below_autograd)


register("gemm", _SCHEMA, _run, _with_autograd, _shapes)
