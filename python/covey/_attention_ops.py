"""Attention's torch operators. The forward ones always give lse, which the backward ones need."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from covey import _attention_call, _rule
from covey._attention_autograd import differentiable_list, differentiable_packed, split
from covey._attention_call import Options, named_members, named_packed
from covey._call import needs_gradients
from covey._operator import FirstOrderGradients, below_autograd, refuse_tangents, register

_OPTIONS = (
    "str? causal, Scalar? scale, SymInt window_left, SymInt window_right, Scalar softcap, "
    "bool deterministic"
)
_LISTS = "Tensor[] Q, Tensor[] K, Tensor[] V"
_PACKED = "Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, Tensor? seqused_k"


def _new_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1], v.shape[2]))


def _new_lse(q: Tensor) -> Tensor:
    return q.new_empty((q.shape[1], q.shape[0]), dtype=torch.promote_types(q.dtype, torch.float32))


def _list_shapes(*arguments: Any) -> tuple[list[Tensor], list[Tensor]]:
    Q, _, V = lists = arguments[:3]
    _rule.check_attention(lists, Options(*arguments[3:]))
    return [_new_out(q, v) for q, v in zip(Q, V, strict=True)], [_new_lse(q) for q in Q]


def _list_with_autograd(*arguments: Any) -> Any:
    Q, K, V = lists = arguments[:3]
    refuse_tangents(named_members, lists)
    run = partial(below_autograd, "attention")
    # The extension refuses lists of different lengths, which a flat tuple would hide.
    if len(Q) == len(K) == len(V) and needs_gradients([*Q, *K, *V]):
        return differentiable_list(run, lists, Options(*arguments[3:]))
    return run(*arguments)


def _packed_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    _rule.check_varlen(arguments[:6], Options(*arguments[6:]))
    q, _, v = arguments[:3]
    return _new_out(q, v), _new_lse(q)


def _packed_with_autograd(*arguments: Any) -> Any:
    operands = arguments[:6]
    refuse_tangents(named_packed, operands)
    run = partial(below_autograd, "varlen_attention")
    if needs_gradients(operands):
        return differentiable_packed(run, operands, Options(*arguments[6:]))
    return run(*arguments)


def _list_gradient_shapes(*arguments: Any) -> tuple[list[Tensor], ...]:
    return tuple([x.new_empty(x.shape) for x in members] for members in arguments[:3])


def _list_gradients_with_autograd(*arguments: Any) -> Any:
    def work() -> list[Tensor]:
        return [x for members in below_autograd("attention_backward", *arguments) for x in members]

    tensors = (x for members in arguments[:7] for x in members)
    return tuple(map(list, split(FirstOrderGradients.apply("attention", work, *tensors), 3)))  # type: ignore[no-untyped-call]


def _packed_gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[:3])


def _packed_gradients_with_autograd(*arguments: Any) -> Any:
    work = partial(below_autograd, "varlen_attention_backward", *arguments)
    return FirstOrderGradients.apply("attention", work, *arguments[:10])  # type: ignore[no-untyped-call]


register(
    "attention",
    f"({_LISTS}, {_OPTIONS}) -> (Tensor[] out, Tensor[] lse)",
    _attention_call.compute_list,
    _list_with_autograd,
    _list_shapes,
)
register(
    "attention_backward",
    f"({_LISTS}, Tensor[] out, Tensor[] lse, Tensor[] d_out, Tensor?[] d_lse, {_OPTIONS})"
    " -> (Tensor[] d_Q, Tensor[] d_K, Tensor[] d_V)",
    _attention_call.list_gradients,
    _list_gradients_with_autograd,
    _list_gradient_shapes,
)
register(
    "varlen_attention",
    f"({_PACKED}, {_OPTIONS}) -> (Tensor out, Tensor lse)",
    _attention_call.compute_packed,
    _packed_with_autograd,
    _packed_shapes,
)
register(
    "varlen_attention_backward",
    f"({_PACKED}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_OPTIONS})"
    " -> (Tensor d_q, Tensor d_k, Tensor d_v)",
    _attention_call.packed_gradients,
    _packed_gradients_with_autograd,
    _packed_gradient_shapes,
)
