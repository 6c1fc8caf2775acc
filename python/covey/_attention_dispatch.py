"""Attention when autograd, autocast, a tracer, a mode or a tensor subclass has a say.

torch.compile traces this module. Otherwise the extension has already checked the options and the
lists' lengths, but not yet the tensors. `leading` is what the extension takes before the operands.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import covey.ops  # noqa: F401
from covey import _autocast, _native, _out, _rule, _torch
from covey._attention_autograd import differentiable_list, differentiable_packed
from covey._attention_call import Options, compute_list, compute_packed, named_members, named_packed
from covey._call import is_eager, needs_gradients


def attention(leading: tuple[Any, ...], Q: Any, K: Any, V: Any, share_storage: Any) -> Any:
    return_lse, out = leading[4], leading[6]
    compiling = torch.compiler.is_dynamo_compiling()
    if compiling and not (
        isinstance(share_storage, bool) and _suit_the_operator(leading) and _are_lists(Q, K, V, out)
    ):
        return _uncompiled_attention(leading, Q, K, V, share_storage)
    if len(Q) == 0:
        return ([], []) if return_lse else []
    if out is None and (compiling or _torch.is_autocasting()):
        Q, K, V, _ = _autocast.operands(Q, K, V, None, None)
    lists = list(Q), list(K), list(V)

    if is_eager([*Q, *K, *V, *(out or ())]):
        if out is not None:
            _out.refuse_gradients(named_members(lists, out))
        elif needs_gradients([*Q, *K, *V]):
            run = partial(compute_list, share_storage=True) if share_storage else compute_list
            both = differentiable_list(run, lists, _options(leading))
            return both if return_lse else both[0]
        return _native.compute_attention(*leading, *lists, share_storage)
    options = _options(leading)
    if not compiling:
        _torch.refuse_transforms()
        _rule.check_attention(lists, options, out)
    results, lse = torch.ops.covey.attention.default(*lists, *options)
    if out is not None:  # As for products, no operator writes in place.
        _out.refuse_gradients(named_members(lists, out))
        if not all(_out.fits(target, results[i]) for i, target in enumerate(out)):
            return _uncompiled_attention(leading, Q, K, V, share_storage)
        results = _out.copy_all(out, results)
    return (results, lse) if return_lse else results


def varlen_attention(leading: tuple[Any, ...], *operands: Any) -> Any:
    return_lse, out = leading[4], leading[6]
    compiling = torch.compiler.is_dynamo_compiling()
    if compiling and not (
        _suit_the_operator(leading)
        and all(isinstance(x, Tensor) for _, x in named_packed(operands, out))
    ):
        return _uncompiled_varlen(leading, *operands)
    if out is None and (compiling or _torch.is_autocasting()):
        lowered, _, _, _ = _autocast.operands(operands[:3], None, None, None, None)
        operands = (*lowered, *operands[3:])

    if is_eager((*operands, out)):
        if out is not None:
            _out.refuse_gradients(named_packed(operands, out))
        elif needs_gradients(operands):
            both = differentiable_packed(compute_packed, operands, _options(leading))
            return both if return_lse else both[0]
        return _native.compute_varlen(*leading, *operands)
    options = _options(leading)
    if not compiling:
        _torch.refuse_transforms()
        _rule.check_varlen(operands, options, out)
    result, lse = torch.ops.covey.varlen_attention.default(*operands, *options)
    if out is not None:
        _out.refuse_gradients(named_packed(operands, out))
        if not _out.fits(out, result):
            return _uncompiled_varlen(leading, *operands)
        result = out.copy_(result)
    return (result, lse) if return_lse else result


def _options(leading: tuple[Any, ...]) -> Options:
    causal, scale, (left, right), softcap, _, deterministic, _ = leading
    if isinstance(causal, bool):
        causal = "bottom_right" if causal else None
    if scale is not None and type(scale) is not float:
        scale = _torch.as_float(scale)
    if type(softcap) is not float:
        softcap = _torch.as_float(softcap)
    if type(left) is not int or type(right) is not int:
        left, right = _torch.as_int(left), _torch.as_int(right)
    return Options(causal, scale, left, right, softcap, deterministic)


def _suit_the_operator(leading: tuple[Any, ...]) -> bool:
    """Whether the options are of the kinds that the schema names. The operator does the rest."""
    causal, scale, window, softcap, return_lse, deterministic, _ = leading
    return (
        (isinstance(causal, bool) or causal in ("bottom_right", "top_left"))
        and (scale is None or isinstance(scale, (int, float)))
        and isinstance(window, (list, tuple))
        and len(window) == 2
        and all(isinstance(side, int) for side in window)
        and isinstance(softcap, (int, float))
        and isinstance(return_lse, bool)
        and isinstance(deterministic, bool)
    )


def _are_lists(Q: Any, K: Any, V: Any, out: Any) -> bool:
    return all(
        isinstance(members, _torch.LIST_TYPES)
        and len(members) == len(Q)
        and all(isinstance(x, Tensor) for x in members)
        for members in (Q, K, V, Q if out is None else out)
    )


# These break the graph, so that arrays are computed, and mistakes named, as in an eager call.
def _uncompiled_attention(leading: tuple[Any, ...], *values: Any) -> Any:
    result = _native.attention(*leading, *values)
    return torch.compiler.disable(attention)(leading, *values) if result is None else result  # type: ignore[no-untyped-call]


def _uncompiled_varlen(leading: tuple[Any, ...], *operands: Any) -> Any:
    result = _native.varlen_attention(*leading, *operands)
    if result is not None:
        return result
    return torch.compiler.disable(varlen_attention)(leading, *operands)  # type: ignore[no-untyped-call]
