"""What FlopCounterMode counts for each operator: two for each multiply-add of a product.

As for torch's own operators, every score counts, even a masked one, and so do rows past the last
offset. A formula takes the operator's arguments by their names, with each Quantized put together.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry, register_flop_formula

Named = dict[str, Any]
Formula = Callable[[Named], int]

_registered: dict[Any, Any] = {}


def register(packet: Any, named_call: Callable[[tuple[Any, ...]], Named]) -> None:
    """`named_call` names an operator's arguments."""
    name = packet.__name__
    formula = next((x for part, x in _FORMULAS.items() if part in name), None)
    if formula is not None:

        def count(*arguments: Any, out_val: Any = None) -> int:
            return 2 * formula(named_call(arguments))

        register_flop_formula(packet, get_raw=True)(count)
        _registered[packet] = flop_registry[packet]


def join_counters() -> None:
    """A counter copies the formulas when it is made, which may be before covey's first call."""
    if not torch.compiler.is_dynamo_compiling():
        for mode in _get_current_dispatch_mode_stack():
            formulas = getattr(getattr(mode, "counter", None), "flop_registry", None)
            if formulas is not None:
                formulas.update(_registered | formulas)


def _volume(a: Any, b: Any) -> int:
    return math.prod((*a.shape[-2:], b.shape[-1]))


def _gemm(call: Named) -> int:
    return sum(map(_volume, call["A"], call["B"]))


def _grouped_mm(call: Named) -> int:
    a, b = call["a"], call["b"]
    return _volume(a, b) * (a.shape[0] if a.ndim == b.ndim == 3 else 1)


# Expert layers and LoRA.


def _experts(call: Named) -> int:
    """Going backward, each matrix has a product for its input's gradient and one for its own."""
    floats = [name for name in call if name != "top_k_index"]  # The operands come first.
    needs = dict(zip(floats, call.get("needs", ()), strict=False))
    reaches_input = any(needs.get(x) for x in ("hidden", "projected", "top_k_weights"))
    each_choice = 0
    for name in ("gate_up", "gate_up_a", "gate_up_b", "down", "down_a", "down_b"):
        if call.get(name) is not None:
            passes_on = reaches_input or (name.endswith("_b") and needs.get(f"{name[:-1]}a", False))
            products = passes_on + needs[name] if needs else 1
            each_choice += products * math.prod(call[name].shape[1:])
    return call["top_k_index"].numel() * each_choice  # type: ignore[no-any-return]


def _lora(call: Named) -> int:
    """The backward pass shrinks the tokens again, for b's gradient."""
    shrinks = expands = 1
    if "needs" in call:
        x_needs, a_needs, b_needs = call["needs"]
        shrinks, expands = x_needs + a_needs + b_needs, (x_needs or a_needs) + b_needs
    (tokens, k), (_, n, rank) = call["x"].shape, call["b"].shape
    return tokens * rank * (shrinks * k + expands * n)  # type: ignore[no-any-return]


# Attention.


def _per_score(call: Named, q: Tensor, v: Tensor) -> int:
    """The backward pass computes the scores again."""
    dim, v_dim = q.shape[-1], v.shape[-1]
    return 3 * dim + 2 * v_dim if "d_out" in call else dim + v_dim


def _is_known(x: Tensor) -> bool:
    return not (x.is_meta or is_fake(x))


def _lengths(offsets: Tensor, total: int) -> list[int]:
    """A tensor with no values stands for sequences of equal length."""
    count = offsets.shape[0] - 1
    return offsets.diff().tolist() if _is_known(offsets) else [total // max(count, 1)] * count


def _used(lengths: Tensor, most: int) -> list[int]:
    return lengths.tolist() if _is_known(lengths) else [most] * lengths.shape[0]


def _packed_scores(call: Named, keys: Iterable[int]) -> int:
    q = call["q"]
    pairs = sum(map(math.prod, zip(_lengths(call["cu_q"], q.shape[0]), keys, strict=True)))
    return pairs * q.shape[1] * _per_score(call, q, call["v"])  # type: ignore[no-any-return]


def _lists(call: Named) -> int:
    problems = zip(call["Q"], call["V"], strict=True)
    return sum(q.shape[0] * q.shape[1] * v.shape[0] * _per_score(call, q, v) for q, v in problems)


def _packed(call: Named) -> int:
    keys, used = _lengths(call["cu_k"], call["k"].shape[0]), call["seqused_k"]
    return _packed_scores(call, used.tolist() if used is not None and _is_known(used) else keys)


def _paged(call: Named) -> int:
    capacity = call["page_table"].shape[1] * call["k"].shape[1]
    return _packed_scores(call, _used(call["seqused_k"], capacity))


def _batched(call: Named) -> int:
    q, v = call["q"], call["v"]
    keys = v.shape[2 if call["heads_first"] else 1]
    return math.prod(q.shape[:3]) * keys * _per_score(call, q, v)  # type: ignore[no-any-return]


def _on_cache(call: Named) -> int:
    q, cache, table, ends = (call[x] for x in ("q", "v_cache", "block_table", "cache_seqlens"))
    batch, new = q.shape[0], 0 if call["k"] is None else call["k"].shape[1]
    capacity = cache.shape[1] * (1 if table is None else table.shape[1])
    if ends is not None:
        keys = sum(_used(ends, capacity - new)) + batch * new
    else:
        keys = batch * (capacity if call["length"] is None else call["length"] + new)
    if call["cache_leftpad"] is not None:
        keys -= sum(_used(call["cache_leftpad"], 0))
    return math.prod(q.shape[1:3]) * keys * _per_score(call, q, cache)  # type: ignore[no-any-return]


# An operator gets the first formula whose key is a part of its name. The others multiply nothing.
_FORMULAS: dict[str, Formula] = {
    "gemm": _gemm,
    "grouped_mm": _grouped_mm,
    "experts": _experts,
    "lora": _lora,
    "varlen_attention": _packed,
    "paged_attention": _paged,
    "batched_attention": _batched,
    "kvcache_attention": _on_cache,
    "attention": _lists,
}
