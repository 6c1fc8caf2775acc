"""The function that a transformers attention layer calls."""

from typing import Any

import torch
from torch import Tensor

import covey
from covey._hf_cache import past_of_unmasked
from covey._hf_call import RUNNING
from covey._hf_keywords import check_keywords
from covey._hf_mask import Mask, refuse_tensor
from covey._hf_packing import pack
from covey._hf_sequences import layout_of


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
    check_keywords(module, dropout, options)
    if attention_mask is None:
        mask = _implied_mask(module, query, key, options)
    elif isinstance(attention_mask, Mask):
        mask = attention_mask
    else:
        refuse_tensor(attention_mask)
    if mask.refusal is not None:
        raise NotImplementedError(mask.refusal)

    q, k, v = pack(query, mask.queries), pack(key, mask.keys), pack(value, mask.keys)
    layout = layout_of(module, mask, query, key, options)
    scores: dict[str, Any] = {
        "scale": scaling,
        "softcap": options.get("softcap") or 0.0,
        "deterministic": bool(options.get("deterministic")),
    }
    cu_q, cu_k = layout.cu_q.to(q.device), layout.cu_k.to(q.device)
    out = covey.varlen_attention(
        q, k, v, cu_q, cu_k, causal=mask.causal, window=mask.window, **scores
    )
    if mask.queries.places is not None:
        out = out.index_select(0, mask.queries.places.flatten().to(out.device))
    out = torch.unflatten(out, 0, (query.shape[0], query.shape[2]))
    if layout.last_cu_k is not None and not module.training:
        # generate() continues each row from its last position, even where that is padding.
        cu_k = layout.last_cu_k.to(q.device)
        cu_q = torch.arange(len(cu_k), device=q.device) // 2
        out[:, -1] = covey.varlen_attention(query[:, :, -1], k, v, cu_q, cu_k, **scores)
    return out, None


def _implied_mask(
    module: torch.nn.Module, query: Tensor, key: Tensor, options: dict[str, Any]
) -> Mask:
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    if causal and query.shape[2] != 1 and query.shape[2] != key.shape[2]:
        raise NotImplementedError(
            f"{type(module).__name__} is causal and has no mask, but its queries and keys differ "
            "in number; transformers' implementations align them in different ways"
        )
    size = options.get("sliding_window")
    reach = -1 if size is None else size - 1
    mask = Mask(bool(causal), (reach, reach), implied=True)
    if causal:
        mask.past, mask.call = past_of_unmasked(query, key), RUNNING.call
    return mask
