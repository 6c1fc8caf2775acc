"""The torch operator that tracers, modes and tensor subclasses see in place of `covey.gemm`.

Importing this module registers it, which loading an exported program needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from covey import _native, _rule, _torch
from covey._autograd import differentiable
from covey._call import Call, compute, named_tensors

__all__: list[str] = []

_SCHEMA = (
    "(Tensor[] A, Tensor[] B, Tensor?[] C, Tensor?[] bias, float[] alpha, float[] beta, "
    "ScalarType? out_dtype, str? kernel) -> Tensor[]"
)
_TAGS = (torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)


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
    # Traced programs arrive here directly, and torch would take a missing tangent for zero.
    _torch.refuse_transforms()
    if forward_ad._current_level >= 0:
        for name, tensor in named_tensors(call, None):
            _torch.refuse_tangent(tensor, name)
    return differentiable(call, _gemm_below_autograd)


torch.library.define("covey::gemm", _SCHEMA, tags=_TAGS)
torch.library.impl("covey::gemm", "default", _gemm)
torch.library.impl("covey::gemm", "Autograd", _gemm_with_autograd)
torch.library.register_fake("covey::gemm", _gemm_shapes)
