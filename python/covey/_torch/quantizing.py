"""The operator behind covey.quantize. Its options are the element, the block and the scales' dtype.

It gives a Quantized's tensors, in their order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _native
from covey._quantized import ELEMENTS, Element, Format, Quantized, elements_per_byte, unchecked
from covey._torch import is_eager, quantized
from covey._torch.inspection import check_kind, strided
from covey._torch.operator import Native, Operands, Operator, Options


class Quantize(Operator):
    compute = _native.compute_quantize

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        return _compute(operands[0], _check(operands[0], *options), options[2])

    def new_results(self, operands: Operands, options: Options) -> Any:
        return _new_tensors(operands[0], _check(operands[0], *options), options[2])

    def differentiable(
        self,
        operands: Operands,
        options: Options,
        tensors: Sequence[Any],
        eager: bool,
        share_storage: bool,
    ) -> Any:
        """The result is a constant."""
        return self.below_autograd(operands, options)


QUANTIZE = Quantize(
    "quantize", "(Tensor x, str element, int[] block, ScalarType scale_dtype) -> Tensor[]"
)


def quantize(x: Tensor, element: Element, block: Sequence[int], scale_dtype: Any) -> Quantized:
    scale_dtype = torch.float32 if scale_dtype is None else scale_dtype
    stored_as = _check(x, element, block, scale_dtype)
    x = x.detach()
    if is_eager((x,)):
        return unchecked(_compute(x, stored_as, scale_dtype), stored_as)
    return unchecked(QUANTIZE.traced((x,), (element, stored_as[1:3], scale_dtype)), stored_as)


def _check(x: Tensor, element: Element, block: Sequence[int], scale_dtype: Any) -> Format:
    check_kind(strided(x, "x"), "x", False)
    stored_as, per_byte = quantized.format_of(element, block), elements_per_byte(element)
    if scale_dtype not in quantized.SCALE_DTYPES:
        raise TypeError(
            f"scale_dtype must be torch.{quantized.SCALE_DTYPES_IN_WORDS}, not {scale_dtype!r}"
        )
    if x.ndim < 2:
        raise ValueError(f"x must be at least 2-D, [..., N, K], not {x.ndim}-D")
    if x.shape[-1] % per_byte:
        raise ValueError(
            f"x has shape {list(x.shape)}, but two {element} elements share a byte, "
            "so K must be even"
        )
    return stored_as


def _new_tensors(x: Tensor, stored_as: Format, scale_dtype: torch.dtype) -> list[Tensor]:
    shape = *x.shape[:-1], x.shape[-1] // elements_per_byte(ELEMENTS[stored_as[0]])
    tensors = [
        x.new_empty(shape, dtype=quantized.DATA_DTYPES[stored_as[0]]),
        x.new_empty(quantized.grid_of(x.shape, stored_as[1:3]), dtype=scale_dtype),
    ]
    if scale_dtype == torch.float8_e4m3fn:
        tensors.append(x.new_empty(x.shape[:-2], dtype=torch.float32))
    return tensors


def _compute(x: Tensor, stored_as: Format, scale_dtype: torch.dtype) -> list[Tensor]:
    parts = tensors = _new_tensors(x, stored_as, scale_dtype)
    if x.numel() == 0:  # A block that spans an empty side still has a scale.
        return [tensors[0], *(scales.fill_(1) for scales in tensors[1:])]
    if x.ndim > 3:
        x, *parts = (y.flatten(0, x.ndim - 3) for y in (x, *tensors))
    _native.compute_quantize(x, unchecked(parts, stored_as))
    return tensors
