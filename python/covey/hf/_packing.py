"""How the rows of a batch become covey's packed sequences."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing


class Packing(NamedTuple):
    """The sequences of a batch's queries, or of its keys. By default each row is one."""

    offsets: Tensor | None = None
    places: Tensor | None = None  # [batch, length]: where each token goes, if tokens move


class Layout(NamedTuple):
    """The offsets of a layer's calls."""

    cu_q: Tensor
    cu_k: Tensor
    # If a row's last query may be padding, it has a call of its own. These cut each row's keys in
    # two: those that it does not see, and those that it does.
    last_cu_k: Tensor | None = None


def without_padding(real: Tensor) -> Packing:
    """Padding goes to the end, outside every sequence, so no shape depends on a value."""
    flat = real.flatten()
    places = torch.where(flat, flat.cumsum(0) - 1, len(flat) - (~flat).cumsum(0))
    offsets = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    return Packing(offsets, places.view(real.shape))


def pack(states: Tensor, packing: Packing) -> Tensor:
    """From [batch, heads, length, dim] to [tokens, heads, dim]."""
    tokens = states.transpose(1, 2)
    if packing.places is None:
        return tokens.flatten(0, 1)
    if packing.places.shape != tokens.shape[:2]:
        raise ValueError(
            f"the attention mask is for [batch, tokens] = {list(packing.places.shape)}, "
            f"but the layer has {list(tokens.shape[:2])}"
        )
    packed = tokens.new_empty(packing.places.numel(), *tokens.shape[2:])
    packed[packing.places.to(states.device)] = tokens
    return packed


def row_offsets(states: Tensor, packing: Packing) -> Tensor:
    if packing.offsets is None:
        return torch.arange(states.shape[0] + 1, device=states.device) * states.shape[2]
    return packing.offsets.to(states.device)


def split(rows: Layout, queries: Packing, starts: Tensor) -> Layout:
    """Begins a new sequence at each query that `starts`, [batch, length], marks.

    None is first in its row. A row's last query is at its last key.
    """
    if queries.places is None:
        at_q = torch.arange(starts.numel(), device=starts.device).view(starts.shape)
    else:
        at_q = queries.places.to(starts.device)
    at_k = at_q + (rows.cu_k - rows.cu_q)[1:, None]

    first = torch.arange(starts.shape[1], device=starts.device) == 0
    chosen = _indices_then_end((starts | first).flatten())

    def offsets(cu: Tensor, at: Tensor) -> Tensor:
        return torch.cat([torch.where(first, cu[:-1, None], at).flatten(), cu[-1:]])[chosen]

    last_cu_k = rows.last_cu_k
    if last_cu_k is not None:
        last_cu_k = last_cu_k.clone()
        last_cu_k[1::2] = last_cu_k[1::2].maximum((at_k * starts).amax(1))
    return Layout(offsets(rows.cu_q, at_q), offsets(rows.cu_k, at_k), last_cu_k)


def _indices_then_end(flags: Tensor) -> Tensor:
    if is_tracing(flags):  # Their number is unknown: allow for all, and repeat the end.
        numbers = torch.arange(1, len(flags) + 2, device=flags.device)
        return torch.searchsorted(flags.cumsum(0), numbers)
    return torch.nn.functional.pad(flags.nonzero()[:, 0], (0, 1), value=len(flags))
