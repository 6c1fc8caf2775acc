"""Finds a layer's sequences, from its mask and from the positions or offsets that it is given."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from covey.hf._cache import Call, checks_of_past
from covey.hf._mask import Mask
from covey.hf._packing import Layout, row_offsets, split
from covey.hf._refusals import HARMLESS, Check, enforce, spoiled_unless, unless

SOURCES = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")
TOWER_KEYS = ("vision", "visual", "video", "audio")
TOWER_FIELDS = ("patch_size", "image_size", "num_mel_bins")
LAYER_LISTS = ("layer_types", "layers_block_type")
MIXING_LAYERS = ("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent")


def layout_of(
    module: nn.Module, mask: Mask, query: Tensor, key: Tensor, options: dict[str, Any]
) -> Layout:
    """The first layer does the work, and those with the same mask share it."""
    sources = [options.get(name) for name in SOURCES]
    if mask.shared is not None:
        layout, its_sources = mask.shared
        if all(a is b for a, b in zip(sources, its_sources, strict=True)):
            return layout
    call = mask.call
    if call is None and hasattr(mask.config, "use_cache"):
        raise NotImplementedError(
            "covey has not seen this call's position_ids and cache; choose it with "
            'attn_implementation="covey" or set_attn_implementation("covey"), and call the model '
            "itself, not its forward method or its layers"
        )
    layout, packed = _new_layout(module, mask, query, key, options)
    # torch.compile allows no side effect in a checkpointed layer, and merges the repeats itself.
    may_keep = not (module.training and torch.compiler.is_compiling())
    if may_keep:
        mask.shared = layout, sources
    if call is not None and mask.causal and (may_keep or call.may_cache):
        call.packed = packed if call.packed is None else call.packed | packed
    return layout


def _new_layout(
    module: nn.Module, mask: Mask, query: Tensor, key: Tensor, options: dict[str, Any]
) -> tuple[Layout, bool | Tensor]:
    """Also gives whether some row holds several sequences: a tensor, if the host cannot know."""
    cu_q, cu_k = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    checks, is_prompt = list(mask.checks), query.shape[2] > 1
    packed: bool | Tensor
    if (cu_q is not None or cu_k is not None) and not _is_in_tower(module, mask):
        layout = _given_layout(mask, cu_q, cu_k)
        if mask.keys.offsets is not None:
            checks.append(_check_no_padding(mask.keys.offsets, key, is_prompt))
        checks += [_check_ends("q", layout.cu_q, query), _check_ends("k", layout.cu_k, key)]
        if is_tracing(query):
            packed = (layout.cu_k % key.shape[2]).any()
        else:
            packed = len(layout.cu_k) > len(key) + 1
    else:
        positions = _positions(mask, query, options) if mask.causal else None
        if mask.past is not None:
            mark = False if mask.call is None else mask.call.packed_before
            checks += checks_of_past(mask.past, mark, positions, is_prompt)
        layout, packed = _found_layout(mask, query, key, positions)
        if mask.implied and options.get("position_ids") is None:
            # A checkpointed layer would not find the positions when it runs again.
            message = "this model needs an attention_mask with a packed row; pass one of ones"
            checks.append(unless(packed, message))

    if mask.causal and packed is not False:
        fault = _why_inseparable(mask.config, mask.call, options.get("seq_idx") is not None)
        if fault is not None:
            checks.append(unless(packed, fault))
    cu_q = spoiled_unless(enforce(checks), layout.cu_q)
    return Layout(cu_q, layout.cu_k, layout.last_cu_k), packed


def _positions(mask: Mask, query: Tensor, options: dict[str, Any]) -> Tensor | None:
    """[batch, length], from the layer if it has them, and otherwise from the model's call."""
    batch, _, length, _ = query.shape
    for given in (options.get("position_ids"), None if mask.call is None else mask.call.positions):
        if not isinstance(given, Tensor) or given.shape[-1] != length:
            continue
        # Coordinates in images and videos fall within a sequence, but are all 0 only at its start.
        positions = given.ne(0).any(0).long() if given.ndim == 3 else given
        if positions.shape[:-1] in ((), (1,), (batch,)):
            return positions.to(query.device).expand(batch, length)
    return None


def _is_in_tower(module: nn.Module, mask: Mask) -> bool:
    """Models hand the text's offsets to their image and audio encoders too."""
    config = getattr(module, "config", None)
    if any(word in getattr(config, "base_config_key", "") for word in TOWER_KEYS):
        return True
    return not mask.causal and any(hasattr(config, name) for name in TOWER_FIELDS)


def _given_layout(mask: Mask, cu_q: Tensor | None, cu_k: Tensor | None) -> Layout:
    if cu_q is None or cu_k is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    if mask.custom:
        raise NotImplementedError(
            "covey cannot combine cu_seq_lens_q and _k with a custom mask function"
        )
    return Layout(cu_q, cu_k)


def _check_no_padding(real_offsets: Tensor, key: Tensor, waits: bool) -> Check:
    """A mask of ones hides nothing, and some models make one when they are given none."""
    message = "covey cannot combine cu_seq_lens_q and _k with padding or a static cache"
    return Check(real_offsets[-1] == key.shape[0] * key.shape[2], message, waits)


def _check_ends(side: str, offsets: Tensor, states: Tensor) -> Check:
    """A token outside every sequence would get zeros."""
    covers = (offsets[0] == 0) & (offsets[-1] == states.shape[0] * states.shape[2])
    message = f"cu_seq_lens_{side} must run from 0 to the number of tokens in the flattened batch"
    return Check(covers, message, waits=False, error=ValueError)


def _found_layout(
    mask: Mask, query: Tensor, key: Tensor, positions: Tensor | None
) -> tuple[Layout, bool | Tensor]:
    last_cu_k = None if mask.last_cu_k is None else mask.last_cu_k.to(query.device)
    rows = Layout(row_offsets(query, mask.queries), row_offsets(key, mask.keys), last_cu_k)
    starts = None if mask.starts is None else mask.starts.to(query.device)
    if positions is not None and query.shape[2] > 1:
        places = mask.queries.places
        if places is None:
            real = torch.ones_like(positions, dtype=torch.bool)
        else:
            real = places.to(query.device) < rows.cu_q[-1]
        restarts = _restarts(positions, real)
        starts = restarts if starts is None else starts | restarts
    if starts is None:
        return rows, False
    layout = split(rows, mask.queries, starts)
    return layout, starts.any() if is_tracing(starts) else len(layout.cu_q) > len(rows.cu_q)


def _restarts(positions: Tensor, real: Tensor) -> Tensor:
    """The real tokens whose position is 0, or below that of the real token before them."""
    columns = torch.arange(real.shape[1], device=real.device)
    before = torch.where(real, columns, -1).cummax(1).values[:, :-1]
    own = positions[:, 1:]
    falls = own < positions.gather(1, before.clamp(min=0))
    counts_on = own == positions[:, :-1] + 1  # generate() does so from the 0 of right padding.
    restarts = real[:, 1:] & (before >= 0) & ((own == 0) | (falls & ~counts_on))
    return torch.nn.functional.pad(restarts, (1, 0))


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
