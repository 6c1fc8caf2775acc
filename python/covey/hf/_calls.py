"""What the running model was called with, and the mark on a cache that holds a packed row.

A cache does not record where its sequences start, so no token may continue from such a row. The
mark is a tensor where the host could not tell whether the row was packed.
"""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

MARK = "_covey_packed"


@dataclass
class Call:
    """A model's arguments, which its mask builder and its layers may not be told."""

    outer: "Call | None"  # That of the model which holds this one.
    positions: Tensor | None
    offsets: tuple[Tensor | None, Tensor | None]  # cu_seq_lens_q and cu_seq_lens_k
    has_token_types: bool
    takes_positions: bool  # Otherwise the model numbers a row's tokens itself.
    mask_form: str | None  # The implementation whose masks its code needs, if not covey's.
    may_cache: bool
    packed_before: bool | Tensor  # The mark on its cache.
    patterns: list[Any]  # Those of its masks, which share one wait for the GPU.
    packed: bool | Tensor | None = None  # The next mark, once a causal layer has run.


class _Running(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None  # torch.compile misreads a default that is on the class.


# A checkpointed layer runs again after its call has ended, and then only its mask has that call.
RUNNING = _Running()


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
