"""Attention, over lists and packed. The operators always give lse, which the gradients need."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _native
from covey._attention import PLAIN_OPTIONS
from covey._torch import as_float, as_int
from covey._torch.autocast import lowered
from covey._torch.operator import (
    Backward,
    Call,
    Native,
    Operands,
    Operator,
    Options,
    dense,
    split,
)

_KINDS = tuple({"Scalar": (int, float), "bool": (bool,)}[x] for x in PLAIN_OPTIONS.values())
_LSE = list(PLAIN_OPTIONS).index("return_lse")


class _Attention(Operator):
    """What the four operators share: the options, which `covey._attention` lays out."""

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        causal, scale, window = options[:3]
        return (
            (isinstance(causal, bool) or causal in ("bottom_right", "top_left"))
            and (scale is None or isinstance(scale, (int, float)))
            and isinstance(window, (list, tuple))
            and len(window) == 2
            and all(isinstance(side, int) for side in window)
            and all(isinstance(x, _KINDS[i]) for i, x in enumerate(options[3:]))
        )

    def settle(self, operands: Operands, options: Options) -> Options:
        causal, scale, (left, right) = options[:3]
        if scale is not None and type(scale) is not float:
            scale = as_float(scale)
        if type(left) is not int or type(right) is not int:
            left, right = as_int(left), as_int(right)
        plain = [x if type(x) is float or type(x) is bool else as_float(x) for x in options[3:]]
        plain[_LSE] = True
        return causal, scale, (left, right), *plain

    def to_schema(self, operands: Operands, options: Options, out: Any) -> tuple[Any, ...]:
        (causal, scale, window), plain = options[:3], options[3:]
        if isinstance(causal, bool):
            causal = "bottom_right" if causal else None
        return *operands, causal, scale, *window, *plain[:_LSE], *plain[_LSE + 1 :]

    def from_schema(self, arguments: tuple[Any, ...]) -> Call:
        causal, scale, left, right, *plain = arguments[len(self.labels) :]
        plain.insert(_LSE, True)
        options = False if causal is None else causal, scale, (left, right), *plain
        return arguments[: len(self.labels)], options

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        if self.takes_lists:
            operands = *operands[:3], share_storage, *operands[3:]
        return function(options, out, *operands)


class Lists(_Attention):
    entry, compute, check = _native.attention, _native.compute_attention, _native.check_attention

    def autocast(self, operands: Operands, options: Options) -> Operands:
        return lowered(operands)

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        Q, _, V = operands
        return [_new_out(q, v) for q, v in zip(Q, V, strict=True)], [_new_lse(q) for q in Q]

    def remember(
        self, operands: Operands, options: Options, outputs: Any, needs: Sequence[bool], eager: bool
    ) -> tuple[Options, Sequence[Tensor]]:
        Q, K, V = operands
        return options, (*Q, *K, *V, *outputs)

    def gradients(self, record: Options, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        d_out, d_lse = split(incoming, 2)
        count = len(d_out)
        used = [i for i in range(count) if d_out[i] is not None or d_lse[i] is not None]
        gradients: list[Tensor | None] = [None] * (3 * count)
        if not used:
            return gradients
        Q, K, V, out, lse = ([members[i] for i in used] for members in split(saved, 5))
        d_out = [_dense_or_zeros(d_out[i], x) for i, x in zip(used, out, strict=True)]
        d_lse = [dense(d_lse[i]) for i in used]
        for at, members in enumerate(LISTS_BACKWARD.run((Q, K, V, out, lse, d_out, d_lse), record)):
            for i, gradient in zip(used, members, strict=True):
                gradients[at * count + i] = gradient
        return gradients


class Packed(_Attention):
    entry, compute, check = _native.varlen_attention, _native.compute_varlen, _native.check_varlen

    def autocast(self, operands: Operands, options: Options) -> Operands:
        return *lowered([operands[:3]])[0], *operands[3:]

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        q, _, v = operands[:3]
        return _new_out(q, v), _new_lse(q)

    def remember(
        self, operands: Operands, options: Options, outputs: Any, needs: Sequence[bool], eager: bool
    ) -> tuple[Options, Sequence[Tensor]]:
        return options, (*operands, *outputs)

    def gradients(self, record: Options, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        d_out, d_lse = incoming
        operands = *saved, _dense_or_zeros(d_out, saved[-2]), dense(d_lse)
        return *PACKED_BACKWARD.run(operands, record), None, None, None


class Gradients(_Attention, Backward):
    """The operands are the forward call's, and then out, lse, d_out and d_lse."""

    operation = "attention"

    def __init__(self, name: str, schema: str, compute: Native) -> None:
        super().__init__(name, schema)
        self.compute = compute

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        others = *operands[:-4], *operands[-3:]
        return _Attention.invoke(self, function, others, options, operands[-4], False)

    def new_results(self, operands: Operands, options: Options) -> Any:
        if self.takes_lists:
            return tuple([x.new_empty(x.shape) for x in members] for members in operands[:3])
        return tuple(x.new_empty(x.shape) for x in operands[:3])


_LISTS = "Tensor[] Q, Tensor[] K, Tensor[] V"
_PACKED = "Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, Tensor? seqused_k"
_OPTIONS = "str? causal, Scalar? scale, SymInt window_left, SymInt window_right, " + ", ".join(
    f"{kind} {name}" for name, kind in PLAIN_OPTIONS.items() if name != "return_lse"
)
LISTS = Lists("attention", f"({_LISTS}, {_OPTIONS}) -> (Tensor[] out, Tensor[] lse)")
LISTS_BACKWARD = Gradients(
    "attention_backward",
    f"({_LISTS}, Tensor[] out, Tensor[] lse, Tensor[] d_out, Tensor?[] d_lse, {_OPTIONS})"
    " -> (Tensor[] d_Q, Tensor[] d_K, Tensor[] d_V)",
    _native.attention_gradients,
)
PACKED = Packed("varlen_attention", f"({_PACKED}, {_OPTIONS}) -> (Tensor out, Tensor lse)")
PACKED_BACKWARD = Gradients(
    "varlen_attention_backward",
    f"({_PACKED}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, {_OPTIONS})"
    " -> (Tensor d_q, Tensor d_k, Tensor d_v)",
    _native.varlen_gradients,
)


def _new_out(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[1], v.shape[2]))


def _new_lse(q: Tensor) -> Tensor:
    return q.new_empty((q.shape[1], q.shape[0]), dtype=torch.promote_types(q.dtype, torch.float32))


def _dense_or_zeros(d_out: Tensor | None, out: Tensor) -> Any:
    return torch.zeros_like(out) if d_out is None else dense(d_out)
