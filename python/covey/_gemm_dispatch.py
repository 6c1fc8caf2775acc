"""`covey.gemm` when autograd, autocast, a tracer, a mode or a tensor subclass has a say.

torch.compile traces this module. Otherwise the extension has already checked the lists' lengths
and the numbers, but not yet the tensors.
"""

from typing import Any

import torch
from torch import Tensor

import covey.ops  # noqa: F401
from covey import _autocast, _native, _out, _rule, _torch
from covey._call import is_eager
from covey._gemm_autograd import differentiable
from covey._gemm_call import Call, compute, compute_sharing_storage, named_tensors, tensors_of


def gemm(*values: Any) -> list[Any]:
    A, B, C, alpha, beta, bias, out, out_dtype, kernel, share_storage = values
    compiling = torch.compiler.is_dynamo_compiling()
    if compiling and not (
        isinstance(share_storage, bool) and _suits_the_operator(A, B, C, alpha, beta, bias, out)
    ):
        return _uncompiled(*values)
    if len(A) == 0:
        return []
    if out is None and (compiling or _torch.is_autocasting()):
        A, B, C, bias = _autocast.operands(A, B, C, bias, out_dtype)
    call = Call(
        list(A),
        list(B),
        list(C or ()),
        list(bias or ()),
        _for_each(alpha, len(A)),
        _for_each(1.0 if beta is None else beta, len(A)) if C else None,
        out_dtype,
        kernel,
    )

    eager = is_eager([*tensors_of(call), *(out or ())])
    if not eager and not compiling:
        _torch.refuse_transforms()
        _rule.check(call, out)
    if out is None and eager:
        return differentiable(call, compute_sharing_storage if share_storage else compute)
    if out is None:  # Compilers plan memory for outputs that are separate, so these never share.
        return torch.ops.covey.gemm.default(*call)  # type: ignore[no-any-return]
    _out.refuse_gradients(named_tensors(call, out))
    if eager:
        return compute(call, out)

    # No operator writes in place: Inductor would drop the clone in `out = [a.clone()]`, and have
    # it overwrite its own input.
    D = torch.ops.covey.gemm.default(*call[:-2], out_dtype or out[0].dtype, kernel)
    if not all(_out.fits(target, D[i]) for i, target in enumerate(out)):
        return _uncompiled(*values)
    return _out.copy_all(out, D)


def _for_each(factor: Any, count: int) -> list[float]:
    if isinstance(factor, (list, tuple)):
        return [x if type(x) is float else _torch.as_float(x) for x in factor]
    return [factor if type(factor) is float else _torch.as_float(factor)] * count


def _is_list_of(value: Any, kinds: tuple[type, ...]) -> bool:
    return isinstance(value, _torch.LIST_TYPES) and all(isinstance(x, kinds) for x in value)


def _suits_the_operator(A: Any, B: Any, C: Any, alpha: Any, beta: Any, bias: Any, out: Any) -> bool:
    """Whether the arguments are of the kinds that the schema names. The operator does the rest."""
    tensors, numbers = (Tensor,), (int, float)
    factors = [_as_list(factor) for factor in (alpha, 0 if beta is None else beta)]
    return (
        all(_is_list_of(x, tensors) for x in (A, B, () if out is None else out))
        and all(x is None or _is_list_of(x, (Tensor, type(None))) for x in (C, bias))
        and all(_is_list_of(x, numbers) for x in factors)
        and all(
            len(x) == len(A)
            for x in (B, C, alpha, beta, bias, out)
            if isinstance(x, _torch.LIST_TYPES)
        )
        and (C is not None or all(number == 0 for number in factors[1]))
    )


def _as_list(factor: Any) -> Any:
    return factor if isinstance(factor, (list, tuple)) else [factor]


def _uncompiled(*values: Any) -> list[Any]:
    """Breaks the graph, so that arrays are computed, and mistakes named, as in an eager call."""
    D = _native.gemm(*values)
    return torch.compiler.disable(gemm)(*values) if D is None else D  # type: ignore[no-untyped-call]
