"""Keeps a token from attending to the other sequences of a packed row in a cache.

A cache does not record where its sequences start, and attention is never handed the cache. So a
layer notes that it has cached a packed row, and then refuses the calls that may continue one.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from covey._hf_checks import Check
from covey._hf_pattern import Request

# A layer's attribute: its cache's length, if its latest prompt is known to have been packed.
PACKED_LENGTH = "_covey_packed_length"
SOME_PROMPT = -1  # In its place: an earlier prompt was packed, or compiled code could not tell.


class Past(NamedTuple):
    """What the cache held before this call. Each is [batch, 1], or [1, 1] for all rows."""

    length: Tensor  # With padding.
    tokens: Tensor  # Without padding; 0 for a row whose queries are all padding.
    since_padding: Tensor  # generate() numbers padding 0, and counts on from there.
    first_query: Tensor  # The first that is not padding.


def read_past(request: Request, padding: Tensor | None) -> Past | None:
    if not isinstance(request.q_offset, Tensor) and request.q_offset == 0:
        return None
    # Tensors, so that a compiled step sees no new constant; a copy, since the cache will move on.
    zero = torch.zeros(1, 1, dtype=torch.int64, device=request.device)
    length = zero + request.q_offset
    if padding is None:
        return Past(length, length, length, zero)
    columns = torch.arange(padding.shape[1], device=padding.device)
    cached = columns < length
    has_query, first = padding.gather(
        1, (columns[: request.q_length] + length).expand(len(padding), -1)
    ).max(1, keepdim=True)
    tokens = (padding & cached).sum(1, keepdim=True) * has_query
    last_padding = (columns * (cached & ~padding)).amax(1, keepdim=True)
    return Past(length, tokens, length - last_padding, first)


def checks_of_past(module: nn.Module, past: Past, positions: Tensor | None) -> list[Check]:
    packed_length: int | None = getattr(module, PACKED_LENGTH, None)
    suspect: Tensor | None = None
    if packed_length is not None and packed_length != SOME_PROMPT:
        suspect = past.length.eq(packed_length)
    checks, likely = [], suspect is not None
    if positions is not None:
        positions = positions.to(past.length.device)
        position = positions.gather(1, past.first_query.expand(len(positions), 1))
        message = (
            "position_ids return to 0 right after the cached tokens, so covey cannot tell whether "
            "those are a prefix or another sequence; count on from them, or use a new cache"
        )
        checks.append(Check(_in_no_row(past, position == 0), message, positions.shape[1] > 1))
        if packed_length is not None:
            lags = (position < past.tokens) & (position != past.since_padding)
            suspect = lags if suspect is None else suspect | lags
    if suspect is not None:
        message = (
            "covey cannot continue from a cache that may hold several sequences in a row; "
            "give each sequence a row of its own"
        )
        checks.append(Check(_in_no_row(past, suspect), message, likely))
    return checks


def _in_no_row(past: Past, fault: Tensor) -> Tensor:
    return ~(fault & (past.tokens > 0)).any()


def note_prompt(module: nn.Module, past: Past | None, queries: int, packed: bool | None) -> None:
    """`packed` is None where the host cannot know."""
    if packed:
        setattr(module, PACKED_LENGTH, queries + (0 if past is None else int(past.length)))
    elif packed is None or hasattr(module, PACKED_LENGTH):
        setattr(module, PACKED_LENGTH, SOME_PROMPT)
