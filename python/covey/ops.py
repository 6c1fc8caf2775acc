"""The torch operators that tracers, modes and tensor subclasses see in place of `covey.gemm`.

Importing this module registers them, which loading an exported program needs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _native, _rule
from covey._autograd import differentiable
from covey._call import Call, compute

__all__: list[str] = []

_ARGUMENTS = (
    "Tensor[] A, Tensor[] B, Tensor?[] C, Tensor?[] bias, float[] alpha, float[] beta, "
    "ScalarType? out_dtype, str? kernel"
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
    return differentiable(Call(*arguments), _gemm_below_autograd)


torch.library.define("covey::gemm", f"({_ARGUMENTS}) -> Tensor[]", tags=_TAGS)
torch.library.impl("covey::gemm", "default", _gemm)
torch.library.impl("covey::gemm", "Autograd", _gemm_with_autograd)
torch.library.register_fake("covey::gemm", _gemm_shapes)


@torch.library.custom_op(
    "covey::gemm_into",
    mutates_args=["out"],
    schema=f"(Tensor(a!)[] out, {_ARGUMENTS}) -> ()",
    tags=_TAGS,
)
def _gemm_into(out: Sequence[Tensor], *arguments: Any) -> None:
    compute(Call(*arguments), out)


@_gemm_into.register_fake
def _gemm_into_shapes(out: Sequence[Tensor], *arguments: Any) -> None:
    _rule.check(Call(*arguments), out)
