"""The empty results that tracers get, laid out as the extension lays out real ones."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false


def new_heads(model: Tensor, dim: int, heads_first: bool) -> Tensor:
    """Like `model` but for its last side. A batch's other sides lie in the order of its strides."""
    if model.ndim == 3:
        return model.new_empty((*model.shape[:2], dim))
    tokens, heads = (2, 1) if heads_first else (1, 2)
    tokens_lead = guard_or_false(model.stride(tokens) > model.stride(heads))
    sides = (tokens, heads) if tokens_lead else (heads, tokens)
    outer = [side for side in sides if _lies_outside_the_batch(model, side)]
    order = (*outer, 0, *(side for side in sides if side not in outer), 3)
    shape = (*model.shape[:3], dim)
    return torch.empty_permuted(shape, order, dtype=model.dtype, device=model.device)


def _lies_outside_the_batch(model: Tensor, side: int) -> bool:
    return (
        guard_or_false(model.shape[0] > 1)
        and guard_or_false(model.shape[side] > 1)
        and guard_or_false(model.stride(side) > model.stride(0))
        and guard_or_false(model.stride(0) > 0)
    )


def new_lse(q: Tensor, heads_first: bool) -> Tensor:
    shape = q.shape[:3] if heads_first else (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return q.new_empty(shape, dtype=torch.promote_types(q.dtype, torch.float32))
