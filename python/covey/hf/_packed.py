"""Modules that hold a checkpoint's quantised weights, and run them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

import covey
from covey._quantized import Element

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Pieces(NamedTuple):
    """The checkpoint's tensors that one parameter joins, by expert and then by part."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype


class Layout(NamedTuple):
    """A matrix, or a stack of them. Gate and up are two parts if they were quantised apart."""

    element: Element
    block: tuple[int, int]
    parts: int
    pieces: dict[str, Pieces]  # By the parameter's name.


class PackedWeights(nn.Module):
    """Frozen parameters with a checkpoint's bytes. A call gives them as a `covey.Quantized`.

    Nothing is derived from them in advance, so nothing goes stale when they are moved or loaded.
    """

    _is_hf_initialized = True  # Models initialise this as though it were the tensor it replaces.
    data: Tensor
    scales: Tensor
    global_divisor: Tensor | None

    def __init__(self, layout: Layout, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.layout = layout
        self.register_parameter("global_divisor", None)
        for name, tensor in tensors.items():
            self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))

    def forward(self) -> covey.Quantized:
        element, (rows, columns), parts, _ = self.layout
        scales, height = self.scales, self.data.shape[-2] // parts
        if parts > 1 and height % rows:
            # Each part ends in a partial block, so smaller blocks must describe the whole.
            fewer = math.gcd(height, rows)
            by_part = torch.unflatten(scales, -2, (parts, -1, 1))
            by_part = by_part.expand(*by_part.shape[:-2], rows // fewer, -1).flatten(-3, -2)
            scales, rows = by_part[..., : height // fewer, :].flatten(-3, -2), fewer
        divisor = self.global_divisor
        factor = None if divisor is None else divisor.reciprocal()
        return covey.Quantized(self.data, scales, element, (rows, columns), factor)

    def as_in_checkpoint(self) -> dict[str, Tensor]:
        """Copies on the CPU, under the checkpoint's names."""
        tensors: dict[str, Tensor] = {}
        for role, (names, shape, dtype) in self.layout.pieces.items():
            pieces = getattr(self, role).reshape(-1).view(dtype).view(len(names), *shape)
            tensors |= {name: x.to("cpu", copy=True) for name, x in zip(names, pieces, strict=True)}
        return tensors

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A model's casts pass integers over, and its moves do not."""

        def move(tensor: Tensor) -> Tensor:
            bits = tensor.view(INTEGERS[tensor.itemsize])
            moved = fn(bits)
            if moved.dtype != bits.dtype:
                raise TypeError(f"covey's packed weights cannot be cast to {moved.dtype}")
            return tensor if moved is bits else moved.view(tensor.dtype)

        return super()._apply(move, recurse)  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        return f"{self.layout.element}, block={self.layout.block}"


class AbsentWeight(Tensor):
    """Has a weight's shape, dtype and device. Code that wants its values must not get the codes."""

    _is_hf_initialized = True

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise NotImplementedError(
            f"this layer's weights are packed for covey, so its `weight` cannot take {operator}; "
            "`packed().dequantize(dtype)` gives their values"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<packed weights {list(self.shape)}>"


class PackedLinear(nn.Linear):
    def __init__(self, linear: nn.Linear, packed: PackedWeights) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.packed = packed
        self.register_parameter("bias", linear.bias)
        self._dtype = linear.weight.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        shape, device = (self.out_features, self.in_features), self.packed.data.device
        return AbsentWeight._make_wrapper_subclass(
            AbsentWeight, shape, dtype=self._dtype, device=device
        )

    def forward(self, input: Tensor) -> Tensor:
        rows = narrowed(input).reshape(-1, input.shape[-1])
        is_wide = input.dtype == torch.float32 and not torch.is_autocast_enabled(input.device.type)
        out_dtype = torch.float32 if is_wide else None
        bias = None if self.bias is None else [self.bias.to(out_dtype or rows.dtype)]
        [out] = covey.gemm([rows], [self.packed().mT], bias=bias, out_dtype=out_dtype)
        return out.view(*input.shape[:-1], self.out_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


def narrowed(states: Tensor) -> Tensor:
    """Quantised weights take 16-bit activations."""
    if states.dtype != torch.float32:
        return states
    if torch.is_autocast_enabled(states.device.type):
        return states.to(torch.get_autocast_dtype(states.device.type))
    return states.bfloat16()
