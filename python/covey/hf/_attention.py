"""The function that a transformers attention layer calls, and the keywords that it may carry."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

import covey
from covey.hf._cache import RUNNING, past_of_unmasked
from covey.hf._mask import Mask, refuse_tensor
from covey.hf._packing import pack
from covey.hf._refusals import HARMLESS, refuse_unknown
from covey.hf._sequences import layout_of

# Any keyword but these could change the answer.
APPLIED = """
    cu_seq_lens_k cu_seq_lens_q deterministic is_causal output_attentions position_ids
    sliding_window softcap
"""
# Layers pass on whatever they were given and do not name. No attention function reads these.
FOR_OUTPUTS_AND_LOSS = """
    ignore_index labels logits_to_keep num_items_in_batch output_hidden_states
    output_router_logits return_dict shift_labels use_cache
"""
FOR_OTHER_LAYERS = """
    cache_params cache_position cross_attention_gate decoder_attention_mask decoder_input_ids
    decoder_inputs_embeds decoder_position_ids encoder_attention_mask encoder_hidden_states
    encoder_outputs image_attention_mask input_ids inputs_embeds max_length_k max_length_q
    mm_token_type_ids padding_mask past_key_values position_embeddings seq_idx token_type_ids
"""
FROM_TOKENIZERS = "length offset_mapping overflow_to_sample_mapping special_tokens_mask"
FOR_TOWERS = """
    downsample_mode interpolate_pos_encoding num_lookahead_tokens patch_attention_mask
    pixel_attention_mask pixel_position_ids second_per_grid_ts spatial_shapes vision_aspect_ratio
    vision_feature_layer vision_feature_select_strategy
"""
# These also come with a modality's name in front.
FOR_ONE_TOWER = """
    bilinear_indices bilinear_weights cu_seqlens cu_window_seqlens grid_thw interp_indices
    interp_weights max_seqlen max_window_seqlen merge_sizes merged_shape position_ids sizes
    window_index
"""
KNOWN = frozenset(
    f"{APPLIED} {FOR_OUTPUTS_AND_LOSS} {FOR_OTHER_LAYERS} {FROM_TOKENIZERS} {FOR_TOWERS}".split()
    + [lead + name for lead in ("", "image_", "video_", "audio_") for name in FOR_ONE_TOWER.split()]
)
LACKING = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a bias on the scores",
    "head_mask": "a mask of heads",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "a paged cache",
}


def _check_keywords(module: nn.Module, dropout: float, options: dict[str, Any]) -> None:
    if dropout and module.training:
        raise NotImplementedError(
            f"covey's attention has no dropout, but this layer trains with {dropout}; "
            "set the config's attention dropout to 0"
        )
    by_default = getattr(getattr(module, "config", None), "output_attentions", False)
    if options.get("output_attentions", by_default):
        raise NotImplementedError("covey never forms the weights that output_attentions asks for")
    for name, value in options.items():
        if value is None or name in KNOWN:
            continue
        if name == "cache" and isinstance(value, Cache):  # The layer has already updated it.
            continue
        if name in LACKING:
            raise NotImplementedError(f"covey cannot express {name} ({LACKING[name]})")
        if name not in HARMLESS:
            refuse_unknown(name, f"a keyword of {type(module).__name__}'s attention call")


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
    _check_keywords(module, dropout, options)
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
