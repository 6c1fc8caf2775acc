"""Attention in a step of transformers' continuous batching, on its cache where that lies.

A step names its keys in one of two ways. If every request decodes, it has a table of blocks.
Otherwise it lists the slots of all requests' keys, one request after the other, and covey takes
that list as a table of pages of one token.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.generation.continuous_batching import PagedAttentionCache

import covey
from covey.hf._keywords import check_keywords

STEP_KEYWORDS = """
    block_table cache logits_indices logits_processor_args max_seqlen_k max_seqlen_q read_index
    write_index
"""
STEP, MARK, STORED_BY = "_covey_step", "_covey_keys", "_covey_layer"


class Slots(NamedTuple):
    """One layer's part of the cache."""

    k: Tensor  # [slots, heads, dim]
    v: Tensor
    block_size: int
    trash: int  # The slot that padding is written to.
    group: int


class Step(NamedTuple):
    """What all layers share."""

    written: Tensor  # The slot of each new token.
    page_size: int
    paging: dict[str, Tensor] | None  # None if no request has earlier keys.


def is_a_step(options: dict[str, Any]) -> bool:
    return "write_index" in options


def has_own_form(cache: Any, layer: int) -> bool:
    """Whether the layer caches latents, from which it has yet to make its keys and values."""
    return bool(cache.layer_to_allocator[layer].rows_per_token != 2)


def _slots_of(cache: Any, layer: int) -> Slots:
    if hasattr(cache, "layer_to_allocator"):
        part = cache.layer_to_allocator[layer]
        k, v = part._kv_token_views[layer]
        return Slots(k[: len(v)], v, part.tokens_per_page, part.write_trash_index, part.index)
    group, at = cache.layer_index_to_group_indices[layer]
    k, v = cache.key_cache[at], cache.value_cache[at]
    return Slots(k, v, cache.block_size, cache.write_trash_index, group)


def _read_step(slots: Slots, options: dict[str, Any]) -> Step:
    cu_k = options["cu_seq_lens_k"]
    (cu_k,) = cu_k.values() if isinstance(cu_k, dict) else (cu_k,)
    lengths = cu_k.diff()
    if options["block_table"] is not None:
        table, size = options["block_table"][slots.group], slots.block_size
        last = (lengths - 1).clamp(min=0).long()
        own = table.gather(1, last[:, None] // size)[:, 0].long() * size + last % size
        paging = {"page_table": table, "seqused_k": lengths}
        return Step(own.where(lengths > 0, slots.trash), size, paging)
    read, written = options["read_index"][slots.group], options["write_index"][slots.group]
    if len(read) == 0:
        return Step(written, 1, None)
    table = read.int().expand(len(lengths), -1)
    return Step(written, 1, {"page_table": table, "seqused_k": lengths, "first_slots": cu_k[:-1]})


def _store(
    cache: Any, layer: int, key: Tensor, value: Tensor, options: dict[str, Any]
) -> dict[str, Any]:
    """Writes the new keys and values, and gives varlen_attention's arguments for all of them."""
    slots = _slots_of(cache, layer)
    k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if k.shape[1:] != slots.k.shape[1:] or v.shape[1:] != slots.v.shape[1:]:
        raise NotImplementedError(
            f"the paged cache has room for keys and values of {list(slots.k.shape[1:])}, "
            f"but layer {layer} has {list(k.shape[1:])} and {list(v.shape[1:])}"
        )
    if layer == 0:
        setattr(cache, STEP, _read_step(slots, options))
    written, size, paging = getattr(cache, STEP)
    slots.k.index_copy_(0, written, k.to(slots.k.dtype))
    slots.v.index_copy_(0, written, v.to(slots.v.dtype))
    if paging is None:
        return {"k": k, "v": v, "cu_k": options["cu_seq_lens_q"]}
    k, v = (torch.unflatten(x, 0, (-1, size)) for x in (slots.k, slots.v))
    return {"k": k, "v": v, "cu_k": None, **paging}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def store_and_mark(
    cache: Any, layer: int, key: Tensor, value: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Gives the new keys and values alone, with a mark that leads attention to the rest."""
    stored = _store(cache, layer, key, value, options)
    marked = key.detach(), value.detach()  # Otherwise a tensor and its mark would form a cycle.
    for states in marked:
        setattr(states, MARK, stored)
    return marked


def _keys_of(module: Any, key: Tensor, value: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    if isinstance(options.get("cache"), PagedAttentionCache):
        if getattr(key, STORED_BY, None) == module.layer_idx:
            raise NotImplementedError(
                f"{type(module).__name__} attends twice, but the paged cache has room for one "
                "set of its values"
            )
        setattr(key, STORED_BY, module.layer_idx)
        return _store(options["cache"], module.layer_idx, key, value, options)
    if isinstance(options["cu_seq_lens_k"], Tensor):  # The cache's own update has gathered them.
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
        return {"k": k, "v": v, "cu_k": options["cu_seq_lens_k"]}
    if getattr(key, MARK, key) is not getattr(value, MARK, None):
        raise NotImplementedError(
            f"{type(module).__name__} changes its keys or values after it has cached them, "
            "so covey cannot read them from the paged cache"
        )
    return dict(getattr(key, MARK))


def _window_of(module: Any) -> tuple[int, int]:
    """By the rule with which transformers lays out its caches."""
    size = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    slides = size is not None if kinds is None else kinds[module.layer_idx] == "sliding_attention"
    return (module.config.sliding_window - 1, 0) if slides else (-1, -1)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_in_step(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None,
    options: dict[str, Any],
) -> Tensor:
    """Takes [1, heads, tokens, dim], and gives [1, tokens, heads, dim]."""
    own = STEP_KEYWORDS.split()
    check_keywords(module, {name: x for name, x in options.items() if name not in own})
    sinks = options.get("sinks") if options.get("s_aux") is None else options["s_aux"]
    lacking = {
        "a mask of its own": attention_mask is not None,
        "a position bias": options.get("position_bias") is not None,
        "sinks for each query": sinks is not None and sinks.ndim != 1,
        "attention that is not causal": not getattr(module, "is_causal", True),
    }
    for what, is_there in lacking.items():
        if is_there:
            raise NotImplementedError(
                f"{type(module).__name__} has {what}, which covey cannot apply to a paged cache"
            )
    out: Tensor = covey.varlen_attention(
        query[0].transpose(0, 1),
        cu_q=options["cu_seq_lens_q"],
        causal=True,
        scale=scaling,
        window=_window_of(module),
        softcap=options.get("softcap") or 0.0,
        sinks=sinks,
        **_keys_of(module, key, value, options),
    )
    return out[None]
