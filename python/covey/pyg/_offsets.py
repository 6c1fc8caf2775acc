"""Turns a vector of types into grouped_mm's offsets, without waiting for a GPU."""

import torch
from torch import Tensor

from covey._torch.offsets import Faults


def check_indices(name: str, indices: Tensor, shape: tuple[int, ...]) -> None:
    if indices.is_floating_point() or indices.is_complex():
        raise TypeError(f"{name} has dtype {indices.dtype}; it must hold integers")
    if indices.shape != shape:
        raise ValueError(f"{name} has shape {list(indices.shape)}; it must be {list(shape)}")


def outside(name: str, indices: Tensor, count: int) -> Faults:
    return {f"{name} is outside 0 to {count - 1}": indices.clamp(0, count - 1) != indices}


def ends_of(sorted_types: Tensor, count: int) -> Tensor:
    types = torch.arange(count, device=sorted_types.device)
    return torch.searchsorted(sorted_types.long().contiguous(), types, right=True)
