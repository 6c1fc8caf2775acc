"""Quantised weights. What needs torch is in `_torch`, which the first use imports."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, final

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Element = Literal["e4m3", "e2m1", "int4"]
ELEMENTS: tuple[Element, ...] = ("e4m3", "e2m1", "int4")  # By covey_element, less 1.
WHOLE_SIDE = -1
# The place in ELEMENTS, a block's rows and columns, and 1 if transposed.
Format = tuple[int, int, int, int]


@final
class Quantized:
    """A matrix or a stack of them, [..., N, K], as a checkpoint stores it. Nothing is copied.

        weight = element * (its block's scale * global_scale), in float32

    It may be B in `gemm`, `plan` and `grouped_mm`, or either stack in `experts`, beside float16 or
    bfloat16 activations. In e4m3 it may also be A, [..., M, K], beside a B in e4m3. It is a
    constant: gradients reach only the other operands.

    Args:
        data: For "e4m3", float8_e4m3fn [..., N, K]. Otherwise uint8 [..., N, K / 2], with each even
            column in the low half of a byte. All tensors are on one device, with any strides.
        scales: [..., ceil(N / rows), ceil(K / columns)], in float32, bfloat16, float16,
            float8_e4m3fn or float8_e8m0fnu.
        element: "e4m3", "e2m1", or "int4", which is the four bits minus 8.
        block: The (rows, columns) that share a scale. -1 is the whole side.
        global_scale: A number; or a float32 tensor of shape (), [...] or [..., parts], where each
            part is an equal run of a matrix's rows. A number is kept as a tensor of shape (), and
            so is a tensor of shape [1] for several matrices.

    Raises:
        ValueError: A size, device or value is wrong, or a tensor requires a gradient.
        TypeError: A dtype or a kind of object is wrong.
    """

    __module__ = "covey"  # Pickles name it so.

    # The extension reads these two.
    _tensors: tuple[Tensor, ...]  # The data, the scales, and the global scale if there is one.
    _format: Format

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        element: Element,
        block: Sequence[int],
        global_scale: float | Tensor | None = None,
    ) -> None:
        from covey._torch import quantized

        self._format = quantized.format_of(element, block)
        self._tensors = quantized.tensors_of(data, scales, global_scale, self._format)

    @property
    def data(self) -> Tensor:
        """As stored. Like `scales`, `global_scale` and `block`, it is the same in `mT`."""
        return self._tensors[0]

    @property
    def scales(self) -> Tensor:
        return self._tensors[1]

    @property
    def global_scale(self) -> Tensor | None:
        return self._tensors[2] if len(self._tensors) > 2 else None

    @property
    def element(self) -> Element:
        return ELEMENTS[self._format[0]]

    @property
    def block(self) -> tuple[int, int]:
        return self._format[1], self._format[2]

    @property
    def is_transposed(self) -> bool:
        """Whether it stands for [..., K, N], as `mT` of the stored weights does."""
        return self._format[3] == 1

    @property
    def shape(self) -> torch.Size:
        """In weights, not in bytes."""
        import torch

        *stack, rows, columns = self.data.shape
        columns *= elements_per_byte(self.element)
        return torch.Size(stack + ([columns, rows] if self.is_transposed else [rows, columns]))

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def requires_grad(self) -> bool:
        """False, unless a tensor has been made to require a gradient since. Calls refuse that."""
        return any(tensor.requires_grad for tensor in self._tensors)

    @property
    def mT(self) -> Quantized:
        """Each matrix transposed, over the same tensors."""
        element, rows, columns, transposed = self._format
        return unchecked(self._tensors, (element, rows, columns, 1 - transposed))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """A new tensor of the weights, each computed in float32 and then rounded to `dtype`."""
        from covey._torch.dequantizing import dequantize

        return dequantize(self, dtype)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Quantized:
        """The same weights on a device. Tensors that are there already are not copied."""
        import torch

        if isinstance(device, torch.dtype):
            raise TypeError(
                f"a Quantized moves to a device, and cannot be cast; dequantize({device}) gives "
                "its weights in that dtype"
            )
        moved = [x.to(device=device, non_blocking=non_blocking) for x in self._tensors]
        return unchecked(moved, self._format)

    def __getitem__(self, index: Any) -> Quantized:
        """Some matrices of a stack, chosen as from a tensor. Rows and columns cannot be indexed."""
        from covey._torch.quantized import matrices_at

        return matrices_at(self, index if isinstance(index, tuple) else (index,))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Quantized]:
        return iter([self[at] for at in range(len(self))])

    def __deepcopy__(self, memo: dict[int, Any]) -> Quantized:
        """The copy of a module's Quantized holds the copies of that module's tensors."""
        from copy import deepcopy

        return unchecked(deepcopy(self._tensors, memo), self._format)

    def __getstate__(self) -> dict[str, Any]:
        from covey._torch.quantized import state_of

        return state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from covey._torch.quantized import from_state

        vars(self).update(vars(from_state(state)))

    def __repr__(self) -> str:
        stored = self.mT if self.is_transposed else self
        has_global = "" if self.global_scale is None else " and a global scale"
        return (
            f"<covey.Quantized {list(stored.shape)}{'.mT' if self.is_transposed else ''} of "
            f"{self.element} in blocks of {self.block}, with {self.scales.dtype} scales"
            f"{has_global}, on {self.device}>"
        )


def quantize(
    x: Tensor, element: Element, block: Sequence[int], *, scale_dtype: torch.dtype | None = None
) -> Quantized:
    """Quantise weights [..., N, K], by the largest magnitude in each block.

    A block gets the least scale with which its weights fit, and each weight its nearest element.
    A block that holds a NaN or an infinity, or is too large for any scale, gets a NaN scale.
    It takes part in torch.compile and torch.export, and can be captured in a CUDA graph.

    Args:
        x: Floating-point, with any strides. K must be even for 4-bit elements. No gradient reaches
            it.
        element, block: As for `Quantized`.
        scale_dtype: A dtype that `Quantized` takes for scales; by default float32. With
            float8_e4m3fn each matrix also gets a global scale, as in NVFP4.

    Raises:
        ValueError: A size or value is wrong.
        TypeError: A dtype or a kind of object is wrong.
    """
    from covey.ops import _quantize

    return _quantize(x, element, block, scale_dtype)


def elements_per_byte(element: Element) -> int:
    return 1 if element == "e4m3" else 2


def block_length(block_side: int, side: int) -> int:
    """The most of a matrix's side that one block covers."""
    return side if block_side == WHOLE_SIDE else min(block_side, side)


def unchecked(tensors: Sequence[Tensor], stored_as: Format) -> Quantized:
    """For parts that came out of a Quantized. Every call checks them again anyway."""
    weights = object.__new__(Quantized)
    weights._tensors, weights._format = tuple(tensors), stored_as
    return weights
