"""Finds a layer's sequences, from its mask and from the positions or offsets that it is given."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from covey._hf_cache import checks_of_past, note_prompt
from covey._hf_checks import Check, enforce, spoiled_unless
from covey._hf_mask import Mask
from covey._hf_packing import Layout, row_offsets, split

SOURCES = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")
TOWER_KEYS = ("vision", "visual", "video", "audio")
TOWER_FIELDS = ("patch_size", "image_size", "num_mel_bins")


def layout_of(
    module: nn.Module, mask: Mask, query: Tensor, key: Tensor, options: dict[str, Any]
) -> Layout:
    """The first layer does the work, and those with the same mask share it."""
    sources = [options.get(name) for name in SOURCES]
    if mask.shared is not None:
        layout, its_sources = mask.shared
        if all(a is b for a, b in zip(sources, its_sources, strict=True)):
            return layout
    layout = _new_layout(module, mask, query, key, options)
    # torch.compile allows no side effect in a checkpointed layer, and merges the repeats itself.
    if not (module.training and torch.compiler.is_compiling()):
        mask.shared = layout, sources
    return layout


def _new_layout(
    module: nn.Module, mask: Mask, query: Tensor, key: Tensor, options: dict[str, Any]
) -> Layout:
    batch, _, length, _ = query.shape
    cu_q, cu_k = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    packed: bool | None
    if (cu_q is not None or cu_k is not None) and not _is_in_tower(module, mask):
        layout = _given_layout(mask, cu_q, cu_k)
        ends = [_check_ends("q", layout.cu_q, query), _check_ends("k", layout.cu_k, key)]
        passed = enforce(mask.checks + ends)
        packed = None if is_tracing(query) else len(layout.cu_q) > batch + 1
    else:
        positions = options.get("position_ids") if mask.causal else None
        if positions is not None:
            # Any other shape holds coordinates in an image or a video.
            in_rows = positions.shape in ((1, length), (batch, length))
            positions = positions.to(query.device).expand(batch, length) if in_rows else None
        past = [] if mask.past is None else checks_of_past(module, mask.past, positions)
        passed = enforce(mask.checks + past)
        layout, packed = _found_layout(mask, query, key, positions)

    may_cache = mask.causal and (options.get("use_cache") or not module.training)
    if may_cache and (length > 1 or mask.past is None):
        note_prompt(module, mask.past, length, packed)
    return Layout(spoiled_unless(passed, layout.cu_q), layout.cu_k, layout.last_cu_k)


def _is_in_tower(module: nn.Module, mask: Mask) -> bool:
    """Models hand the text's offsets to their image and audio encoders too."""
    config = getattr(module, "config", None)
    if any(word in getattr(config, "base_config_key", "") for word in TOWER_KEYS):
        return True
    return not mask.causal and any(hasattr(config, name) for name in TOWER_FIELDS)


def _given_layout(mask: Mask, cu_q: Tensor | None, cu_k: Tensor | None) -> Layout:
    if cu_q is None or cu_k is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    if mask.keys.places is not None or mask.custom:
        raise NotImplementedError(
            "covey cannot combine cu_seq_lens_q and _k with an attention_mask, a static cache or "
            "a custom mask function"
        )
    return Layout(cu_q, cu_k)


def _check_ends(side: str, offsets: Tensor, states: Tensor) -> Check:
    """A token outside every sequence would get zeros."""
    covers = (offsets[0] == 0) & (offsets[-1] == states.shape[0] * states.shape[2])
    message = f"cu_seq_lens_{side} must run from 0 to the number of tokens in the flattened batch"
    return Check(covers, message, waits=False, error=ValueError)


def _found_layout(
    mask: Mask, query: Tensor, key: Tensor, positions: Tensor | None
) -> tuple[Layout, bool | None]:
    """Also gives whether some row holds several sequences, if the host can know."""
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
    return layout, None if is_tracing(starts) else len(layout.cu_q) > len(rows.cu_q)


def _restarts(positions: Tensor, real: Tensor) -> Tensor:
    """The real tokens whose position is 0, or below that of the real token before them."""
    columns = torch.arange(real.shape[1], device=real.device)
    before = torch.where(real, columns, -1).cummax(1).values[:, :-1]
    own = positions[:, 1:]
    falls = own < positions.gather(1, before.clamp(min=0))
    counts_on = own == positions[:, :-1] + 1  # generate() does so from the 0 of right padding.
    restarts = real[:, 1:] & (before >= 0) & ((own == 0) | (falls & ~counts_on))
    return torch.nn.functional.pad(restarts, (1, 0))
