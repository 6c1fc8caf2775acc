"""The function that a transformers attention layer calls."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import find_packed_sequence_indices
from transformers.utils.import_utils import is_tracing

import covey
from covey._hf_mask import Mask, Packing, packing_of_sequences, refuse_tensor

# Layers also pass on whatever else the model was called with, so an unknown name is no mistake.
LACKING = {
    "s_aux": "attention sinks",
    "position_bias": "a bias on the scores",
    "head_mask": "a mask of heads",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "a paged cache",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim] and no weights."""
    _refuse_options(module, dropout, options)
    mask = _mask_of_layer(module, attention_mask, options)
    if options.get("cu_seq_lens_q") is not None or options.get("cu_seq_lens_k") is not None:
        mask = _with_given_offsets(mask, options)
    elif mask.may_be_packed and query.shape[2] > 1:
        _split_at_restarts(mask, options.get("position_ids"), query, key)

    k, v = _packed(key, mask.keys), _packed(value, mask.keys)
    scores: dict[str, Any] = {
        "scale": scaling,
        "softcap": options.get("softcap") or 0.0,
        "deterministic": bool(options.get("deterministic")),
    }
    out = covey.varlen_attention(
        _packed(query, mask.queries),
        k,
        v,
        _offsets(query, mask.queries),
        _offsets(key, mask.keys),
        causal=mask.causal,
        window=mask.window,
        **scores,
    )
    if mask.queries.places is not None:
        out = out.index_select(0, mask.queries.places.flatten().to(out.device))
    out = torch.unflatten(out, 0, (query.shape[0], query.shape[2]))
    if mask.last_query_offsets is not None and not module.training:
        # generate() continues each row from its last position, even where that is padding.
        cu_q, cu_k = (offsets.to(k.device) for offsets in mask.last_query_offsets)
        out[:, -1] = covey.varlen_attention(query[:, :, -1], k, v, cu_q, cu_k, **scores)
    return out, None


def _refuse_options(module: torch.nn.Module, dropout: float, options: dict[str, Any]) -> None:
    if dropout and module.training:
        raise NotImplementedError(
            f"covey's attention has no dropout, but this layer trains with {dropout}; "
            "set the config's attention dropout to 0"
        )
    by_default = getattr(getattr(module, "config", None), "output_attentions", False)
    if options.get("output_attentions", by_default):
        raise NotImplementedError("covey never forms the weights that output_attentions asks for")
    for name, meaning in LACKING.items():
        if options.get(name) is not None:
            raise NotImplementedError(f"covey cannot express {name} ({meaning})")


def _mask_of_layer(
    module: torch.nn.Module, given: Mask | Tensor | None, options: dict[str, Any]
) -> Mask:
    if isinstance(given, Mask):
        return given
    if given is not None:
        refuse_tensor(given)
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    size = options.get("sliding_window")
    reach = -1 if size is None else size - 1
    return Mask(bool(causal), (reach, reach))


def _with_given_offsets(mask: Mask, options: dict[str, Any]) -> Mask:
    cu_q, cu_k = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if cu_q is None or cu_k is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    if mask.keys.places is not None:
        raise NotImplementedError(
            "covey cannot combine cu_seq_lens_q and _k with an attention_mask or a static cache"
        )
    return replace(mask, queries=Packing(cu_q), keys=Packing(cu_k))


def _split_at_restarts(mask: Mask, position_ids: Tensor | None, query: Tensor, key: Tensor) -> None:
    """The first layer finds packed sequences, which transformers overlooks if there is a cache.

    Decoders make a cache by default, even in training.
    """
    batch, _, length, _ = query.shape
    if position_ids is None or position_ids.shape not in ((1, length), (batch, length)):
        return
    ids = find_packed_sequence_indices(position_ids.expand(batch, length))
    if ids is not None and key.shape[2] == length:
        mask.queries = mask.keys = packing_of_sequences(ids)
    elif ids is not None and not is_tracing(ids):
        raise NotImplementedError(
            "position_ids hold several sequences in a row, which covey cannot combine with a "
            "static cache or one that already has tokens; pass use_cache=False and no cache"
        )
    mask.may_be_packed = False


def _packed(batch: Tensor, packing: Packing) -> Tensor:
    tokens = batch.transpose(1, 2)
    if packing.places is None:
        return tokens.flatten(0, 1)
    if packing.places.shape != tokens.shape[:2]:
        raise ValueError(
            f"the attention mask is for [batch, tokens] = {list(packing.places.shape)}, "
            f"but the layer has {list(tokens.shape[:2])}"
        )
    packed = tokens.new_empty(packing.places.numel(), *tokens.shape[2:])
    packed[packing.places.to(batch.device)] = tokens
    return packed


def _offsets(batch: Tensor, packing: Packing) -> Tensor:
    if packing.offsets is None:
        return torch.arange(batch.shape[0] + 1, device=batch.device) * batch.shape[2]
    return packing.offsets.to(batch.device)
