"""Turns segment_matmul's `ptr` and bias into grouped_mm's, without waiting for a GPU."""

import torch
from torch import Tensor

from covey._torch import is_eager
from covey._torch.inspection import strided


def offsets_for(inputs: Tensor, ptr: Tensor, other: Tensor) -> Tensor:
    for name, tensor, ndim in (("inputs", inputs, 2), ("ptr", ptr, 1), ("other", other, 3)):
        if strided(tensor, name).ndim != ndim:
            raise ValueError(f"{name} must be {ndim}-D, not {tensor.ndim}-D")
    if ptr.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ptr has dtype {ptr.dtype}; it must be torch.int32 or torch.int64")
    if ptr.is_meta and not inputs.is_meta:
        raise ValueError(f"ptr is on meta, but inputs is on {inputs.device}")
    if ptr.shape[0] != other.shape[0] + 1:
        raise ValueError(
            f"ptr has length {ptr.shape[0]}, but needs one more than other's "
            f"{other.shape[0]} matrices"
        )

    if not (ptr.is_cpu and is_eager((inputs, ptr))):
        # The host cannot look at ptr[0]. A wrong one spoils the offsets, so that it is reported.
        return ptr[1:].masked_fill(ptr[:1] != 0, -1).to(inputs.device)
    if ptr[0] != 0:
        raise ValueError(f"ptr must begin with 0, not {ptr[0].item()}")
    return _upload(ptr[1:], inputs.device) if inputs.is_cuda else ptr[1:]


def bias_for(inputs: Tensor, bias: Tensor | None, segments: int) -> Tensor | None:
    """Segment g gets bias[g], so a 1-D bias has a number for each segment, not for each column."""
    if bias is None:
        return None
    if strided(bias, "bias").is_floating_point():
        bias = bias.to(inputs.dtype)
    if bias.ndim != 1:
        return bias
    if bias.shape[0] not in (1, segments):
        raise ValueError(
            f"bias has length {bias.shape[0]}, but a 1-D bias needs one value for each of the "
            f"{segments} segments; for one row that all share, pass bias[None]"
        )
    return bias[:, None]


def _upload(offs: Tensor, gpu: torch.device) -> Tensor:
    with torch.cuda.device(gpu):
        is_capturing = torch.cuda.is_current_stream_capturing()
    if not is_capturing:
        # A pinned copy of its own lets the call return at once, and the caller reuse ptr.
        return torch.empty_like(offs, pin_memory=True).copy_(offs).to(gpu, non_blocking=True)
    # A captured copy would read host memory again at each replay. Kernel arguments are kept.
    uploaded = torch.empty_like(offs, device=gpu)
    for slot, end in zip(uploaded, offs.tolist(), strict=True):
        slot.fill_(end)
    return uploaded
