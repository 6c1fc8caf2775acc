"""The torch operators that tracers, modes and tensor subclasses see in place of covey's functions.

Importing this module registers them, which loading an exported program needs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from covey import _native, _ragged_autograd, _ragged_call, _rule, _torch
from covey._autograd import differentiable
from covey._call import Call, compute, named_tensors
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
_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)


def _refuse_tangents(named: Callable[[Any, None], list[tuple[str, Any]]], call: Any) -> None:
    """Traced programs come here directly, and torch would take a missing tangent for zero."""
    _torch.refuse_transforms()
    if forward_ad._current_level >= 0:
        for name, tensor in named(call, None):
            _torch.refuse_tangent(tensor, name)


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
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.covey.gemm.default(*call)  # type: ignore[no-any-return]


# torch.library.register_autograd would not see the tensors of a list that holds a None.
def _gemm_with_autograd(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    _refuse_tangents(named_tensors, call)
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
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.covey.grouped_mm.default(*call)  # type: ignore[no-any-return]


def _grouped_mm_with_autograd(*arguments: Any) -> Tensor:
    call = RaggedCall(*arguments)
    _refuse_tangents(named_operands, call)
    return _ragged_autograd.differentiable(call, _grouped_mm_below_autograd)


torch.library.define("covey::gemm", _GEMM_SCHEMA, tags=_TAGS)
torch.library.impl("covey::gemm", "default", _gemm)
torch.library.impl("covey::gemm", "Autograd", _gemm_with_autograd)
torch.library.register_fake("covey::gemm", _gemm_shapes)

torch.library.define("covey::grouped_mm", _GROUPED_MM_SCHEMA, tags=_TAGS)
torch.library.impl("covey::grouped_mm", "default", _grouped_mm)
torch.library.impl("covey::grouped_mm", "Autograd", _grouped_mm_with_autograd)
torch.library.register_fake("covey::grouped_mm", _grouped_mm_shape)
