"""The rules for a Quantized's tensors, and how it passes through torch, which knows only tensors.

torch.compile traces these functions, so keep them plain.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from covey._quantized import ELEMENTS, WHOLE_SIDE, Format, Quantized, elements_per_byte, unchecked
from covey._torch import as_float, inspection

PART_NAMES = ("data", "scales", "global_scale")
DATA_DTYPES = (torch.float8_e4m3fn, torch.uint8, torch.uint8)  # As in ELEMENTS.
SCALE_DTYPES = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e8m0fnu,
)
INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
SCALE_DTYPES_IN_WORDS = "float32, bfloat16, float16, float8_e4m3fn or float8_e8m0fnu"
# The last arguments of an operator that takes quantised weights. See `take_apart`.
SCHEMA = "Tensor[]? scales=None, int[]? formats=None"
_QUANTIZABLE_NAMES = ("A", "a", "B", "b", "gate_up", "down")
_LONGEST_BLOCK = 2**63 - 1
_FORMAT_LENGTH = 6

# Rules.


def format_of(element: Any, block: Any) -> Format:
    if not isinstance(element, str):
        raise TypeError(f"element must be 'e4m3', 'e2m1' or 'int4', not {type(element).__name__}")
    if element not in ELEMENTS:
        raise ValueError(f"element must be 'e4m3', 'e2m1' or 'int4', not {element!r}")
    if not isinstance(block, (tuple, list)) or not all(map(_is_integer, block)):
        raise TypeError(f"block must be two ints, (rows, columns), not {block!r}")
    if len(block) != 2 or not all(x == WHOLE_SIDE or 0 < x <= _LONGEST_BLOCK for x in block):
        raise ValueError(
            f"block is {block!r}; it must be (rows, columns), each positive, "
            "or -1 for the whole side"
        )
    return ELEMENTS.index(element), int(block[0]), int(block[1]), 0


def _is_integer(side: Any) -> bool:
    return isinstance(side, (int, Integral, torch.SymInt)) and not isinstance(side, bool)


def tensors_of(data: Any, scales: Any, global_scale: Any, stored_as: Format) -> tuple[Tensor, ...]:
    """A new Quantized's, checked."""
    if not (global_scale is None or isinstance(global_scale, Tensor)):
        if isinstance(global_scale, bool) or not isinstance(global_scale, (float, int, Real)):
            raise TypeError(
                "global_scale must be a real number or a torch.Tensor, "
                f"not {type(global_scale).__name__}"
            )
        # Kernels read it from the device's memory, so it goes there now and not in each call.
        device = inspection.strided(data, "data").device
        global_scale = torch.ones((), dtype=torch.float32, device=device) * as_float(global_scale)
    elif global_scale is not None and _is_one_for_several(global_scale, data):
        global_scale = global_scale[0]
    tensors = (data, scales) if global_scale is None else (data, scales, global_scale)
    _check_parts(tensors, stored_as, "")
    _refuse_gradients(tensors, "")
    return tensors


def _is_one_for_several(global_scale: Any, data: Any) -> bool:
    """Checkpoints store one number as [1]. For a single matrix that shape is right as it is."""
    if inspection.strided(global_scale, "global_scale").shape != (1,):
        return False
    return inspection.strided(data, "data").shape[:-2] not in ((), (1,))


def grid_of(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    """The shape of the scales of weights [..., N, K]."""
    counts = [1 if block[i] == WHOLE_SIDE else -(-shape[i] // block[i]) for i in (-2, -1)]
    return [*shape[:-2], *counts]


def is_taken_as(operand: Any, name: str) -> bool:
    """Whether it is a Quantized, in a place that allows one."""
    return type(operand) is Quantized and name.split("[")[0] in _QUANTIZABLE_NAMES


def in_memory(
    weights: Quantized,
    argument: str,
    index: int,
    _may_be_mask: bool,
    in_plan: bool,
    in_run: bool,
    may_hand_over: bool,
) -> Quantized | None:
    """As `inspection.in_memory`."""
    if may_hand_over and any(map(inspection.needs_python, weights._tensors)):
        return None
    name = inspection.name_of(argument, index)
    check(weights, name)
    usable = [
        inspection.readable(inspection.dense(x, part), part, False, in_plan, in_run)
        for part, x in named_parts(weights, name)
    ]
    return unchecked(usable, weights._format)


def new_result(like: Tensor | Quantized, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return (like if isinstance(like, Tensor) else like.data).new_empty(shape, dtype=dtype)


def named_parts(weights: Quantized, name: str) -> list[tuple[str, Tensor]]:
    return [(f"{name}.{PART_NAMES[at]}", x) for at, x in enumerate(weights._tensors)]


def check(weights: Quantized, name: str) -> None:
    """Its tensors may have changed since it was made, as they do in a model that is cast."""
    _check_parts(weights._tensors, weights._format, f"{name}.")
    if torch.is_grad_enabled():
        refuse_gradients(weights, name)


def refuse_gradients(weights: Quantized, name: str) -> None:
    _refuse_gradients(weights._tensors, f"{name}.")


def _refuse_gradients(tensors: Sequence[Tensor], owner: str) -> None:
    for at, tensor in enumerate(tensors):
        if tensor.requires_grad:
            raise ValueError(
                f"{owner}{PART_NAMES[at]} requires a gradient, but a Quantized is a constant; "
                "detach it"
            )


def _check_parts(tensors: Sequence[Any], stored_as: Format, owner: str) -> None:
    for at, tensor in enumerate(tensors):
        if inspection.strided(tensor, owner + PART_NAMES[at]).device != tensors[0].device:
            raise ValueError(
                f"{owner}{PART_NAMES[at]} is on {tensor.device}, "
                f"but {owner}data is on {tensors[0].device}"
            )
    data, element = tensors[0], ELEMENTS[stored_as[0]]
    if data.dtype != DATA_DTYPES[stored_as[0]]:
        raise TypeError(
            f"{owner}data has dtype {data.dtype}; {element} is stored as "
            f"{DATA_DTYPES[stored_as[0]]}"
        )
    if data.ndim < 2:
        raise ValueError(f"{owner}data must be at least 2-D, [..., N, K], not {data.ndim}-D")
    shape = [*data.shape[:-1], data.shape[-1] * elements_per_byte(element)]
    _check_scales(tensors[1], shape, stored_as[1:3], owner)
    if len(tensors) > 2:
        _check_global_scale(tensors[2], shape, owner)


def _check_scales(scales: Tensor, shape: list[int], block: Sequence[int], owner: str) -> None:
    if scales.dtype not in SCALE_DTYPES:
        hint = ". For exponents, pass a view as torch.float8_e8m0fnu"
        raise TypeError(
            f"{owner}scales has dtype {scales.dtype}; it must be {SCALE_DTYPES_IN_WORDS}"
            + (hint if scales.dtype == torch.uint8 else "")
        )
    # `scaled_grouped_mm` gives a matrix that is cut along K a grid for each group.
    is_by_group = owner in ("a.", "b.") and len(shape) == 2 and scales.ndim == 3
    if list(scales.shape[1:] if is_by_group else scales.shape) != grid_of(shape, block):
        is_by_block = list(scales.shape) == shape[:-1] and len(shape) > 2 and shape[-1] == block[1]
        hint = ". If data's last side is one block, as in gpt-oss, pass data.flatten(-2)"
        raise ValueError(
            f"{owner}scales has shape {list(scales.shape)}, but weights of {shape} in blocks of "
            f"{block} need {grid_of(shape, block)}" + (hint if is_by_block else "")
        )


def _check_global_scale(scale: Tensor, shape: list[int], owner: str) -> None:
    if scale.dtype != torch.float32:
        raise TypeError(f"{owner}global_scale has dtype {scale.dtype}; it must be torch.float32")
    given, stack, rows = list(scale.shape), shape[:-2], shape[-2]
    if scale.ndim == 0 or given == stack:
        return
    if given[:-1] != stack or (rows != 0 and (given[-1] == 0 or rows % given[-1] != 0)):
        raise ValueError(
            f"{owner}global_scale has shape {given}; it must be a scalar, one for each matrix "
            f"of {shape}, or one for each of several equal runs of a matrix's {rows} rows"
        )


def matrices_at(weights: Quantized, index: tuple[Any, ...]) -> Quantized:
    stack_ndim = weights.ndim - 2
    if any(x is Ellipsis for x in index) or sum(x is not None for x in index) > stack_ndim:
        raise IndexError(
            f"a Quantized of shape {list(weights.shape)} takes indices for all but its last two "
            "sides, and no ellipsis"
        )
    chosen = []
    for x in weights._tensors:
        whole = (slice(None),) * (x.ndim - stack_ndim)
        chosen.append(x if x.ndim == 0 else _indexed(x, index + whole))
    return unchecked(chosen, weights._format)


def _indexed(tensor: Tensor, index: tuple[Any, ...]) -> Tensor:
    """torch gathers few of the 8-bit floats, but all bytes."""
    if tensor.dtype.itemsize > 1 or all(isinstance(x, (int, slice)) for x in index):
        return tensor[index]
    return tensor.view(torch.uint8)[index].view(tensor.dtype)


# Passing through torch.


def take_apart(operands: Sequence[Any]) -> tuple[Sequence[Any], Any, Any]:
    """The operands with each Quantized's data in its place, and the two arguments of SCHEMA.

    `scales` has each one's other tensors. `formats` has six numbers for each: its place among the
    operands, how many of `scales` are its own, and its Format. Saved programs hold them.
    """
    plain, scales, formats = list(operands), [], []
    for at, x in enumerate(operands):
        if type(x) is Quantized:
            plain[at], *own = x._tensors
            scales += own
            formats += [at, len(own), *x._format]
    return (plain, scales, formats) if formats else (operands, None, None)


def put_together(plain: Sequence[Any], scales: Any, formats: Any) -> Sequence[Any]:
    if not formats:
        return plain
    operands, used = list(plain), 0
    for first in range(0, len(formats), _FORMAT_LENGTH):
        at, count, *stored_as = formats[first : first + _FORMAT_LENGTH]
        operands[at] = unchecked([plain[at], *scales[used : used + count]], tuple(stored_as))
        used += count
    return operands


def state_of(weights: Quantized) -> dict[str, Any]:
    """What a pickle holds. 8-bit floats go as bytes, since pickle.loads fails on their tensors."""
    state = {name: getattr(weights, name) for name in ("element", "block", "is_transposed")}
    state["dtypes"] = [x.dtype for x in weights._tensors]
    state["tensors"] = [x.view(torch.uint8) if x.itemsize == 1 else x for x in weights._tensors]
    return state


def from_state(state: dict[str, Any]) -> Quantized:
    pairs = zip(state["tensors"], state["dtypes"], strict=True)
    data, scales, *rest = (x.view(dtype) for x, dtype in pairs)
    stored = Quantized(data, scales, state["element"], state["block"], *rest)
    return stored.mT if state["is_transposed"] else stored


_pytree.register_pytree_node(
    Quantized,
    lambda weights: (list(weights._tensors), weights._format),
    lambda tensors, stored_as: unchecked(list(tensors), stored_as),
    serialized_type_name="covey.Quantized",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=lambda weights: (
        [(_pytree.GetAttrKey(PART_NAMES[at]), x) for at, x in enumerate(weights._tensors)],
        weights._format,
    ),
)
torch.serialization.add_safe_globals([Quantized])
