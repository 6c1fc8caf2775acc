"""Which keys a query sees, from the arguments of transformers' mask hook.

The mask function is only ever called: how transformers composes it changes between releases.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from covey._hf_checks import Check


@dataclass
class Request:
    """The hook's arguments. Query i is token q_offset + i, and key j is token kv_offset + j."""

    mask_function: Callable[..., Any]
    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int | Tensor = 0  # A static cache keeps it on the device.
    kv_offset: int = 0
    attention_mask: Tensor | None = None
    local_size: int | None = None
    allow_is_causal_skip: bool = False
    allow_is_bidirectional_skip: bool | None = None  # Only bidirectional masks come with it.
    use_vmap: bool = False  # Set if the model has added a function of its own.
    device: torch.device | str = "cpu"
    dtype: torch.dtype | None = None
    config: Any = None


def stated_pattern(request: Request) -> tuple[bool, tuple[int, int]]:
    """Whether the mask is causal, and its window. Unless `is_as_stated`, it may hold more."""
    if _is_plain(request):
        return request.mask_function is masking_utils.causal_mask_function, (-1, -1)
    causal, size = request.allow_is_bidirectional_skip is None, request.local_size
    if size is None:
        return causal, (-1, -1)
    return causal, (size - 1, -1) if causal else (size, size)


def is_as_stated(request: Request) -> bool:
    """transformers lets sdpa skip a mask only if nothing has been laid over it."""
    may_skip = request.allow_is_causal_skip or bool(request.allow_is_bidirectional_skip)
    slides = request.local_size == getattr(request.config, "sliding_window", None)
    return _is_plain(request) or (may_skip and slides and request.local_size is not None)


def _is_plain(request: Request) -> bool:
    return (
        request.mask_function is masking_utils.causal_mask_function
        or request.mask_function is masking_utils.bidirectional_mask_function
    )


def whole_mask(request: Request, padding: Tensor | None) -> Tensor:
    """[batch, queries, keys], as sdpa gets it."""
    mask: Any = masking_utils.sdpa_mask(
        batch_size=request.batch_size,
        q_length=request.q_length,
        kv_length=request.kv_length,
        q_offset=request.q_offset,
        kv_offset=request.kv_offset,
        mask_function=request.mask_function,
        attention_mask=padding,
        allow_is_causal_skip=False,
        use_vmap=request.use_vmap,
        device=request.device,
    )
    return mask[:, 0]  # type: ignore[no-any-return]


def find_sequences(request: Request) -> tuple[Tensor | None, Check]:
    """The queries that start a sequence, and a check that the mask holds nothing else unstated."""
    causal, (left, right) = stated_pattern(request)
    right = 0 if causal else right
    device, keys = request.device, request.kv_length
    own = torch.arange(request.q_length, device=device)[:, None]
    own = own + (request.q_offset - request.kv_offset)
    whole = whole_mask(request, None) if request.use_vmap else None

    def sees(columns: Tensor) -> Tensor:
        columns = columns.expand(request.batch_size, request.q_length, -1)
        if whole is not None:
            return whole.gather(2, columns)
        rows = torch.arange(request.batch_size, device=device)[:, None, None]
        head, offset = rows.new_zeros(()), request.kv_offset
        return request.mask_function(rows, head, own + offset, columns + offset)  # type: ignore[no-any-return]

    if whole is None:
        # transformers' own functions give a query one run of keys, so its possible ends suffice.
        steps = (-keys, -left - 1, -left, -1, 0, 1, right, right + 1, keys)
        columns = torch.cat([own + step for step in steps], 1).clamp(0, keys - 1)
    else:
        columns = torch.arange(keys, device=device).expand(request.q_length, keys)
    expected = torch.ones_like(columns, dtype=torch.bool)
    if left != -1:
        expected = expected & (columns >= own - left)
    if right != -1:
        expected = expected & (columns <= own + right)

    starts = None
    if _may_hold_sequences(request):
        starts = ~sees((own - 1).clamp(min=0))[:, :, 0]
        sequences = starts.cumsum(1)
        expected = expected & (sequences[:, columns] == sequences[:, :, None])
    return starts, Check(
        (sees(columns) == expected).all(),
        "covey cannot express this model's blockwise or custom mask function; "
        "it has causal, bidirectional and sliding masks, padding and packing",
    )


def _may_hold_sequences(request: Request) -> bool:
    """transformers packs only where there is no padding and nothing cached."""
    return (
        request.attention_mask is None
        and not isinstance(request.q_offset, Tensor)
        and request.q_offset == request.kv_offset == 0
        and request.q_length == request.kv_length
    )
