"""LoRA with an adapter for each token, and its backward pass.

The operator's last operand, `base`, is what `out` held, if torch must see a call that adds to it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covey import _native, _torch
from covey._torch import needs_gradients, tracing
from covey._torch.autocast import lowered
from covey._torch.operator import Backward, Native, Operands, Operator, Options
from covey._torch.ragged import dense_gradient

_INPUTS = "Tensor x, Tensor index, Tensor a, Tensor b"


class Lora(Operator):
    """The option is the scale."""

    entry, compute, check = _native.lora, _native.compute_lora, _native.check_lora

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        return function(options, *operands, out)

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        return isinstance(options[0], (int, float))

    def autocast(self, operands: Operands, options: Options) -> Operands:
        x, index, a, b, base = operands
        # What is added to keeps its dtype, so only a base that autocast has made calls for a cast.
        if base is not None and base.dtype not in _torch.WIDENING_DTYPES:
            return operands
        ((x, a, b),) = lowered([[x, a, b]])
        return x, index, a, b, base

    def settle(self, operands: Operands, options: Options) -> Options:
        return (_torch.as_float(options[0]),)

    def to_schema(self, operands: Operands, options: Options, out: Any) -> tuple[Any, ...]:
        return *operands[:4], operands[4] if out is None else out, *options

    def dispatch(
        self, operands: Operands, options: Options, out: Any = None, share_storage: bool = False
    ) -> Any:
        """Unlike the other operations, this one takes `out` under autograd and autocast."""
        with_base = *operands[:4], out
        if out is None or not all(isinstance(x, Tensor) for x in with_base):
            return super().dispatch(operands, options, out)
        if needs_gradients(with_base):
            written = tracing.copy(out, super().dispatch(with_base, options))
            return self.uncompiled(operands, options, out, False) if written is None else written
        return super().dispatch((*self.autocast(with_base, options)[:4], None), options, out)

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        x, _, _, b, _ = operands
        return x.new_empty((x.shape[0], b.shape[1]))

    def remember(
        self, operands: Operands, options: Options, outputs: Any, needs: Sequence[bool], eager: bool
    ) -> tuple[Any, Operands]:
        return (options[0], needs), operands[:4]

    def gradients(self, record: Any, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        scale, (x_needs, _, a_needs, b_needs, base_needs) = record
        d_out, needs = dense_gradient(incoming[0]), [x_needs, a_needs, b_needs]
        needed = iter(GRADIENTS.run((*saved, d_out), (scale, needs)) if any(needs) else ())
        d_x, d_a, d_b = (next(needed) if need else None for need in needs)
        return d_x, None, d_a, d_b, d_out if base_needs else None


class Gradients(Backward):
    """The options are the scale and `needs`, for x, a and b. Just the needed come back."""

    operation = "LoRA"
    compute = _native.compute_lora_backward

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        written = _new_gradients(operands, options[1])
        function(options[:1], *operands, *written)
        return [gradient for gradient in written if gradient is not None]

    def new_results(self, operands: Operands, options: Options) -> Any:
        return [x for x in _new_gradients(operands, options[1]) if x is not None]


Lora("lora", f"({_INPUTS}, Tensor? base, Scalar scale) -> Tensor", labels={"base": "out"})
GRADIENTS = Gradients(
    "lora_backward", f"({_INPUTS}, Tensor d_out, Scalar scale, bool[] needs) -> Tensor[]"
)


def _new_gradients(operands: Operands, needs: Sequence[bool]) -> list[Any]:
    """For x, a and b, None or a tensor in its layout, which torch need not copy."""
    inputs = operands[0], *operands[2:4]
    return [torch.empty_like(x) if need else None for x, need in zip(inputs, needs, strict=True)]
