"""Keeps a token from attending to the other sequences of a packed row in a cache.

A cache does not record where its sequences start, so one that has taken a packed row gets a mark.
The mark is a tensor where the host could not tell whether the row was packed.
"""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from covey.hf._refusals import Check, unless

MARK = "_covey_packed"


@dataclass
class Call:
    """What a model was called with, which its mask builder and its layers may not be told."""

    outer: "Call | None"  # That of the model which holds this one.
    positions: Tensor | None
    takes_positions: bool  # Otherwise the model numbers a row's tokens itself.
    may_cache: bool
    packed_before: bool | Tensor  # The mark on its cache.
    packed: bool | Tensor | None = None  # The next mark, once a causal layer has run.


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None  # torch.compile misreads a default that is on the class.


# A checkpointed layer runs again after its call has ended, and then only its mask has that call.
RUNNING = _Running()


class Past(NamedTuple):
    """What the cache held before this call."""

    any_columns: bool | Tensor  # A static cache keeps its length on the device.
    # These are [batch, 1], or [1, 1] for all rows.
    tokens: Tensor  # Without padding; 0 for a row whose queries are all padding.
    first_query: Tensor  # The first that is not padding.


def past_of_unmasked(query: Tensor, key: Tensor) -> Past | None:
    cached = key.shape[2] - query.shape[2]
    if cached <= 0:
        return None
    zero = query.new_zeros(1, 1, dtype=torch.int64)
    return Past(True, zero + cached, zero)


def checks_of_past(
    past: Past, mark: bool | Tensor, positions: Tensor | None, waits: bool
) -> list[Check]:
    checks, device = [], past.tokens.device
    if mark is not False:
        message = (
            "covey cannot continue from a cache that holds several sequences in a row; "
            "give each sequence a row of its own"
        )
        packed = (mark.to(device) if isinstance(mark, Tensor) else mark) & past.any_columns
        checks.append(unless(packed, message, waits))
    if positions is not None:
        position = positions.to(device).gather(1, past.first_query.expand(len(positions), 1))
        message = (
            "position_ids return to 0 right after the cached tokens, so covey cannot tell whether "
            "those are a prefix or another sequence; count on from them, or use a new cache"
        )
        checks.append(unless(((position == 0) & (past.tokens > 0)).any(), message, waits))
    return checks


def cache_among(values: list[Any]) -> Cache | None:
    for value in values:
        if isinstance(value, Cache):
            return getattr(value, "self_attention_cache", value)
    return None


def mark_of(cache: Cache | None) -> bool | Tensor:
    return getattr(cache, MARK, False)


def set_mark(cache: Cache, packed: bool | Tensor) -> None:
    if isinstance(packed, Tensor) and torch.compiler.is_compiling():
        packed = _lasting_copy(packed)
    setattr(cache, MARK, packed)


@torch.library.custom_op(
    "covey_hf::lasting_copy", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _lasting_copy(mark: Tensor) -> Tensor:
    """Runs outside torch.compile's CUDA graphs, whose results last only until the next call."""
    return mark.clone()


_lasting_copy.register_fake(torch.empty_like)
