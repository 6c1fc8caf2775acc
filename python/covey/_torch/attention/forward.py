"""The forward operators of attention over lists, packed batches and batches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _native
from covey._torch.attention.backward import BatchedGradients, ListGradients, PackedGradients
from covey._torch.attention.layouts import new_heads, new_lse
from covey._torch.attention.options import (
    DROPOUT,
    HEADS_FIRST,
    IS_SAVED,
    SHARED,
    Attention,
    schema_up_to,
)
from covey._torch.autocast import lowered
from covey._torch.operator import Native, Operands, Operator, Options, dense, flatten, split


def draw_seed(device: torch.device, shape: tuple[int, ...] = ()) -> Tensor:
    """On the device, so that no one waits for it and each replay of a graph draws another."""
    return torch.randint(2**62, shape, dtype=torch.int64, device=device)


class _Forward(Attention):
    def __init__(self, name: str, schema: str, backward: Operator) -> None:
        super().__init__(name, schema)
        self.backward = backward

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        return function(options, out, *operands, *self.absent)

    def autocast(self, operands: Operands, options: Options) -> Operands:
        return *lowered([operands[:3]])[0], *operands[3:]

    def seeded(self, operands: Operands, options: Options) -> Operands:
        if not (self.is_scored and 0 < options[DROPOUT] < 1 and operands[-1] is None):
            return operands
        q = operands[0][0] if self.takes_lists else operands[0]
        return (*operands[:-1], draw_seed(q.device)) if isinstance(q, Tensor) else operands

    def differentiable(
        self,
        operands: Operands,
        options: Options,
        tensors: Sequence[Any],
        eager: bool,
        share_storage: bool,
    ) -> Any:
        slopes = operands[-2] if self.is_scored else None
        if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "alibi_slopes requires a gradient, which covey does not compute; "
                "detach it, or make a bias from it"
            )
        return Operator.differentiable(self, operands, options, tensors, eager, share_storage)


class Lists(_Forward):
    entry, compute, check = _native.attention, _native.compute_attention, _native.check_attention

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        results = function(options, out, *operands, *self.absent, share_storage)
        lacks_remainders = self.is_scored and type(results) is tuple and len(results) == 2
        return (*results, []) if lacks_remainders and options[IS_SAVED] else results

    def autocast(self, operands: Operands, options: Options) -> Operands:
        return *lowered(operands[:3]), *operands[3:]

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        Q, _, V = operands[:3]
        out = [new_heads(q, v.shape[2], False) for q, v in zip(Q, V, strict=True)]
        lse = [new_lse(q, False) for q in Q]
        if not self.is_scored:
            return out, lse
        has_floats = any(map(_is_float, operands[3] or ()))
        return out, lse, [new_lse(q, False) for q in Q if has_floats]

    def remember(
        self, operands: Operands, options: Options, outputs: Any, needs: Sequence[bool], eager: bool
    ) -> tuple[Any, Sequence[Tensor]]:
        return (options, len(operands[0]), needs), (*self.tensors_of(operands), *outputs)

    def gradients(self, record: Any, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        options, count, needs = record
        listed = len(needs) - 3 * self.is_scored
        d_out, d_lse, _ = split([dense(x) for x in incoming], 3, count)
        unused = [i for i in range(count) if d_out[i] is None and d_lse[i] is None]
        if len(unused) == count:
            return [None] * len(needs)
        Q, K, V, bias = split(list(saved[:listed]), 4, count)
        out, lse, remainder = split(list(saved[len(needs) :]), 3, count)
        if unused:
            _blank(unused, (Q, K, V, out), (lse, remainder), bias)
        d_out = [torch.zeros_like(out[i]) if x is None else x for i, x in enumerate(d_out)]

        if self.is_scored:
            wanted = [x is not None and needs[3 * count + i] for i, x in enumerate(bias)]
            operands = Q, K, V, bias or None, out, lse, d_out, d_lse, remainder or None
            *first, scores = self.backward.run(
                (*operands, *saved[listed : len(needs)]), (*options, [*wanted, needs[listed]])
            )
            gradients = [*flatten(first), *_placed(scores, [*wanted, needs[listed]]), None, None]
        else:
            gradients = flatten(self.backward.run((Q, K, V, out, lse, d_out, d_lse), options))
        for i in unused:
            gradients[i : 3 * count : count] = None, None, None
        return gradients


def _blank(unused: list[int], by_token: Sequence[Any], by_head: Sequence[Any], bias: Any) -> None:
    """Make problems empty. The others keep their numbers, on which dropout and slopes depend."""
    blanks = [(members, members[unused[0]][:0]) for members in by_token]
    blanks += [(members, members[unused[0]][:, :0]) for members in by_head if members]
    for members, blank in [*blanks, (bias, None)] if bias else blanks:
        for i in unused:
            members[i] = blank


class _Tensors(_Forward):
    """What a packed batch and a batch share."""

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        q, _, v = operands[:3]
        return new_heads(q, v.shape[-1], options[HEADS_FIRST]), new_lse(q, options[HEADS_FIRST])

    def remember(
        self, operands: Operands, options: Options, outputs: Any, needs: Sequence[bool], eager: bool
    ) -> tuple[Any, Sequence[Tensor]]:
        return (options, needs), (*operands, *outputs)

    def gradients(self, record: Any, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        options, needs = record
        own = len(needs) - 3 * self.is_scored
        out, lse, *remainder = saved[len(needs) :]
        d_out = torch.zeros_like(out) if incoming[0] is None else dense(incoming[0])
        operands = *saved[:own], out, lse, d_out, dense(incoming[1])
        if not self.is_scored:
            return *self.backward.run(operands, options), None, None, None
        # A batch's own tensors end with its bias. A packed batch's last holds integers.
        wanted = list(needs[own - 1 : own + 1])
        d_q, d_k, d_v, *scores = self.backward.run(
            (*operands, remainder[0] if remainder else None, *saved[own : len(needs)]),
            (*options, wanted),
        )
        return d_q, d_k, d_v, *[None] * (own - 4), *_placed(scores, wanted), None, None


class Packed(_Tensors):
    entry, compute, check = _native.varlen_attention, _native.compute_varlen, _native.check_varlen


class Batched(_Tensors):
    """It gives out and lse, and for a bias of floats also the remainder of lse."""

    entry, compute = _native.batched_attention, _native.compute_batched
    check = _native.check_batched
    layout_tag = torch.Tag.needs_exact_strides  # The result's strides follow from q's.

    def new_results(self, operands: Operands, options: Options) -> Any:
        out, lse = super().new_results(operands, options)
        return [out, lse, torch.empty_like(lse)] if _is_float(operands[4]) else [out, lse]


def _is_float(bias: Tensor | None) -> bool:
    return bias is not None and bias.is_floating_point()


def _placed(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    each = iter(gradients)
    return [next(each) if is_wanted else None for is_wanted in wanted]


_LISTS = "Tensor[] Q, Tensor[] K, Tensor[] V"
_PACKED = "Tensor q, Tensor k, Tensor v, Tensor cu_q, Tensor cu_k, Tensor? seqused_k"
_BATCHED = "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? bias"
_SAVED_LISTS = "Tensor[] out, Tensor[] lse, Tensor[] d_out, Tensor?[] d_lse"
_SAVED = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse"
_PLAIN = schema_up_to("deterministic")
_SCORED = f"{SHARED}, {schema_up_to('dropout')}"
_ALL = f"{SHARED}, {schema_up_to('heads_first')}"

# An operator's results cannot grow, or saved programs would break. So the calls on lists and packed
# batches that need more results, or more gradients, have the scored operators.
Lists(
    "attention",
    f"({_LISTS}, {_PLAIN}) -> (Tensor[] out, Tensor[] lse)",
    ListGradients(
        "attention_backward",
        f"({_LISTS}, {_SAVED_LISTS}, {_PLAIN}) -> (Tensor[] d_Q, Tensor[] d_K, Tensor[] d_V)",
    ),
)
Lists(
    "scored_attention",
    f"({_LISTS}, Tensor?[] bias, {_SCORED})"
    " -> (Tensor[] out, Tensor[] lse, Tensor[] lse_remainder)",
    ListGradients(
        "scored_attention_backward",
        f"({_LISTS}, Tensor?[] bias, {_SAVED_LISTS}, Tensor?[] lse_remainder, {_SCORED}, "
        "bool[] needs) -> (Tensor[] d_Q, Tensor[] d_K, Tensor[] d_V, Tensor[] needed)",
    ),
)
Packed(
    "varlen_attention",
    f"({_PACKED}, {_PLAIN}) -> (Tensor out, Tensor lse)",
    PackedGradients(
        "varlen_attention_backward",
        f"({_PACKED}, {_SAVED}, {_PLAIN}) -> (Tensor d_q, Tensor d_k, Tensor d_v)",
    ),
)
Packed(
    "scored_varlen_attention",
    f"({_PACKED}, {_SCORED}) -> (Tensor out, Tensor lse)",
    PackedGradients(
        "scored_varlen_attention_backward",
        f"({_PACKED}, {_SAVED}, Tensor? lse_remainder, {_SCORED}, bool[] needs) -> Tensor[]",
    ),
)
Batched(
    "batched_attention",
    f"({_BATCHED}, {_ALL}) -> Tensor[]",
    BatchedGradients(
        "batched_attention_backward",
        f"({_BATCHED}, {_SAVED}, Tensor? lse_remainder, {_ALL}, bool[] needs) -> Tensor[]",
    ),
)
