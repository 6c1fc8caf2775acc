"""The function that a transformers attention layer calls."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

import covey
from covey._torch.inspection import check_broadcasts, is_causal_bias
from covey.hf._keywords import check_keywords
from covey.hf._mask import Mask
from covey.hf._paged import attend_in_step, is_a_step
from covey.hf._pattern import NO_WINDOW, Pattern, Request
from covey.hf._plan import Layer, Plan, make_plan, record_packing
from covey.hf._refusals import alarm
from covey.hf._sequences import Sequences

EVERYTHING = Plan()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim] and no weights."""
    if is_a_step(options):
        return attend_in_step(module, query, key, value, attention_mask, scaling, options), None
    check_keywords(module, options)
    bias, sinks = options.get("position_bias"), options.get("s_aux")
    sinks = options.get("sinks") if sinks is None else sinks
    query_sinks = sinks if sinks is not None and sinks.ndim == 4 else None  # One for each query.
    pattern = None
    if isinstance(attention_mask, Mask):
        if attention_mask.may_be_changed():
            attention_mask = attention_mask.tensor()
        else:
            pattern = attention_mask.pattern
    elif attention_mask is None:
        pattern = _implied_pattern(module, query, key, options)
    if pattern is not None:
        needs_batch = bias is not None or query_sinks is not None
        plan, fault = _plan_of(module, pattern, query, key, value, needs_batch, options)
    elif isinstance(attention_mask, Tensor):
        _check_mask(attention_mask, query, key)
        plan, fault = Plan(allowed=attention_mask), None
    else:
        plan, fault = EVERYTHING, None

    causal, window, key_mask, keys, allowed, sequences = plan
    if allowed is not None:
        bias = _combine(bias, allowed.to(query.device))
    if keys is not None:
        key, value = key[:, :, :keys], value[:, :, :keys]
        bias = None if bias is None else bias[..., :keys]
    scores: dict[str, Any] = {
        "scale": scaling,
        "window": window,
        "softcap": options.get("softcap") or 0.0,
        "sinks": sinks if query_sinks is None else None,
        "dropout": dropout if module.training else 0.0,
        "deterministic": bool(options.get("deterministic")),
    }
    if sequences is not None:
        out = _attend_to_sequences(query, key, value, sequences, causal, scores)
    else:
        if key_mask is not None:
            _check_rows(key_mask.shape[0], query.shape[0])
            key_mask = key_mask.to(query.device)
        scores.update(causal=causal, bias=bias, key_mask=key_mask, heads_first=True)
        if query_sinks is None:
            out = covey.batched_attention(query, key, value, **scores)
        else:
            out, lse = covey.batched_attention(query, key, value, return_lse=True, **scores)
            out = out * torch.sigmoid(lse[..., None] - query_sinks).to(out.dtype)
        # Models take views of this. It is laid out as the query is, so there is seldom a copy.
        out = out.transpose(1, 2).contiguous()
    return (out if fault is None else out + alarm(fault.to(out.device))), None


def _check_mask(mask: Tensor, query: Tensor, key: Tensor) -> None:
    if is_causal_bias(mask):
        raise TypeError(
            "attention_mask is a CausalBias, which holds no values; "
            "pass a mask of booleans, or none if the model is causal"
        )
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(
            f"a {mask.ndim}-D attention_mask must hold booleans, or floats to add, not {mask.dtype}"
        )
    check_broadcasts("attention_mask", mask.shape, (*query.shape[:3], key.shape[2]))


def _check_rows(rows: int, batch: int) -> None:
    if rows != batch and rows != 1:
        raise ValueError(f"attention_mask has {rows} rows, but the batch has {batch}")


def _combine(bias: Tensor | None, mask: Tensor) -> Tensor:
    if bias is None:
        return mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _attend_to_sequences(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sequences: Sequences,
    causal: bool,
    scores: dict[str, Any],
) -> Tensor:
    q, k, v = (states.transpose(1, 2).flatten(0, 1) for states in (query, key, value))
    cu_q, cu_k, used_keys, order = (x if x is None else x.to(q.device) for x in sequences)
    assert cu_q is not None
    assert cu_k is not None
    if order is not None:
        q, k, v = (states.index_select(0, order) for states in (q, k, v))
    # Padding follows its sequence, and sees the keys before it.
    anchor: Any = "top_left" if causal and used_keys is not None else causal
    out = covey.varlen_attention(q, k, v, cu_q, cu_k, seqused_k=used_keys, causal=anchor, **scores)
    if order is not None:
        out = torch.empty_like(out).index_copy(0, order, out)
    return torch.unflatten(out, 0, (query.shape[0], query.shape[2]))


def _plan_of(
    module: nn.Module,
    pattern: Pattern,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    needs_batch: bool,
    options: dict[str, Any],
) -> tuple[Plan, Tensor | None]:
    """The first layer does the work and reports any fault. Those with the same mask share it."""
    cu_q, cu_k = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    request, call = pattern.request, pattern.call
    takes_offsets = not needs_batch and request.batch_size == query.shape[0]
    if request.kv_length != key.shape[2] or request.q_length != query.shape[2]:
        _check_sizes(pattern, query, key)
    if pattern.shared is not None:
        plan, its_cu_q, its_cu_k, took_offsets = pattern.shared
        if its_cu_q is cu_q and its_cu_k is cu_k and took_offsets == takes_offsets:
            return plan, None
    if call is None and pattern.causal and hasattr(request.config, "use_cache"):
        raise NotImplementedError(
            "covey has not seen this call's position_ids and cache; choose it with "
            'attn_implementation="covey" or set_attn_implementation("covey"), and call the model '
            "itself, not its forward method or its layers"
        )
    layer = Layer(
        getattr(module, "config", None),
        options.get("position_ids"),
        cu_q,
        cu_k,
        options.get("seq_idx") is not None,
        takes_offsets,
        _flattens(query) and _flattens(key) and _flattens(value),
    )
    plan, packed, fault = make_plan(pattern, layer)
    # torch.compile allows no side effect in a checkpointed layer, and merges the repeats itself.
    may_keep = not (module.training and torch.compiler.is_compiling())
    if may_keep:
        pattern.shared = plan, cu_q, cu_k, takes_offsets
    if may_keep or (call is not None and call.may_cache):
        record_packing(pattern, packed)
    return plan, fault


def _flattens(states: Tensor) -> bool:
    batch, _, length, _ = states.shape
    return batch == 1 or states.stride(0) == length * states.stride(2)


def _check_sizes(pattern: Pattern, query: Tensor, key: Tensor) -> None:
    request = pattern.request
    made, needed = [request.q_length, request.kv_length], [query.shape[2], key.shape[2]]
    if pattern.kind == "stated" and not pattern.causal and pattern.window == NO_WINDOW:
        if pattern.key_mask is None:
            return
        made[0] = needed[0]
    elif pattern.kind == "row":
        made[0] = needed[0]
    if made != needed:
        raise ValueError(
            f"the attention mask is for [queries, keys] = {made}, but the layer has {needed}"
        )


def _implied_pattern(
    module: nn.Module, query: Tensor, key: Tensor, options: dict[str, Any]
) -> Pattern | None:
    """That of a layer with no mask, or None if each query sees every key."""
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)
    has_offsets = "cu_seq_lens_q" in options or "cu_seq_lens_k" in options
    if not causal and not has_offsets:
        return None
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    if causal and queries not in (1, keys):
        if not getattr(
            module, "is_decoder", True
        ):  # Kosmos-2's resampler shares a decoder's class.
            return None
        raise NotImplementedError(
            f"covey cannot align {type(module).__name__}'s mask: it is causal and was given none, "
            "but its queries and keys differ in number"
        )
    function = masking_utils.causal_mask_function
    function = function if causal else masking_utils.bidirectional_mask_function
    request = Request(function, batch, queries, keys, keys - queries, device=query.device)
    return Pattern(request, implied=True)
