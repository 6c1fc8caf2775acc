"""The empty results that tracers get, laid out as the extension lays out real ones."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false


def new_heads(model: Tensor, dim: int, heads_first: bool) -> Tensor:
    """Like `model` but for its last side. A batch's tokens come before its heads if its do."""
    if model.ndim == 3:
        return model.new_empty((*model.shape[:2], dim))
    tokens, heads = (2, 1) if heads_first else (1, 2)
    tokens_lead = guard_or_false(model.stride(tokens) > model.stride(heads))
    order = (0, tokens, heads, 3) if tokens_lead else (0, heads, tokens, 3)
    shape = (*model.shape[:3], dim)
    return torch.empty_permuted(shape, order, dtype=model.dtype, device=model.device)


def new_lse(q: Tensor, heads_first: bool) -> Tensor:
    shape = q.shape[:3] if heads_first else (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return q.new_empty(shape, dtype=torch.promote_types(q.dtype, torch.float32))
