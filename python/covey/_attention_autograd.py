"""One node of torch's graph for an attention call, eager or traced.

`run` is the forward pass below autograd. It takes the operator's arguments and gives out and lse.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _attention_call
from covey._attention_call import Options
from covey._call import is_unseen

Run = Callable[..., Any]


def differentiable_list(run: Run, lists: Sequence[Any], options: Options) -> Any:
    Q, K, V = lists
    results = _apply_to_lists(run, options, *Q, *K, *V)
    return list(results[: len(Q)]), list(results[len(Q) :])


def differentiable_packed(run: Run, operands: Sequence[Any], options: Options) -> Any:
    return _apply_to_packed(run, options, *operands)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, options: Options, *tensors: Tensor) -> tuple[Tensor, ...]:
        out, lse = run(*split(tensors, 3), *options)
        ctx.options = options
        ctx.save_for_backward(*tensors, *out, *lse)
        ctx.set_materialize_grads(False)
        needs = zip(*split(ctx.needs_input_grad[2:], 3), strict=True)
        constant = [i for i, each in enumerate(needs) if not any(each)]
        ctx.mark_non_differentiable(*(results[i] for results in (out, lse) for i in constant))
        return *out, *lse

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        d_out, d_lse = split(incoming, 2)
        count, saved = len(d_out), ctx.saved_tensors
        used = [i for i in range(count) if d_out[i] is not None or d_lse[i] is not None]
        Q, K, V, out, lse = ([members[i] for i in used] for members in split(saved, 5))
        d_out = [_dense_or_zeros(d_out[i], x) for i, x in zip(used, out, strict=True)]
        d_lse = [_dense(d_lse[i]) for i in used]

        gradients: list[Tensor | None] = [None] * (3 * count)
        if used:
            unseen = is_unseen((*saved, *incoming))
            run = _attention_call.list_gradients if unseen else torch.ops.covey.attention_backward
            for at, members in enumerate(run(Q, K, V, out, lse, d_out, d_lse, *ctx.options)):
                for i, gradient in zip(used, members, strict=True):
                    gradients[at * count + i] = gradient
        return None, None, *gradients


class VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, options: Options, *operands: Tensor | None) -> Any:
        out, lse = run(*operands, *options)
        ctx.options = options
        ctx.save_for_backward(*operands, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        tensors = *saved, _dense_or_zeros(d_out, saved[-2]), _dense(d_lse)
        if is_unseen(tensors):
            gradients = _attention_call.packed_gradients(*tensors, *ctx.options)
        else:
            gradients = torch.ops.covey.varlen_attention_backward(*tensors, *ctx.options)
        return None, None, *gradients, None, None, None


# Function.apply first looks at each argument for torch.func's wrappers, which callers have refused.
_apply_to_lists: Any = super(torch.autograd.Function, Attention).apply
_apply_to_packed: Any = super(torch.autograd.Function, VarlenAttention).apply


def split(members: Sequence[Any], parts: int) -> list[Sequence[Any]]:
    count = len(members) // parts
    return [members[i * count : (i + 1) * count] for i in range(parts)]


def _dense(gradient: Tensor | None) -> Tensor | None:
    return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient


def _dense_or_zeros(d_out: Tensor | None, out: Tensor) -> Tensor | None:
    return torch.zeros_like(out) if d_out is None else _dense(d_out)
