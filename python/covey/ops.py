"""The torch operators that tracers, modes and tensor subclasses see in place of covey's functions.

Importing this module registers them, which loading an exported program needs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from covey import _attention_call, _native, _ragged_autograd, _ragged_call, _rule, _torch
from covey._attention_call import Options, named_members, named_packed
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
# Both always give the log-sum-exp, which a backward pass needs.
_OPTIONS_SCHEMA = (
    "str? causal, float? scale, SymInt window_left, SymInt window_right, float softcap, "
    "bool deterministic"
)
_ATTENTION_SCHEMA = (
    f"(Tensor[] Q, Tensor[] K, Tensor[] V, {_OPTIONS_SCHEMA}) -> (Tensor[] out, Tensor[] lse)"
)
_VARLEN_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, Tensor? seqused_k, "
    f"{_OPTIONS_SCHEMA}) -> (Tensor out, Tensor lse)"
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


def _attention(*arguments: Any) -> Any:
    leading = _attention_call.leading_values(Options(*arguments[3:]), True, None)
    return _native.compute_attention(*leading, *arguments[:3], True)


def _new_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1], v.shape[2]))


def _new_lse(q: Tensor) -> Tensor:
    return q.new_empty((q.shape[1], q.shape[0]), dtype=torch.promote_types(q.dtype, torch.float32))


def _attention_shapes(*arguments: Any) -> tuple[list[Tensor], list[Tensor]]:
    Q, _, V = lists = arguments[:3]
    _rule.check_attention(lists, Options(*arguments[3:]))
    return [_new_out(q, v) for q, v in zip(Q, V, strict=True)], [_new_lse(q) for q in Q]


def _attention_with_autograd(*arguments: Any) -> Any:
    _refuse_tangents(named_members, arguments[:3])
    _attention_call.refuse_gradients(named_members(arguments[:3], None))
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.covey.attention.default(*arguments)


def _varlen(*arguments: Any) -> Any:
    leading = _attention_call.leading_values(Options(*arguments[6:]), True, None)
    return _native.compute_varlen(*leading, *arguments[:6])


def _varlen_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    _rule.check_varlen(arguments[:6], Options(*arguments[6:]))
    q, _, v = arguments[:3]
    return _new_out(q, v), _new_lse(q)


def _varlen_with_autograd(*arguments: Any) -> Any:
    _refuse_tangents(named_packed, arguments[:6])
    _attention_call.refuse_gradients(named_packed(arguments[:6], None))
    with torch._C._AutoDispatchBelowAutograd():
        return torch.ops.covey.varlen_attention.default(*arguments)


torch.library.define("covey::gemm", _GEMM_SCHEMA, tags=_TAGS)
torch.library.impl("covey::gemm", "default", _gemm)
torch.library.impl("covey::gemm", "Autograd", _gemm_with_autograd)
torch.library.register_fake("covey::gemm", _gemm_shapes)

torch.library.define("covey::grouped_mm", _GROUPED_MM_SCHEMA, tags=_TAGS)
torch.library.impl("covey::grouped_mm", "default", _grouped_mm)
torch.library.impl("covey::grouped_mm", "Autograd", _grouped_mm_with_autograd)
torch.library.register_fake("covey::grouped_mm", _grouped_mm_shape)

torch.library.define("covey::attention", _ATTENTION_SCHEMA, tags=_TAGS)
torch.library.impl("covey::attention", "default", _attention)
torch.library.impl("covey::attention", "Autograd", _attention_with_autograd)
torch.library.register_fake("covey::attention", _attention_shapes)

torch.library.define("covey::varlen_attention", _VARLEN_SCHEMA, tags=_TAGS)
torch.library.impl("covey::varlen_attention", "default", _varlen)
torch.library.impl("covey::varlen_attention", "Autograd", _varlen_with_autograd)
torch.library.register_fake("covey::varlen_attention", _varlen_shapes)
