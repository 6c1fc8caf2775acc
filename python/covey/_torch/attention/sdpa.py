"""torch's scaled_dot_product_attention as a batch: its rules, and the views that they need."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from covey import _torch
from covey._batched_attention import batched_attention
from covey._torch.autocast import lowered
from covey._torch.inspection import check_broadcasts, check_kind, is_causal_bias, strided

_NAMES = "query", "key", "value"


def attend(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    dropout_p: Any,
    is_causal: Any,
    scale: Any,
    enable_gqa: Any,
) -> Tensor:
    _check_options(dropout_p, is_causal, enable_gqa)
    causal: Any = "top_left" if is_causal else False
    causal_bias = mask if is_causal_bias(mask) else None
    if causal_bias is not None:
        mask = None
    if torch.compiler.is_dynamo_compiling() or _torch.is_autocasting():
        query, key, value, mask = lowered([(query, key, value, mask)])[0]
    tensors = query, key, value
    _check_tensors(tensors, mask)
    shapes = query.shape, key.shape, value.shape
    leading = _leading_sides(shapes, enable_gqa)
    if mask is not None:
        check_broadcasts("attn_mask", mask.shape, (*leading, shapes[0][-2], shapes[1][-2]))
    if causal_bias is not None:
        causal = _anchor_of(causal_bias, shapes, is_causal)

    if len(leading) != 2 or not _is_a_batch(shapes, leading):
        # One leading side is the batch, which has a higher limit and a mask for its keys.
        has_heads = enable_gqa or len(leading) > 1
        query, key, value, mask = _as_batch(tensors, mask, leading, has_heads)
    out: Tensor = batched_attention(
        query,
        key,
        value,
        causal=causal,
        scale=scale,
        dropout=dropout_p,
        bias=mask,
        heads_first=True,
    )
    return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])


def _check_options(dropout_p: Any, is_causal: Any, enable_gqa: Any) -> None:
    if not isinstance(dropout_p, (float, int, Real, torch.SymFloat)):
        raise TypeError(f"dropout_p must be a real number, not {type(dropout_p).__name__}")
    if not 0 <= dropout_p < 1:  # type: ignore[operator]
        raise ValueError(f"dropout_p is {dropout_p}; it must be at least 0 and below 1")
    for name, switch in ("is_causal", is_causal), ("enable_gqa", enable_gqa):
        if not isinstance(switch, bool):
            raise TypeError(f"{name} must be a bool, not {type(switch).__name__}")


def _check_tensors(tensors: tuple[Any, ...], mask: Any) -> None:
    query = tensors[0]
    check_kind(strided(query, "query"), "query", False)
    for at, x in enumerate(tensors):
        name = _NAMES[at]
        _check_device(x, name, query)
        if x.dtype != query.dtype:
            raise TypeError(f"{name} has dtype {x.dtype}, but query has {query.dtype}")
        if x.ndim < 2:
            raise ValueError(f"{name} must be at least 2-D, [..., tokens, dim], not {x.ndim}-D")
    if mask is None:
        return
    _check_device(mask, "attn_mask", query)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        others = " or" if query.dtype == torch.float32 else f", {query.dtype} (as query has) or"
        raise TypeError(
            f"attn_mask has dtype {mask.dtype}; it must be torch.bool{others} torch.float32"
        )


def _check_device(tensor: Any, name: str, query: Tensor) -> None:
    if strided(tensor, name).device != query.device:
        raise ValueError(f"{name} is on {tensor.device}, but query is on {query.device}")


def _refusal(fault: str, shapes: tuple[Any, ...]) -> ValueError:
    query, key, value = (list(shape) for shape in shapes)
    return ValueError(f"{fault}: query has shape {query}, key has {key} and value has {value}")


def _leading_sides(shapes: tuple[Any, ...], enable_gqa: bool) -> list[Any]:
    """The result's sides before its tokens."""
    query, key, value = shapes
    if query[-1] != key[-1]:
        raise _refusal("the dims of query and key differ", shapes)
    if key[-2] != value[-2]:
        raise _refusal("the lengths of key and value differ", shapes)
    if enable_gqa and min(len(query), len(key), len(value)) < 3:
        raise _refusal("enable_gqa needs a side for the heads", shapes)
    leading = [1] * (max(len(query), len(key), len(value)) - len(query)) + list(query[:-2])
    for shape in key, value:
        for side in range(-3, -len(shape) - 1, -1):
            length, wanted = shape[side], leading[side + 2]
            if length == wanted or length == 1:
                continue
            if side == -3 and enable_gqa:
                if length == 0 or wanted % length != 0:
                    raise _refusal("the heads of key and value must divide those of query", shapes)
            elif wanted == 1:
                leading[side + 2] = length
            elif side == -3:
                raise _refusal("the heads do not broadcast, and enable_gqa is False", shapes)
            else:
                raise _refusal("the leading sides do not broadcast", shapes)
    return leading


def _anchor_of(bias: Any, shapes: tuple[Any, ...], is_causal: bool) -> str:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    if bias.seq_len_q != shapes[0][-2] or bias.seq_len_kv != shapes[1][-2]:
        fault = f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys"
        raise _refusal(fault, shapes)
    return "top_left" if bias.variant.name == "UPPER_LEFT" else "bottom_right"


def _is_a_batch(shapes: tuple[Any, ...], leading: list[Any]) -> bool:
    query, key, value = shapes
    return bool(
        len(query) == len(key) == len(value) == 4
        and query[0] == key[0] == value[0]
        and query[1] == leading[1]
        and key[1] == value[1]
    )


def _as_batch(
    tensors: tuple[Tensor, ...], mask: Tensor | None, leading: list[Any], has_heads: bool
) -> list[Any]:
    """Query, key, value and the mask in four dimensions each: as views, where strides allow."""
    members, heads = (leading[:-1], leading[-1]) if has_heads else (leading, 1)
    query, key, value = (_with_sides(x, len(leading), has_heads) for x in tensors)
    kv_heads = key.shape[-3] if value.shape[-3] == 1 else value.shape[-3]
    if key.shape[-3] != kv_heads and key.shape[-3] != 1:  # Each is grouped in its own way.
        key, value = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (key, value))
        kv_heads = heads
    batch = [_merged(query, members, heads), *(_merged(x, members, kv_heads) for x in (key, value))]
    if mask is None:
        return [*batch, None]
    mask = _with_sides(mask, len(leading), has_heads)
    is_shared = all(length == 1 for length in mask.shape[:-3])
    return [*batch, _merged(mask, [1] * len(members) if is_shared else members, mask.shape[-3])]


def _with_sides(x: Tensor, leading: int, has_heads: bool) -> Tensor:
    x = x[(None,) * (leading + 2 - x.ndim)]
    return x if has_heads else x.unsqueeze(-3)


def _merged(x: Tensor, members: list[Any], heads: Any) -> Tensor:
    sides = heads, *x.shape[-2:]
    return x.expand(*members, *sides).reshape(math.prod(members), *sides)
