"""Who needs to see a call on torch tensors: autograd, a tracer, or nobody."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from covey import _native, _torch

_PLAIN_TYPES = {*_torch.PLAIN_TYPES, type(None)}


def needs_gradients(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether nothing needs to see an operator: no tracer, mode, subclass or meta device."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and _PLAIN_TYPES.issuperset(map(type, tensors))
        and not _native.is_watched()
        and not _starts_on_meta(tensors)
    )


def is_unseen(tensors: Sequence[Tensor | None]) -> bool:
    """Whether neither autograd nor anything else needs to see work on these."""
    return not torch.is_grad_enabled() and is_eager(tensors)


def _starts_on_meta(tensors: Iterable[Tensor | None]) -> bool:
    return next((tensor.is_meta for tensor in tensors if tensor is not None), False)
