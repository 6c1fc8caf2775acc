"""A DTensor parameter's matrices. Those that are cut among processes must be made whole."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate


class CutMatrices:
    """Moves between this process's parts of some matrices and all of them."""

    def __init__(self, parameter: DTensor) -> None:
        self._mesh, self._shape = parameter.device_mesh, parameter.shape[-2:]
        self._is_stack = parameter.ndim == 3
        self._placements = [x if _cuts(x, parameter) else Replicate() for x in parameter.placements]

    def gather(self, parts: Tensor) -> Tensor:
        shape = torch.Size((len(parts), *self._shape)) if self._is_stack else self._shape
        strides = torch.empty(shape, device="meta").stride()
        local = (parts if self._is_stack else parts[0]).contiguous()
        spread = DTensor.from_local(
            local, self._mesh, self._placements, shape=shape, stride=strides
        )
        return spread.full_tensor()

    def own_parts(self, whole: Tensor) -> Tensor:
        replicated = DTensor.from_local(whole if self._is_stack else whole[0], self._mesh)
        return replicated.redistribute(self._mesh, self._placements).to_local()


def cut_matrices_of(parameter: DTensor) -> CutMatrices | None:
    is_cut = any(_cuts(x, parameter) for x in parameter.placements)
    return CutMatrices(parameter) if is_cut else None


def _cuts(placement: Any, parameter: DTensor) -> bool:
    return not placement.is_replicate() and placement.dim >= parameter.ndim - 2
