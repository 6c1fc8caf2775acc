"""The sequences and chunks of a batch's rows, as offsets or as a mask.

`starts` is [batch, queries], and marks each query that begins one. `real` marks those that are not
padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """For varlen_attention, on the flattened batch."""

    cu_q: Tensor
    cu_k: Tensor
    used_keys: Tensor | None = None  # A sequence's padding is at its end.
    order: Tensor | None = None  # The tokens, if they must move for that to hold.


def starts_at(offsets: Tensor, batch: int, length: int) -> Tensor:
    flags = torch.zeros(batch * length + 1, dtype=torch.bool, device=offsets.device)
    flags = flags.index_fill(0, offsets.long().clamp(0, batch * length), True)
    return flags[:-1].view(batch, length)


def with_chunks(starts: Tensor, real: Tensor | None, size: int) -> Tensor:
    """Each sequence's chunks count from its first token, as they would if it ran alone."""
    columns = torch.arange(starts.shape[1], device=starts.device)
    origins = (_with_first_tokens(starts, real) * columns).cummax(1).values
    return (columns - origins) % size == 0


def _with_first_tokens(starts: Tensor, real: Tensor | None) -> Tensor:
    """Left padding becomes a sequence of its own."""
    return starts if real is None else starts | (real & (real.cumsum(1) == 1))


def as_offsets(starts: Tensor, real: Tensor | None, most: int, has_gaps: bool) -> Sequences:
    """`most` bounds the number of starts. The sequences that are left over are empty."""
    batch, length = starts.shape
    row_starts = torch.arange(length, device=starts.device) == 0
    numbers = (_with_first_tokens(starts, real) | row_starts).flatten().cumsum(0)
    most += batch if real is None else 2 * batch
    offsets = torch.searchsorted(numbers, torch.arange(1, most + 2, device=starts.device))
    if real is None:
        return Sequences(offsets, offsets)
    real = real.flatten()
    used_keys = torch.nn.functional.pad(real.cumsum(0), (1, 0))[offsets].diff()
    order = (2 * numbers + ~real).argsort(stable=True) if has_gaps else None
    return Sequences(offsets, offsets, used_keys, order)


def as_mask(starts: Tensor, first: int | Tensor, keys: int) -> Tensor:
    """[batch, 1, queries, keys]. The keys before `first` belong to the first query's sequence."""
    numbers = starts.cumsum(1)
    queries = (torch.arange(keys, device=starts.device) - first).clamp(0, starts.shape[1] - 1)
    return numbers[:, None, :, None] == numbers.index_select(1, queries)[:, None, None, :]
