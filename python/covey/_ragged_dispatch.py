"""`covey.grouped_mm` when autograd, autocast, a tracer, a mode or a tensor subclass has a say.

torch.compile traces this module. Otherwise the extension has already checked `accumulate`.
"""

from typing import Any

import torch
from torch import Tensor

import covey.ops  # noqa: F401
from covey import _autocast, _native, _out, _rule, _torch
from covey._call import is_eager
from covey._ragged_autograd import differentiable
from covey._ragged_call import RaggedCall, compute, named_operands


def grouped_mm(
    a: Any, b: Any, offs: Any, bias: Any, out_dtype: Any, out: Any, accumulate: Any
) -> Any:
    compiling = torch.compiler.is_dynamo_compiling()
    if compiling and not _suits_the_operator(a, b, offs, bias, out, accumulate):
        return _uncompiled(a, b, offs, bias, out_dtype, out, accumulate)
    if out is None and (compiling or _torch.is_autocasting()):
        (a,), (b,), _, (bias,) = _autocast.operands([a], [b], None, [bias], out_dtype)
    call = RaggedCall(a, b, offs, bias, out if accumulate else None, out_dtype, False)

    operator = torch.ops.covey.grouped_mm.default
    eager = is_eager((a, b, offs, bias, out))
    if not eager and not compiling:
        _torch.refuse_transforms()
        _rule.check_ragged(call, out)
    if out is None:
        return differentiable(call, compute) if eager else operator(*call)
    _out.refuse_gradients(named_operands(call, out))
    if eager:
        return compute(call, out)

    # As for lists, no operator writes in place.
    d = operator(a, b, offs, bias, call.c, out_dtype or out.dtype, False)
    if not _out.fits(out, d):
        return _uncompiled(a, b, offs, bias, out_dtype, out, accumulate)
    out.copy_(d)
    return out


def _suits_the_operator(a: Any, b: Any, offs: Any, bias: Any, out: Any, accumulate: Any) -> bool:
    """Whether the arguments are of the kinds that the schema names. The operator does the rest."""
    return (
        all(isinstance(x, Tensor) for x in (a, b))
        and all(x is None or isinstance(x, Tensor) for x in (offs, bias, out))
        and (accumulate is False or (accumulate is True and out is not None))
    )


def _uncompiled(*values: Any) -> Any:
    """Breaks the graph, so that arrays are computed, and mistakes named, as in an eager call."""
    d = _native.grouped_mm(*values)
    return torch.compiler.disable(grouped_mm)(*values) if d is None else d  # type: ignore[no-untyped-call]
