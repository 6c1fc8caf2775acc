"""transformers' masks as packed rows. One is made for each forward pass, for all layers.

The mask function is only ever called: how transformers composes it changes between releases.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.masking_utils import prepare_padding_mask

from covey.hf._cache import RUNNING, Call, Past
from covey.hf._packing import Layout, Packing, without_padding
from covey.hf._refusals import Check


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


def _stated_pattern(request: Request) -> tuple[bool, tuple[int, int]]:
    """Whether the mask is causal, and its window. Unless `_is_as_stated`, it may hold more."""
    if _is_plain(request):
        return request.mask_function is masking_utils.causal_mask_function, (-1, -1)
    causal, size = request.allow_is_bidirectional_skip is None, request.local_size
    if size is None:
        return causal, (-1, -1)
    return causal, (size - 1, -1) if causal else (size, size)


def _is_as_stated(request: Request) -> bool:
    """transformers lets sdpa skip a mask only if nothing has been laid over it."""
    may_skip = request.allow_is_causal_skip or bool(request.allow_is_bidirectional_skip)
    slides = request.local_size == getattr(request.config, "sliding_window", None)
    return _is_plain(request) or (may_skip and slides and request.local_size is not None)


def _is_plain(request: Request) -> bool:
    return (
        request.mask_function is masking_utils.causal_mask_function
        or request.mask_function is masking_utils.bidirectional_mask_function
    )


def _whole_mask(request: Request, padding: Tensor | None) -> Tensor:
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


def _find_sequences(request: Request) -> tuple[Tensor | None, Check]:
    """The queries that start a sequence, and a check that the mask holds nothing else unstated."""
    causal, (left, right) = _stated_pattern(request)
    right = 0 if causal else right
    device, keys = request.device, request.kv_length
    own = torch.arange(request.q_length, device=device)[:, None]
    own = own + (request.q_offset - request.kv_offset)
    whole = _whole_mask(request, None) if request.use_vmap else None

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


KNOWN_ARGUMENTS = frozenset(each.name for each in fields(Request))


@dataclass
class Mask:
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    queries: Packing = Packing()  # noqa: RUF009
    keys: Packing = Packing()  # noqa: RUF009
    last_cu_k: Tensor | None = None  # As in Layout.
    starts: Tensor | None = None  # [batch, queries]: where the mask function starts a sequence
    custom: bool = False
    implied: bool = False  # The model made no mask.
    # Only a causal mask has these.
    past: Past | None = None
    call: Call | None = None
    config: Any = None
    # Models also make masks that no layer uses, so only a layer raises these.
    refusal: str | None = None
    checks: list[Check] = field(default_factory=list)
    # The first layer's layout, and the positions and offsets that it came from.
    shared: tuple[Layout, list[Tensor | None]] | None = None

    # generate() hands a static cache's mask to the model, which converts any of two dimensions.
    ndim: ClassVar[int] = 4

    def contiguous(self) -> "Mask":
        """In transformers 5.22, generate() takes any mask for a tensor."""
        return self

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            'this model computes with its attention mask itself, so it cannot use "covey"'
        )


def make_mask(**arguments: Any) -> Mask:
    given = arguments.get("attention_mask")
    if isinstance(given, Mask):
        return given
    if given is not None and given.ndim != 2:
        refuse_tensor(given)
    for name, value in arguments.items():
        if name not in KNOWN_ARGUMENTS and value is not None:
            return Mask(refusal=f"covey does not know the mask argument {name}")
    request = Request(**{name: x for name, x in arguments.items() if name in KNOWN_ARGUMENTS})
    refusal = _why_refused(request)
    return _new_mask(request) if refusal is None else Mask(refusal=refusal)


def _why_refused(request: Request) -> str | None:
    causal, window = _stated_pattern(request)
    size, first_query = request.local_size, request.q_offset - request.kv_offset
    if size is not None and size == getattr(request.config, "attention_chunk_size", None):
        return "covey cannot express chunked attention"
    if size is not None and size < (1 if causal else 0):
        return f"covey cannot express a sliding window of {size}"
    if not causal and window != (-1, -1) and not _ends_align(request):
        return "covey's bidirectional window needs a query at the last key"
    last_start = request.kv_length - request.q_length
    if causal and not isinstance(first_query, Tensor) and not 0 <= first_query <= last_start:
        return "covey's causal mask needs a key at each query's position"
    return None


def _ends_align(request: Request) -> bool:
    return (
        not isinstance(request.q_offset, Tensor)
        and request.q_offset + request.q_length == request.kv_offset + request.kv_length
    )


def _new_mask(request: Request) -> Mask:
    causal, window = _stated_pattern(request)
    padding = prepare_padding_mask(request.attention_mask, request.kv_length, request.kv_offset)
    mask = Mask(causal, window, custom=request.use_vmap)
    if causal:
        mask.past, mask.call, mask.config = (
            _read_past(request, padding),
            RUNNING.call,
            request.config,
        )

    positional, as_stated = causal or window != (-1, -1), _is_as_stated(request)
    whole_rows = padding is None and (_ends_align(request) or not positional)
    if request.q_length == 1 and not (whole_rows and as_stated):
        # Any mask of one query is a choice of keys.
        mask.window, mask.keys = (-1, -1), without_padding(_whole_mask(request, padding)[:, 0])
        return mask
    if not as_stated:
        mask.starts, check = _find_sequences(request)
        mask.checks.append(check)
    if whole_rows:
        return mask

    if padding is None:
        shape = request.batch_size, request.kv_length
        real = torch.ones(shape, dtype=torch.bool, device=request.device)
    else:
        real = padding[:, request.kv_offset : request.kv_offset + request.kv_length]
    if positional:
        _close_up(mask, request, real)
    else:  # This may be cross-attention, where padding says nothing of the queries.
        mask.keys = without_padding(real)
    return mask


def _read_past(request: Request, padding: Tensor | None) -> Past | None:
    offset = request.q_offset
    if not isinstance(offset, Tensor) and offset == 0:
        return None
    any_columns = (offset > 0).any() if isinstance(offset, Tensor) else True
    # Tensors, so that a compiled step sees no new constant; a copy, since the cache will move on.
    zero = torch.zeros(1, 1, dtype=torch.int64, device=request.device)
    length = zero + offset
    if padding is None:
        return Past(any_columns, length, zero)
    columns = torch.arange(padding.shape[1], device=padding.device)
    has_query, first = padding.gather(
        1, (columns[: request.q_length] + length).expand(len(padding), -1)
    ).max(1, keepdim=True)
    return Past(any_columns, (padding & (columns < length)).sum(1, keepdim=True) * has_query, first)


def _close_up(mask: Mask, request: Request, real: Tensor) -> None:
    """Drops padding and a static cache's spare keys, so that queries end where the keys do."""
    first_query = request.q_offset - request.kv_offset
    end = first_query + request.q_length
    columns = torch.arange(real.shape[1], device=real.device)
    real = real & (columns < end)
    mask.keys = without_padding(real)
    mask.queries = without_padding(real.index_select(1, columns[: request.q_length] + first_query))
    if request.attention_mask is None:
        return
    if any(0 <= side < real.shape[1] - 1 for side in mask.window):
        mask.checks.append(_check_for_gaps(real))
    if mask.causal:
        left = mask.window[0]
        hidden = real & (columns < (0 if left == -1 else end - 1 - left))
        lengths = torch.stack([hidden.sum(1), (real & ~hidden).sum(1)], 1).flatten()
        mask.last_cu_k = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _check_for_gaps(real: Tensor) -> Check:
    """A window counts padding too, so closing a gap would let it reach further."""
    runs = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    return Check(
        (runs <= 1).all(),
        "covey cannot express a sliding window over a row with padding between its tokens",
    )


def refuse_tensor(mask: Any) -> NoReturn:
    raise NotImplementedError(
        f"covey cannot express a {len(mask.shape)}-D attention_mask of shape {list(mask.shape)}; "
        "it takes a [batch, tokens] padding mask, through transformers' mask functions"
    )
