"""What an operator does under torch.vmap.

A rule takes the operator's arguments by name, with the batch in front of those that have one. It
gives the results with the batch in front, or None to leave the call to a loop over the batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


class Batch(NamedTuple):
    """An argument that differs among the members."""

    members: Tensor


Arguments = dict[str, Any]
Call = Callable[[Arguments], Any]


def run_batched(overload: Any, info: Any, dims: Any, *given: Any) -> Any:
    """As torch.library.register_vmap asks. torch leaves out arguments that have their default."""
    size, names = info.batch_size, [x.name for x in overload._schema.arguments]
    arguments = dict.fromkeys(names) | {
        name: _marked(x, dim) for name, x, dim in zip(names, given, dims, strict=False)
    }

    def call(chosen: Arguments) -> Any:
        return overload(*(chosen[name] for name in names))

    _refuse_shared_writes(overload, arguments)
    if size == 0:  # A member of zeros shows the results' shapes.
        results = call(_each(lambda x: x.new_zeros(x.shape[1:]), arguments))
        return tree_map(lambda x: x[None][:0], results), 0
    rule = _RULES.get(overload._opname)
    results = None if rule is None else rule(call, arguments, size)
    if results is None:
        members = [call(_member(arguments, at)) for at in range(size)]
        results = tree_map(lambda *each: torch.stack(each), *members)
    return results, 0


def _marked(x: Any, dim: Any) -> Any:
    if isinstance(x, list):
        return [_marked(*pair) for pair in zip(x, dim, strict=True)]
    return x if dim is None else Batch(x.movedim(dim, 0))


def _is_batch(x: Any) -> bool:
    return isinstance(x, Batch)


def _each(change: Callable[[Tensor], Tensor], arguments: Arguments) -> Any:
    return tree_map(
        lambda x: change(x.members) if _is_batch(x) else x, arguments, is_leaf=_is_batch
    )


def _member(arguments: Arguments, at: int) -> Any:
    return _each(lambda x: x[at], arguments)


def _batched_names(arguments: Arguments) -> set[str]:
    return {name for name, x in arguments.items() if any(map(_is_batch, tree_leaves(x, _is_batch)))}


def _refuse_shared_writes(overload: Any, arguments: Arguments) -> None:
    """Only a cache is written, and only if there are new keys."""
    for name in (x.name for x in overload._schema.arguments if x.is_write):
        if arguments["k"] is not None and not _is_batch(arguments[name]):
            raise RuntimeError(f"under vmap each member writes {name}, so it must be mapped too")


def _joined(call: Call, arguments: Arguments, size: int, names: set[str]) -> Any:
    """One call in which the members follow each other, along the first side of `names`."""
    if not _batched_names(arguments) <= names:
        return None
    joined = dict(arguments)
    for name in names:
        if (x := arguments.get(name)) is not None:
            joined[name] = (x.members if _is_batch(x) else x.expand(size, *x.shape)).flatten(0, 1)
    return tree_map(lambda x: x.unflatten(0, (size, x.shape[0] // size)), call(joined))


def _gemm(call: Call, arguments: Arguments, size: int) -> Any:
    """One list, with every member's problems."""
    if arguments["formats"]:  # They name places in the lists.
        return None
    members = [_member(arguments, at) for at in range(size)]
    lists = {name for name, x in arguments.items() if isinstance(x, list)}
    results = call(arguments | {name: [x for one in members for x in one[name]] for name in lists})
    count = len(arguments["A"])
    return [torch.stack(results[i::count]) for i in range(count)]


def _grouped_mm(call: Call, arguments: Arguments, size: int) -> Any:
    """Where only a differs, each of its rows becomes `size` neighbours, which share their group."""
    a, b, offs, bias = (arguments[name] for name in ("a", "b", "offs", "bias"))
    has_row_data = arguments["c"] is not None or arguments["formats"]
    if _batched_names(arguments) != {"a"} or has_row_data or (bias is not None and bias.ndim > 2):
        return None
    if a.members.ndim - 1 < b.ndim:
        # Clamping keeps bad offsets bad, and their products from wrapping round.
        offs = offs.long().clamp(-1, a.members.shape[-2] + 1) * size
    result = call(arguments | {"a": a.members.movedim(0, -2).flatten(-3, -2), "offs": offs})
    return result.unflatten(-2, (a.members.shape[-2], size)).movedim(-2, 0)


def _experts(call: Call, arguments: Arguments, size: int) -> Any:
    return _joined(call, arguments, size, {"hidden", "top_k_index", "top_k_weights"})


def _lora(call: Call, arguments: Arguments, size: int) -> Any:
    return _joined(call, arguments, size, {"x", "index", "base"})


def _batched_attention(call: Call, arguments: Arguments, size: int) -> Any:
    """Members may share what changes the scores, so those calls take the loop."""
    if any(arguments[name] is not None for name in ("bias", "sinks", "alibi_slopes", "seed")):
        return None
    return _joined(
        call, arguments, size, {"q", "k", "v", "key_mask", "out", "lse", "d_out", "d_lse"}
    )


_RULES = {
    "gemm": _gemm,
    "grouped_mm": _grouped_mm,
    "experts": _experts,
    "lora_experts": _experts,
    "lora": _lora,
    "batched_attention": _batched_attention,
    "batched_attention_backward": _batched_attention,
}
