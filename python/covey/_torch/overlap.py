"""Refuses members of out= that overlap, where a tracer or a mode turns their writes into copies."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from covey import _native
from covey._torch import example_of
from covey._torch.gemm import GEMM


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def refuse_overlap(out: Sequence[Tensor]) -> None:
    """Traced tensors have no addresses, but they do know which storage they lie in, and where."""
    out, by_storage = [*map(_unwrapped, out)], defaultdict(list)
    for index, tensor in enumerate(out):
        by_storage[tensor.untyped_storage()._cdata].append(index)
    for indices in by_storage.values():
        if len(indices) > 1 and _overlap([out[index] for index in indices]):
            raise ValueError(f"of the members {indices} of out, two overlap")


def _unwrapped(tensor: Tensor) -> Tensor:
    """torch.func's wrappers have no storage."""
    while _functorch.is_batchedtensor(tensor) or _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _matrices(x: Tensor) -> list[Tensor]:
    return [x] if x.ndim == 2 else [y for each in x.unbind(1) for y in _matrices(each)]


def _overlap(tensors: Sequence[Tensor]) -> bool:
    """Asks the library about stand-ins of the same layouts, in memory that is never touched."""
    layouts = [
        (
            [*map(example_of, x.shape)],
            [*map(example_of, x.stride())],
            example_of(x.storage_offset()),
        )
        for x in tensors
    ]
    end = max(
        offset + sum(side * step for side, step in zip(shape, strides, strict=True))
        for shape, strides, offset in layouts
    )
    with DisableTorchFunction(), _disable_current_modes(), temporarily_clear_interpreter_stack():
        memory = torch.empty(end, dtype=torch.float16, device="cpu")
        stand_ins = [memory.as_strided(*layout) for layout in layouts]
        D = [d for x in stand_ins for d in _matrices(x)]
        A, B = [d[:, :0] for d in D], [d[:0] for d in D]
        try:
            GEMM.invoke(_native.explain, (A, B, None, None), (1.0, None, None, None), D, False)
        except ValueError:
            return True
    return False
