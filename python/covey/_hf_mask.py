"""transformers' masks as packed sequences. One is made for each forward pass, for all layers."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from covey._hf_pattern import MaskFunction, is_plain, read_pattern


class Packing(NamedTuple):
    """How a batch's queries, or its keys, become sequences. By default each row is one."""

    offsets: Tensor | None = None
    places: Tensor | None = None  # [batch, length]: where each token goes, if tokens move


@dataclass
class Mask:
    causal: bool
    window: tuple[int, int]
    queries: Packing = Packing()  # noqa: RUF009
    keys: Packing = Packing()  # noqa: RUF009
    may_be_packed: bool = False  # position_ids have yet to be searched for sequences.
    last_query_offsets: tuple[Tensor, Tensor] | None = None  # If the last query may be padding.

    # generate() hands a static cache's mask to the model, which converts any of two dimensions.
    ndim: ClassVar[int] = 4

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            'this model computes with its attention mask itself, so it cannot use "covey"'
        )


def make_mask(*, mask_function: MaskFunction, attention_mask: Any = None, **sizes: Any) -> Mask:
    if isinstance(attention_mask, Mask):
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        refuse_tensor(attention_mask)
    # torch.compile cannot look into a closure, so the graph breaks here, before the first layer.
    make = _new_mask if is_plain(mask_function) else _uncompiled_new_mask
    return make(mask_function, attention_mask, **sizes)


def _new_mask(
    mask_function: MaskFunction,
    attention_mask: Tensor | None,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """Query i is token q_offset + i of its row, and key j is token kv_offset + j."""
    causal, window, sequence_ids = read_pattern(mask_function)
    if sequence_ids is not None:  # transformers packs only where there is no padding or cache.
        packing = packing_of_sequences(sequence_ids)
        return Mask(causal, window, packing, packing)

    positional = causal or window != (-1, -1)
    first_query = q_offset - kv_offset  # Counted in keys. A static cache keeps it on the device.
    on_host = not isinstance(first_query, Tensor)
    ends_align = on_host and first_query + q_length == kv_length
    if positional and not ends_align:
        if not causal:
            raise NotImplementedError("covey's bidirectional window needs a query at the last key")
        if on_host and not 0 <= first_query <= kv_length - q_length:
            raise NotImplementedError("covey's causal mask needs a key at each query's position")
    if attention_mask is None and (ends_align or not positional):
        return Mask(causal, window, may_be_packed=causal)

    padding = prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None:
        real = torch.ones(batch_size, kv_length, dtype=torch.bool, device=device)
    else:
        real = padding[:, kv_offset : kv_offset + kv_length]
    if not positional:  # This may be cross-attention, where padding says nothing of the queries.
        return Mask(False, window, keys=_packing_without_padding(real))
    mask = _positional_mask(causal, window, real, first_query, q_length)
    if causal and padding is None:
        mask.may_be_packed = True
    elif causal and q_length > 1:
        mask.last_query_offsets = _offsets_of_last_query(real, first_query + q_length, window[0])
    return mask


_uncompiled_new_mask = torch.compiler.disable(_new_mask)  # type: ignore[no-untyped-call]


def _positional_mask(
    causal: bool, window: tuple[int, int], real: Tensor, first_query: int | Tensor, queries: int
) -> Mask:
    """Drops padding and a static cache's spare keys, so that queries end where the keys do."""
    columns = torch.arange(real.shape[1], device=real.device)
    real = real & (columns < first_query + queries)
    if queries == 1:
        if window[0] != -1:
            real = real & (columns >= first_query - window[0])
        return Mask(False, (-1, -1), keys=_packing_without_padding(real))

    if any(0 <= side < real.shape[1] - 1 for side in window):
        _refuse_gaps(real)
    real_queries = real.index_select(1, columns[:queries] + first_query)
    return Mask(
        causal, window, _packing_without_padding(real_queries), _packing_without_padding(real)
    )


def _offsets_of_last_query(real: Tensor, end: int | Tensor, left: int) -> tuple[Tensor, Tensor]:
    """Cuts a row's packed keys in two: those before the window, with no query, and the rest."""
    columns = torch.arange(real.shape[1], device=real.device)
    real = real & (columns < end)
    hidden = real & (columns < (0 if left == -1 else end - 1 - left))
    lengths = torch.stack([hidden.sum(1), (real & ~hidden).sum(1)], 1).flatten()
    cu_k = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return torch.arange(len(cu_k), device=real.device) // 2, cu_k


def _refuse_gaps(real: Tensor) -> None:
    """A window counts padding too, so closing a gap would let it reach further."""
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    if (runs > 1).any():
        raise NotImplementedError(
            "covey cannot express a sliding window over a row with padding between its tokens"
        )


def _packing_without_padding(real: Tensor) -> Packing:
    """Padding goes to the end, outside every sequence, so no shape depends on a value."""
    flat = real.flatten()
    places = torch.where(flat, flat.cumsum(0) - 1, len(flat) - (~flat).cumsum(0))
    offsets = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0))
    return Packing(offsets, places.view(real.shape))


def packing_of_sequences(sequence_ids: Tensor) -> Packing:
    starts = (sequence_ids.diff(prepend=sequence_ids[:, :1] - 1) != 0).flatten()
    tokens = len(starts)
    if is_tracing(starts):  # Their number is unknown: allow one a token, and leave the rest empty.
        numbers = torch.arange(1, tokens + 2, device=starts.device)
        return Packing(torch.searchsorted(starts.cumsum(0), numbers))
    return Packing(torch.nn.functional.pad(starts.nonzero()[:, 0], (0, 1), value=tokens))


def refuse_tensor(mask: Any) -> NoReturn:
    raise NotImplementedError(
        f"covey cannot express a {len(mask.shape)}-D attention_mask of shape {list(mask.shape)}; "
        "it takes a [batch, tokens] padding mask, through transformers' mask functions"
    )
