"""transformers' masks as packed rows. One is made for each forward pass, for all layers."""

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask

from covey._hf_cache import Past, read_past
from covey._hf_call import RUNNING, Call
from covey._hf_checks import Check
from covey._hf_packing import Layout, Packing, without_padding
from covey._hf_pattern import Request, find_sequences, is_as_stated, stated_pattern, whole_mask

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
    causal, window = stated_pattern(request)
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
    causal, window = stated_pattern(request)
    padding = prepare_padding_mask(request.attention_mask, request.kv_length, request.kv_offset)
    mask = Mask(causal, window, custom=request.use_vmap)
    if causal:
        mask.past, mask.call, mask.config = (
            read_past(request, padding),
            RUNNING.call,
            request.config,
        )

    positional, as_stated = causal or window != (-1, -1), is_as_stated(request)
    whole_rows = padding is None and (_ends_align(request) or not positional)
    if request.q_length == 1 and not (whole_rows and as_stated):
        # Any mask of one query is a choice of keys.
        mask.window, mask.keys = (-1, -1), without_padding(whole_mask(request, padding)[:, 0])
        return mask
    if not as_stated:
        mask.starts, check = find_sequences(request)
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
