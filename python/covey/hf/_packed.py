"""Modules that hold a checkpoint's quantised weights, and run them."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

import covey
from covey._quantized import Element
from covey._torch.quantized import INTEGERS_BY_SIZE
from covey.hf._schemes import Method, Scheme


class Pieces(NamedTuple):
    """The checkpoint's tensors that one parameter joins, by expert and then by part."""

    names: tuple[str, ...]
    endings: tuple[str, ...]  # The part of each name that stays the same if the module moves.
    shape: tuple[int, ...]
    dtype: torch.dtype


class Layout(NamedTuple):
    """A matrix, or a stack of them. Gate and up are two parts if they were quantised apart."""

    element: Element
    block: tuple[int, int]
    parts: int
    pieces: dict[str, Pieces]  # By the parameter's name.
    ending: str  # The end of the plain weight's name, for which the pieces' endings stand.
    read_by: tuple[Method, list[Scheme]]  # What the quantization_config said.
    takes_fp8_activations: bool  # It asks for them, and Hopper's fast kernels take these weights.


def _refuse_assignment(name: str) -> NoReturn:
    raise NotImplementedError(
        f"these weights are packed for covey, so `{name}` cannot be assigned; replace the whole "
        "layer with an nn.Linear, or the whole stack of experts with an nn.Parameter"
    )


class Frozen(Tensor):
    """Answers a request for its gradient with a warning, so that a model's other tensors train."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        if requires_grad:
            warnings.warn(
                "weights that are packed for covey stay frozen and get no gradient; to train a "
                "layer, replace it with an nn.Linear, or a stack of experts with an nn.Parameter",
                stacklevel=2,
            )
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)


class FrozenParameter(Frozen, nn.Parameter):
    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "FrozenParameter":
        return Tensor._make_subclass(cls, data.detach())


class PackedWeights(nn.Module):
    """Frozen parameters with a checkpoint's bytes. A call gives them as a `covey.Quantized`.

    Nothing is derived from them in advance, so nothing goes stale when they are moved or loaded.
    """

    _is_hf_initialized = True  # Models initialise this as though it were the tensor it replaces.
    codes: Tensor  # Not `data`, which is a plain stack's values.
    scales: Tensor
    global_divisor: Tensor | None

    def __init__(self, layout: Layout, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.layout = layout
        self.register_parameter("global_divisor", None)
        for name, tensor in tensors.items():
            self.register_parameter(name, FrozenParameter(tensor))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._freeze()

    def _freeze(self) -> None:
        """Loading, moving and unpickling may each leave ordinary parameters."""
        for name, parameter in self._parameters.items():
            if type(parameter) is nn.Parameter:
                self._parameters[name] = frozen = FrozenParameter(parameter)
                vars(frozen).update(vars(parameter))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._freeze()

    def __setattr__(self, name: str, value: Any) -> None:
        """Code that was written for a plain stack takes this module for a tensor."""
        if name == "data":
            _refuse_assignment(name)
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def forward(self) -> covey.Quantized:
        (rows, columns), parts = self.layout.block, self.layout.parts
        codes, scales = self.codes.detach(), self.scales.detach()  # Plain tensors are read faster.
        height = codes.shape[-2] // parts
        if parts > 1 and height % rows:
            # Each part ends in a partial block, so smaller blocks must describe the whole.
            fewer = math.gcd(height, rows)
            by_part = torch.unflatten(scales, -2, (parts, -1, 1))
            by_part = by_part.expand(*by_part.shape[:-2], rows // fewer, -1).flatten(-3, -2)
            scales, rows = by_part[..., : height // fewer, :].flatten(-3, -2), fewer
        divisor = self.global_divisor
        factor = None if divisor is None else divisor.reciprocal()
        return covey.Quantized(codes, scales, self.layout.element, (rows, columns), factor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A model's casts pass integers over, and its moves do not."""

        def move(tensor: Tensor) -> Tensor:
            bits = tensor.view(INTEGERS_BY_SIZE[tensor.itemsize])
            moved = fn(bits)
            if moved.dtype != bits.dtype:
                raise TypeError(f"covey's packed weights cannot be cast to {moved.dtype}")
            return moved.view(tensor.dtype)

        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        self._freeze()
        return self

    def extra_repr(self) -> str:
        return f"{self.layout.element}, block={self.layout.block}"


def packed_modules(model: nn.Module) -> Iterator[tuple[str, PackedWeights]]:
    """One that is in several places comes once for each, as in a state_dict."""
    modules = model.named_modules(remove_duplicate=False)
    return ((name, x) for name, x in modules if isinstance(x, PackedWeights))


class AbsentWeight(Frozen):
    """Has a weight's shape, dtype and device. Code that wants its values must not get the codes."""

    _is_hf_initialized = True

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise NotImplementedError(
            f"this layer's weights are packed for covey, so its `weight` cannot take {operator}; "
            "`packed().dequantize(dtype)` gives their values"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            _refuse_assignment("weight.data")
        super().__setattr__(name, value)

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
        shape, device = (self.out_features, self.in_features), self.packed.codes.device
        return AbsentWeight._make_wrapper_subclass(
            AbsentWeight, shape, dtype=self._dtype, device=device
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            _refuse_assignment(name)
        super().__setattr__(name, value)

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
