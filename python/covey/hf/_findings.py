"""What only tensors can tell of a mask: where its sequences start, and what must be refused."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from covey.hf._pattern import Pattern


class Findings(NamedTuple):
    """Each scalar stays a tensor unless the host has read it."""

    first: int | Tensor  # The key at the first query's place.
    starts: Tensor | None = None  # [batch, queries]: those that start a sequence, but not a row.
    count: int | Tensor = 0  # type: ignore[assignment]  # Of the starts.
    gaps: bool | Tensor = False  # Some sequence has padding between its tokens.
    padded: bool | Tensor = False  # Only looked for if there are offsets.
    overlaid: bool | Tensor = False  # A "packed" pattern holds more than sequences.
    continues_packed: bool | Tensor = False
    restarts_after_cache: bool | Tensor = False


def findings_of(pattern: Pattern, layer_positions: Tensor | None, has_offsets: bool) -> Findings:
    """The host waits only for a prompt's positions or offsets, and once for a call's masks."""
    if has_offsets in pattern.findings:
        return pattern.findings[has_offsets]  # type: ignore[no-any-return]
    found = _survey(pattern, layer_positions, has_offsets)
    must_look = found.starts is not None or isinstance(found.padded, Tensor)
    if not must_look or pattern.request.q_length == 1:
        return found
    if is_tracing(found.padded if found.starts is None else found.starts):
        return found
    others = [
        other
        for other in (pattern.call.patterns if pattern.call else ())
        if other is not pattern and other.causal == pattern.causal and not other.findings
    ]
    surveys = [found, *(_survey(other, layer_positions, has_offsets) for other in others)]
    for each, read in zip([pattern, *others], _read(surveys), strict=True):
        each.findings[has_offsets] = read
    return pattern.findings[has_offsets]  # type: ignore[no-any-return]


def _read(surveys: list[Findings]) -> list[Findings]:
    def is_scalar(value: object) -> bool:
        return isinstance(value, Tensor) and value.ndim == 0

    scalars: list[Tensor] = [x for found in surveys for x in found if is_scalar(x)]  # type: ignore[misc]
    values = iter(torch.stack([x.to(scalars[0].device) for x in scalars]).tolist())
    read = [Findings._make(next(values) if is_scalar(x) else x for x in each) for each in surveys]
    return [found if found.count else found._replace(starts=None) for found in read]


def _survey(pattern: Pattern, layer_positions: Tensor | None, has_offsets: bool) -> Findings:
    request, call = pattern.request, pattern.call
    first = 0 if pattern.kind == "row" else request.q_offset - request.kv_offset
    positions = _positions(pattern, layer_positions) if pattern.causal and not has_offsets else None
    starts = None
    overlaid: bool | Tensor = False
    if pattern.kind == "packed":
        starts, overlaid = _probe(pattern)
        starts = starts & ~overlaid
        if pattern.chunk is not None and positions is not None:
            starts = starts & (positions.diff(prepend=positions[:, :1]) != 1)
    if positions is not None and request.q_length > 1:
        restarts = _restarts(positions, _real_queries(pattern))
        starts = restarts if starts is None else starts | restarts

    gaps: bool | Tensor = False
    padded: bool | Tensor = False
    if pattern.key_mask is not None:
        if has_offsets:
            padded = ~pattern.key_mask.all()
        elif starts is not None or pattern.chunk is not None:
            gaps = _has_gaps(_real_queries(pattern), starts)

    continues: bool | Tensor = False
    restarts_at_once: bool | Tensor = False
    cached = pattern.cached
    if pattern.causal and not has_offsets and (isinstance(cached, Tensor) or cached > 0):
        if call is not None and call.packed_before is not False:
            continues = call.packed_before & (cached > 0)
        if positions is not None:
            restarts_at_once = _restarts_after_cache(pattern, positions)
    count = 0 if starts is None else starts.sum()
    return Findings(first, starts, count, gaps, padded, overlaid, continues, restarts_at_once)


def _positions(pattern: Pattern, layer_positions: Tensor | None) -> Tensor | None:
    """[batch, queries], if the caller gave any: the layer's own, or else those of the call."""
    request, call = pattern.request, pattern.call
    if call is not None and call.positions is None:
        return None
    for given in (layer_positions, None if call is None else call.positions):
        if not isinstance(given, Tensor) or given.shape[-1] != request.q_length:
            continue
        # Coordinates in images and videos fall within a sequence, but are all 0 only at its start.
        positions = given.ne(0).any(0).long() if given.ndim == 3 else given
        if positions.device != request.device:
            positions = positions.to(request.device)
        if positions.shape[:-1] == (request.batch_size,):
            return positions
        if positions.shape[:-1] in ((), (1,)):
            return positions.expand(request.batch_size, request.q_length)
    return None


def _real_queries(pattern: Pattern) -> Tensor:
    """[batch, queries]: those that are not padding."""
    request, padding = pattern.request, pattern.padding
    if padding is None:
        shape = request.batch_size, request.q_length
        return torch.ones(shape, dtype=torch.bool, device=request.device)
    cached = pattern.cached
    if not isinstance(cached, Tensor) and cached + request.q_length <= padding.shape[1]:
        return padding.narrow(1, cached, request.q_length)
    columns = torch.arange(request.q_length, device=padding.device) + cached
    return padding.index_select(1, columns.clamp(max=padding.shape[1] - 1))


def _restarts(positions: Tensor, real: Tensor) -> Tensor:
    """The real tokens whose position is 0, or below that of the real token before them."""
    columns = torch.arange(real.shape[1], device=real.device)
    before = torch.where(real, columns, -1).cummax(1).values[:, :-1]
    own = positions[:, 1:]
    falls = own < positions.gather(1, before.clamp(min=0))
    counts_on = own == positions[:, :-1] + 1  # generate() does so from the 0 of right padding.
    restarts = real[:, 1:] & (before >= 0) & ((own == 0) | (falls & ~counts_on))
    # Positions that never leave 0 only switch the position embeddings off.
    return torch.nn.functional.pad(restarts & positions.ne(0).any(1, keepdim=True), (1, 0))


def _has_gaps(real: Tensor, starts: Tensor | None) -> Tensor:
    resumes = real[:, 1:] & ~real[:, :-1] & (real.cumsum(1)[:, 1:] > 1)
    return (resumes if starts is None else resumes & ~starts[:, 1:]).any()


def _restarts_after_cache(pattern: Pattern, positions: Tensor) -> Tensor:
    """Whether some row has cached tokens, and its first real query is at position 0."""
    cached, padding = pattern.cached, pattern.padding
    if padding is None:
        at_zero = (positions if positions.shape[1] == 1 else positions[:, 0]).logical_not().any()
        return at_zero & (cached > 0) if isinstance(cached, Tensor) else at_zero
    leads = _real_queries(pattern)
    if leads.shape[1] > 1:
        leads = leads & (leads.cumsum(1) == 1)
    if isinstance(cached, Tensor):
        past = padding & (torch.arange(padding.shape[1], device=padding.device) < cached)
    else:
        past = padding[:, :cached]
    return ((positions == 0) & leads & past.any(1, keepdim=True)).any()


def _probe(pattern: Pattern) -> tuple[Tensor, Tensor]:
    """Where the mask function starts a sequence, and whether it does anything else unstated."""
    request, (left, right) = pattern.request, pattern.window
    right = 0 if pattern.causal else right
    length = request.q_length
    own = torch.arange(length, device=request.device)[:, None]
    rows = torch.arange(request.batch_size, device=request.device)[:, None, None]

    def sees(columns: Tensor) -> Tensor:
        columns = columns.expand(request.batch_size, length, -1)
        return request.mask_function(rows, rows.new_zeros(()), own, columns)  # type: ignore[no-any-return]

    starts = ~sees((own - 1).clamp(min=0))[:, :, 0]
    # transformers' own functions give a query one run of keys, so its possible ends suffice.
    steps = (-length, -left - 1, -left, -1, 0, 1, right, right + 1, length)
    columns = torch.cat([own + step for step in steps], 1).clamp(0, length - 1)
    sequences = starts.cumsum(1)
    expected = sequences[:, columns] == sequences[:, :, None]
    if left != -1:
        expected = expected & (columns >= own - left)
    if right != -1:
        expected = expected & (columns <= own + right)
    return starts, (sees(columns) != expected).any()
