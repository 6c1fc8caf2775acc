"""The slow path for an unusual tensor: finds one that the library can read, or says why not."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from covey import _native
from covey._quantized import Quantized
from covey._torch import DTYPES, PLAIN_TYPES, parts_of

OFFSET_NAMES = (
    "offs",
    "cu_q",
    "cu_k",
    "seqused_k",
    "first_slots",
    "cache_seqlens",
    "cache_leftpad",
)
_INTEGER_NAMES = (*OFFSET_NAMES, "top_k_index", "index", "seed")
_TABLE_NAMES = ("page_table", "block_table", "cache_batch_idx")
_WRITTEN_NAMES = ("out", "k_cache", "v_cache")
_unpack_dual: Callable[[torch.Tensor], forward_ad.UnpackedDualTensor] = forward_ad.unpack_dual


def in_memory(
    tensor: object,
    argument: str,
    index: int,
    may_be_mask: bool,
    in_plan: bool,
    in_run: bool,
    may_hand_over: bool,
) -> torch.Tensor | None:
    """Return `tensor`, or a copy if its memory differs from its values; or refuse it.

    None hands the call over to Python, which may know what to do with it. A tensor that is in no
    list has a negative index.
    """
    if may_hand_over and needs_python(tensor):
        return None
    name = name_of(argument, index)
    tensor = dense(tensor, name)
    check_kind(tensor, name, may_be_mask)
    return readable(tensor, name, argument in _WRITTEN_NAMES, in_plan, in_run)


def name_of(argument: str, index: int) -> str:
    return argument if index < 0 else f"{argument}[{index}]"


def readable(
    tensor: torch.Tensor, name: str, is_written: bool, in_plan: bool, in_run: bool
) -> torch.Tensor:
    """The rest of `in_memory`, for a dense tensor of any dtype."""
    if in_run or not in_plan:
        refuse_tangent(tensor, name)
    if in_run and tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} requires a gradient, but a plan computes none; "
            "run it under torch.no_grad(), or use covey.gemm"
        )

    is_zero = tensor._is_zerotensor()
    if is_zero or tensor.is_neg():
        kind = "an immutable zero tensor" if is_zero else "a negated view"
        if is_written:
            raise ValueError(f"{name} is {kind}, which covey cannot write")
        if in_plan:
            raise ValueError(f"{name} is {kind}, which a plan cannot read in place; clone it")
        tensor = tensor.new_zeros(tensor.shape) if is_zero else tensor.resolve_neg()
    refuse_freed(tensor, name)
    return tensor.contiguous() if name in OFFSET_NAMES else tensor


def refuse_freed(tensor: torch.Tensor, name: str) -> None:
    """A storage can be freed or shrunk under its tensors, as sharded training does."""
    if tensor.numel() == 0:
        return
    storage = tensor.untyped_storage()
    last = sum((side - 1) * step for side, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    if storage.data_ptr() == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)} but its storage holds no memory")
    if storage.nbytes() < needed:
        raise ValueError(
            f"{name} needs {needed} bytes of storage, but its storage holds {storage.nbytes()}"
        )


def bases_of(operands: tuple[Any, ...], argument: str) -> tuple[torch.Tensor, ...]:
    """What the views among a plan's tensors look at. A view does not follow its base's `.data`."""
    bases = {}
    for at, tensor in enumerate(
        parts_of(operands) if Quantized in map(type, operands) else operands
    ):
        if tensor is None or (base := tensor._base) is None:
            continue
        if not torch._C._is_alias_of(tensor, base):  # type: ignore[attr-defined]
            index = [i for i, x in enumerate(operands) for _ in parts_of([x])][at]
            raise ValueError(
                f"{argument}[{index}] is a view of a tensor that has since been given other "
                "memory, as by model.to or an assignment to .data; take the view again, and pass "
                f"{argument} to run"
            )
        bases[id(base)] = base
    return tuple(bases.values())


def needs_python(tensor: Any) -> bool:
    return (
        type(tensor) not in PLAIN_TYPES
        or (tensor.requires_grad and torch.is_grad_enabled())
        or tensor.is_meta
        or tensor.is_sparse
    )


def is_causal_bias(tensor: object) -> bool:
    """Its elements mean nothing. Importing its class would load torch's compiler."""
    return type(tensor).__name__ == "CausalBias"


def is_dtensor(tensor: object) -> bool:
    """Importing this class, too, would load the compiler."""
    return type(tensor).__name__ == "DTensor"


def strided(tensor: object, name: str) -> torch.Tensor:
    """Return `tensor` if it is a tensor with a shape and strides."""
    if not isinstance(tensor, torch.Tensor):
        hint = "; only a product's A and B and an expert layer's stacks may be quantised"
        raise TypeError(
            f"{name} must be a torch.Tensor, not {type(tensor).__name__}"
            + (hint if type(tensor) is Quantized else "")
        )
    if is_causal_bias(tensor):
        raise TypeError(
            f"{name} is a CausalBias, which holds no values; "
            'pass causal="top_left" or causal="bottom_right" instead'
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "is nested" if tensor.is_nested else f"has layout {tensor.layout}"
        raise TypeError(f"{name} {kind}; covey takes dense tensors")
    return tensor


def dense(tensor: object, name: str) -> torch.Tensor:
    """Return `tensor` if it is a real, strided tensor on a device that covey runs on."""
    tensor = strided(tensor, name)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, whose __torch_dispatch__ this call would bypass"
        )
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    if is_wrapped or torch._is_functional_tensor(tensor):
        raise TypeError(
            f"{name} is wrapped by a torch.func transform, which this call would bypass"
        )
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on {tensor.device}; covey runs on cpu and cuda")
    return tensor


def check_kind(tensor: torch.Tensor, name: str, may_be_mask: bool) -> None:
    """Offsets are vectors of integers, as indices may be. All else but masks is floating point."""
    if may_be_mask and tensor.dtype == torch.bool:
        return
    if name == "key_mask":
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be torch.bool")
    if name in _TABLE_NAMES:
        if tensor.dtype != torch.int32:
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be torch.int32")
    elif name in _INTEGER_NAMES:
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"{name} has dtype {tensor.dtype}; it must be torch.int32 or torch.int64"
            )
        if tensor.ndim != 1 and name in OFFSET_NAMES:
            raise ValueError(f"{name} must be 1-D, not {tensor.ndim}-D")
    elif tensor.dtype not in DTYPES:
        *most, last = filter(None, ("bool" if may_be_mask else None, *_native.TORCH_DTYPE_NAMES))
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; covey takes {', '.join(most)} and {last}"
            + (", or FP8 in a covey.Quantized" if tensor.dtype == torch.float8_e4m3fn else "")
        )


def check_broadcasts(name: str, shape: Any, scores: tuple[Any, ...]) -> None:
    fits = len(shape) <= len(scores)
    for side in range(-len(shape), 0):
        fits = fits and (shape[side] == scores[side] or shape[side] == 1)
    if not fits:
        raise ValueError(f"{name} has shape {list(shape)}, but must broadcast to {list(scores)}")


def refuse_tangent(tensor: torch.Tensor, name: str) -> None:
    if _unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{name} has a forward-mode tangent, which covey does not propagate")
