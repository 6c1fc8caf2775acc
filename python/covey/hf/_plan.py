"""Chooses how a mask reaches the kernels: as their options, as offsets, or as a tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from covey.hf._calls import Call
from covey.hf._findings import Findings, findings_of
from covey.hf._pattern import NO_WINDOW, Pattern
from covey.hf._refusals import HARMLESS, Fault, enforce
from covey.hf._sequences import Sequences, as_mask, as_offsets, starts_at, with_chunks

TOWER_KEYS = ("vision", "visual", "video", "audio")
TOWER_FIELDS = ("patch_size", "image_size", "num_mel_bins")
LAYER_LISTS = ("layer_types", "layers_block_type")
MIXING_LAYERS = ("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent")
# A mask takes the square of a row's length, so the states of a longer packed row are copied if
# they cannot go to varlen_attention as they lie.
LONG_ROW = 2048


class Plan(NamedTuple):
    causal: bool = False
    window: tuple[int, int] = NO_WINDOW
    key_mask: Tensor | None = None
    keys: int | None = None  # No query sees a later one, as in a static cache.
    allowed: Tensor | None = None  # Broadcasts to [batch, heads, queries, keys].
    sequences: Sequences | None = None  # These take the place of key_mask and allowed.


class Layer(NamedTuple):
    """What a plan depends on, beside the mask."""

    config: Any
    positions: Tensor | None
    cu_q: Tensor | None
    cu_k: Tensor | None
    has_seq_idx: bool
    takes_offsets: bool  # varlen_attention has no bias.
    flattens: bool  # Its states give [tokens, heads, dim] as views.


class Planned(NamedTuple):
    plan: Plan
    packed: bool | Tensor  # Whether some row holds several sequences.
    fault: Tensor | None  # Whether there is one that the host has not read.


def make_plan(pattern: Pattern, layer: Layer) -> Planned:
    if pattern.refusal is not None:
        raise NotImplementedError(pattern.refusal)
    has_offsets = layer.cu_q is not None or layer.cu_k is not None
    has_offsets = has_offsets and not _is_a_tower(layer.config, pattern.causal)
    found = findings_of(pattern, layer.positions, has_offsets)
    faults = _faults_among(found)
    if has_offsets:
        plan, packed = _from_offsets(pattern, layer, found, faults)
    else:
        plan, packed = _from_starts(pattern, layer, found, faults), found.count > 0
        if pattern.implied and layer.positions is None:
            # A checkpointed layer would not find the positions when it runs again.
            message = "this model needs an attention_mask with a packed row; pass one of ones"
            faults.append(Fault(packed, message))
    if pattern.causal and packed is not False:
        reason = _why_inseparable(pattern.request.config, pattern.call, layer.has_seq_idx)
        if reason is not None:
            faults.append(Fault(packed, reason))
    return Planned(plan, packed, enforce(faults))


def _faults_among(found: Findings) -> list[Fault]:
    faults = [
        Fault(
            found.continues_packed,
            "covey cannot continue from a cache that holds several sequences in a row; "
            "give each sequence a row of its own",
        ),
        Fault(
            found.restarts_after_cache,
            "position_ids return to 0 right after the cached tokens, so covey cannot tell whether "
            "those are a prefix or another sequence; count on from them, or use a new cache",
        ),
    ]
    if isinstance(found.overlaid, Tensor):
        faults.append(Fault(found.overlaid, "covey took this mask function for a packed row's"))
    return faults


def _is_as_stated(pattern: Pattern, found: Findings) -> bool:
    return pattern.kind != "opaque" and (isinstance(found.overlaid, Tensor) or not found.overlaid)


def _from_starts(pattern: Pattern, layer: Layer, found: Findings, faults: list[Fault]) -> Plan:
    request, starts, first = pattern.request, found.starts, found.first
    causal, window, key_mask = pattern.causal, pattern.window, pattern.key_mask
    if pattern.kind == "row":
        return Plan(key_mask=key_mask)
    queries, keys = request.q_length, request.kv_length
    if isinstance(first, Tensor):
        fits = not causal and window == NO_WINDOW
    elif pattern.chunk is not None:
        fits = first == request.kv_offset == 0 and queries <= keys
    elif causal:
        fits = 0 <= first <= keys - queries
    else:
        fits = window == NO_WINDOW or first == keys - queries
    if not (fits and _is_as_stated(pattern, found)):
        allowed = pattern.evaluate(None)
        if starts is not None:
            allowed = allowed & as_mask(starts, first, keys)
        return Plan(key_mask=key_mask, allowed=allowed)

    used = first + queries if causal and not isinstance(first, Tensor) else keys
    if key_mask is not None and used != keys:
        key_mask = key_mask[:, :used]
    plan = Plan(causal, window, key_mask, None if used == keys else used)
    if starts is None:
        if pattern.chunk is None:
            return plan
        starts = torch.zeros(request.batch_size, queries, dtype=torch.bool, device=request.device)
    most = starts.numel() if isinstance(found.count, Tensor) else found.count
    if pattern.chunk is not None:
        starts = with_chunks(starts, key_mask, pattern.chunk)
        most += request.batch_size * (queries // pattern.chunk)

    may_have_gaps = isinstance(found.gaps, Tensor) or bool(found.gaps)
    if not layer.takes_offsets or used != queries:
        by_offsets = False
    elif queries <= LONG_ROW:
        # A compiler fuses a copy into whatever made the states.
        by_offsets = not may_have_gaps and (layer.flattens or is_tracing())
    elif may_have_gaps and window != NO_WINDOW:
        # A window counts padding too, so closing a gap would let it reach further.
        by_offsets, may_have_gaps = isinstance(found.gaps, Tensor), False
        if by_offsets:
            faults.append(Fault(found.gaps, "a long row under a window has gaps"))
    else:
        by_offsets = True
    if by_offsets:
        return Plan(
            causal, window, None, plan.keys, None, as_offsets(starts, key_mask, most, may_have_gaps)
        )
    return Plan(causal, window, key_mask, plan.keys, as_mask(starts, first, keys))


def _from_offsets(
    pattern: Pattern, layer: Layer, found: Findings, faults: list[Fault]
) -> tuple[Plan, bool | Tensor]:
    request, cu_q, cu_k = pattern.request, layer.cu_q, layer.cu_k
    if cu_q is None or cu_k is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    cu_q, cu_k = cu_q.to(request.device), cu_k.to(request.device)
    batch, queries, keys = request.batch_size, request.q_length, request.kv_length
    # A mask of ones hides nothing, and some models make one when they are given none.
    message = "covey cannot combine cu_seq_lens_q and _k with padding or a static cache"
    faults.append(Fault(found.padded, message))
    if pattern.causal and pattern.kind != "row":
        faults.append(Fault(found.first + queries != keys, message))
    for side, offsets, length in (("q", cu_q, queries), ("k", cu_k, keys)):
        # A token outside every sequence would get zeros.
        message = f"cu_seq_lens_{side} must run from 0 to the number of tokens in the batch"
        faults.append(
            Fault((offsets[0] != 0) | (offsets[-1] != batch * length), message, ValueError)
        )
    packed = (cu_k % keys).any() if is_tracing(cu_k) else len(cu_k) > batch + 1

    if layer.takes_offsets and pattern.chunk is None and _is_as_stated(pattern, found):
        return Plan(pattern.causal, pattern.window, sequences=Sequences(cu_q, cu_k)), packed
    message = (
        "with a position bias, chunks or a custom mask, cu_seq_lens_q and _k must be equal, "
        "and the queries must be the keys"
    )
    if queries != keys or cu_q.shape != cu_k.shape:
        raise NotImplementedError(message)
    faults.append(Fault((cu_q != cu_k).any(), message))
    starts = starts_at(cu_q, batch, queries)
    found = Findings(0, starts, len(cu_q), overlaid=found.overlaid)
    return _from_starts(pattern, layer, found, faults), packed


def _is_a_tower(config: Any, causal: bool) -> bool:
    """Models hand the text's offsets to their image and audio encoders too."""
    if any(word in getattr(config, "base_config_key", "") for word in TOWER_KEYS):
        return True
    return not causal and any(hasattr(config, name) for name in TOWER_FIELDS)


def _why_inseparable(config: Any, call: Call | None, has_seq_idx: bool) -> str | None:
    """In some models, separate attention is not enough to separate a packed row's sequences."""
    for name in LAYER_LISTS:
        for kind in getattr(config, name, None) or ():
            # Only some kernels read seq_idx. transformers' own code drops it without a word.
            if kind in MIXING_LAYERS and not (has_seq_idx and kind in HARMLESS):
                return (
                    f"this model's {kind} layers would mix a packed row's sequences; give each "
                    "sequence a row of its own, or, if those layers run kernels that separate "
                    f'them, pass seq_idx and call covey.hf.register(harmless=["{kind}"])'
                )
    if call is not None and not call.takes_positions:
        return (
            "this model takes no position_ids, so a packed row's sequences cannot each start at "
            "position 0; give each sequence a row of its own"
        )
    return None


def record_packing(pattern: Pattern, packed: bool | Tensor) -> None:
    call = pattern.call
    if call is not None and pattern.causal:
        call.packed = packed if call.packed is None else call.packed | packed
