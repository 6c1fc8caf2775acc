"""Applies the extension's rule for shapes and dtypes to tensors that may have no memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey import _native, _torch
from covey._attention_call import Options, leading_values, named_members, named_packed
from covey._experts_call import Stage, named_arguments
from covey._gemm_call import Call, named_tensors
from covey._torch.inspection import check_kind, strided
from covey._ragged_call import RaggedCall, named_operands

_UNKNOWN_SIDE = -1


class Description(NamedTuple):
    """The extension reads these in order."""

    groups: int
    rows: int
    columns: int
    ndim: int
    dtype: int
    shape: list[int]


def _example_of(side: int | torch.SymInt) -> int:
    return int(_torch.example_of(side, _UNKNOWN_SIDE))


def _describe(tensor: Tensor) -> Description:
    shape = [_example_of(side) for side in tensor.shape]
    groups, rows, columns = [1, 1, 1, *shape][-3:]
    dtype = _torch.DTYPES.index(tensor.dtype if tensor.is_floating_point() else None)
    return Description(groups, rows, columns, len(shape), dtype, shape)


def _check_each(named: Sequence[tuple[str, Any]]) -> None:
    for name, tensor in named:
        check_kind(strided(tensor, name), name)
        first_name, first = named[0]
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def check(call: Call, out: Sequence[Tensor] | None = None) -> torch.dtype:
    """Refuse what an eager call would refuse before it looks at addresses, or give D's dtype."""
    _check_each(named_tensors(call, out))
    A, B, C, bias, D = (
        [None if x is None else _describe(x) for x in tensors] if tensors else None
        for tensors in (call.A, call.B, call.C, call.bias, out)
    )
    return _native.check(
        A, B, C, call.alpha, call.beta, bias, D, call.out_dtype, call.kernel, False
    )


def check_ragged(call: RaggedCall, out: Tensor | None = None) -> torch.dtype:
    """The same for a ragged product."""
    _check_each(named_operands(call, out))
    a, b, bias, c, d = (
        None if x is None else _describe(x) for x in (call.a, call.b, call.bias, call.c, out)
    )
    groups = None if call.offs is None else _example_of(call.offs.shape[0])
    return _native.check_ragged(a, b, groups, bias, call.out_dtype, d, False, c, call.true_f32)


def check_attention(lists: Sequence[Any], options: Options, out: Any = None) -> None:
    """The same for a list of attentions."""
    _check_each(named_members(lists, out))
    Q, K, V, D = (None if xs is None else [_describe(x) for x in xs] for xs in (*lists, out))
    _native.check_attention(*leading_values(options, True, D), Q, K, V, False)


def check_varlen(operands: Sequence[Any], options: Options, out: Any = None) -> None:
    """The same for packed attention."""
    _check_each(named_packed(operands, out))
    q, k, v, d = (None if x is None else _describe(x) for x in (*operands[:3], out))
    lengths = (None if x is None else _example_of(x.shape[0]) for x in operands[3:])
    _native.check_varlen(*leading_values(options, True, d), q, k, v, *lengths)


def check_experts(stage: Stage, arguments: Sequence[Any]) -> None:
    """The same for an expert layer, or one of its halves."""
    _check_each(named_arguments(stage, arguments))
    count = len(stage.tensors)
    described = (None if x is None else _describe(x) for x in arguments[:count])
    _native.check_experts(stage.operator, *described, *arguments[count:])


def check_route(top_k_index: Tensor, experts: Any) -> None:
    """The same for routing."""
    _check_each([("top_k_index", top_k_index)])
    _native.check_route(_describe(top_k_index), _torch.example_of(experts))
