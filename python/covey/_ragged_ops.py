"""The torch operator of a ragged product."""

from typing import Any

import torch
from torch import Tensor

from covey import _rule
from covey._operator import below_autograd, refuse_tangents, register
from covey._ragged_autograd import differentiable
from covey._ragged_call import RaggedCall, compute, named_operands

_SCHEMA = (
    "(Tensor a, Tensor b, Tensor? offs, Tensor? bias, Tensor? c, ScalarType? out_dtype, "
    "bool true_f32) -> Tensor"
)


def _run(*arguments: Any) -> Tensor:
    return compute(RaggedCall(*arguments))


def _shape(*arguments: Any) -> Tensor:
    call = RaggedCall(*arguments)
    dtype = _rule.check_ragged(call)
    a, b = call.a, call.b
    torch._check(a.shape[-1] == b.shape[-2])  # type: ignore[no-untyped-call]
    groups = (a if call.offs is None else call.offs).shape[:1] if a.ndim == b.ndim else ()
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=dtype)


def _below_autograd(call: RaggedCall) -> Tensor:
    return below_autograd("grouped_mm", *call)  # type: ignore[no-any-return]


def _with_autograd(*arguments: Any) -> Tensor:
    call = RaggedCall(*arguments)
    refuse_tangents(named_operands, call)
    return differentiable(call, _below_autograd)


register("grouped_mm", _SCHEMA, _run, _with_autograd, _shape)
