"""An expert layer, its two halves, and its routing.

Training takes a node for each half, so that torch frees the projection before gate_up's gradient is
allocated. Each stage has a twin that is named with lora_, whose last operands are the adapters'
factors.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from covey import _native, _torch
from covey._quantized import WHOLE_SIDE
from covey._torch import needs_gradients, quantized, tracing
from covey._torch.autocast import lowered
from covey._torch.operator import Backward, Call, Native, Operands, Operator, Options
from covey._torch.ragged import dense_gradient

_LABELS = {
    "projected": "activation's result",
    "gate_up_a": "gate_up_lora[0]",
    "gate_up_b": "gate_up_lora[1]",
    "down_a": "down_lora[0]",
    "down_b": "down_lora[1]",
}


class _LayerOptions(NamedTuple):
    """Also the second half's."""

    activation: Any
    gating: Any
    transposed: Any
    clamp: Any
    limit: Any
    quantizes: Any


class _UpOptions(NamedTuple):
    transposed: Any
    quantizes: Any


class _Computed(tuple[Any, ...]):
    """A half's operands, where its result is already there and only needs its node."""

    result: Tensor


class _Stage(Operator):
    """The layer or a part of it. top_k_index is always the second operand."""

    def __init__(self, name: str, schema: str) -> None:
        super().__init__(name, schema, labels=_LABELS)
        self.is_first_half = "experts_up" in name
        self.compute = partial(_native.compute_experts, name)
        self.check = partial(_native.check_experts, name)


class _Forward(_Stage):
    def named(self, options: Options) -> _UpOptions | _LayerOptions:
        return _UpOptions(*options) if self.is_first_half else _LayerOptions(*options)

    def settle(self, operands: Operands, options: Options) -> Options:
        if self.is_first_half:
            return options
        activation, gating, transposed, clamp, limit, quantizes = options
        limit = None if limit is None else _torch.as_float(limit)
        return activation, gating, transposed, clamp, limit, quantizes

    def to_schema(self, operands: Operands, options: Options, out: Any) -> tuple[Any, ...]:
        operands, scales, formats = quantized.take_apart(operands)
        *others, quantizes = options
        return *operands, *others, scales, formats, quantizes or None

    def from_schema(self, arguments: tuple[Any, ...]) -> Call:
        count = len(self.labels)
        *others, scales, formats, quantizes = arguments[count:]
        operands = quantized.put_together(arguments[:count], scales, formats)
        return operands, (*others, bool(quantizes))

    def check_shapes(self, operands: Operands, options: Options, out: Any = None) -> Any:
        super().check_shapes(operands, options, out)
        named = self.named(options)
        for label, stack in zip(self.labels, operands, strict=True):
            if named.quantizes is True and label in ("gate_up", "down"):
                _check_for_activations(label, stack, named.transposed)


class Layer(_Forward):
    def __init__(self, name: str, up_factors: str, down_factors: str) -> None:
        super().__init__(
            name,
            "(Tensor hidden, Tensor top_k_index, Tensor top_k_weights, Tensor gate_up, "
            f"Tensor down, Tensor? gate_up_bias, Tensor? down_bias{up_factors}{down_factors}, "
            f"{_OPTIONS}, {_WITH_DEFAULTS}, {_QUANTIZES}) -> Tensor",
        )
        self.entry, self.verify = getattr(_native, name), partial(_native.verify_experts, name)
        self.compute_for_training = partial(_native.compute_experts, f"{name}_for_training")
        self.up = Half(
            f"{name}_up",
            "Tensor hidden, Tensor top_k_index, Tensor gate_up, "
            f"Tensor? gate_up_bias{up_factors}, bool transposed",
            "d_projected",
            quantized.SCHEMA,
        )
        self.down = Half(
            f"{name}_down",
            "Tensor projected, Tensor top_k_index, Tensor top_k_weights, Tensor down, "
            f"Tensor? down_bias{down_factors}, {_OPTIONS}",
            "d_out",
            _WITH_DEFAULTS,
        )

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        activation, gating, transposed, clamp, limit, quantizes = options
        return (
            (isinstance(activation, str) or callable(activation))
            and gating in ("concatenated", "interleaved", "none")
            and isinstance(transposed, bool)
            and isinstance(quantizes, bool)
            and (
                (clamp is None and limit is None)
                or (
                    isinstance(activation, str)
                    and isinstance(clamp, str)
                    and isinstance(limit, (int, float))
                )
            )
        )

    def autocast(self, operands: Operands, options: Options) -> Operands:
        (copies,) = lowered([[operands[0], *operands[3:]]])
        return copies[0], *operands[1:3], *copies[1:]

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        return operands[0].new_empty(operands[0].shape)

    def differentiable(
        self,
        operands: Operands,
        options: Options,
        tensors: Sequence[Any],
        eager: bool,
        share_storage: bool,
    ) -> Any:
        named = _LayerOptions(*options)
        has_name, of_up = isinstance(named.activation, str), (named.transposed, named.quantizes)
        if has_name and not needs_gradients(tensors):
            return super().differentiable(operands, options, tensors, eager, False)
        first = _of_first_half(operands)
        if has_name and eager:
            projected, out = self.compute_for_training(options, *operands)
            projected = self.up.with_node(projected, first, of_up)
            return self.down.with_node(out, _of_second_half(projected, operands), options)
        # Neither half sees whether gate_up and down agree.
        if eager:
            self.invoke(self.verify, operands, options, None, False)
        else:
            self.check_shapes(operands, options)
        if not has_name:
            return _around_function(self, operands, options)
        # A compiler may want to compute the projection again, so it gets an operator for each half.
        projected = self.up.differentiable(first, of_up, first, False, False)
        second = _of_second_half(projected, operands)
        return self.down.differentiable(second, options, second, False, False)

    def traced(self, operands: Operands, options: Options) -> Any:
        if isinstance(_LayerOptions(*options).activation, str):
            return super().traced(operands, options)
        hidden, _, _, gate_up, down = operands[:5]
        out = _around_function(self, operands, options)
        if torch.compiler.is_dynamo_compiling() and (
            guard_or_false(gate_up.shape[0] != down.shape[0]) or not tracing.fits(hidden, out)
        ):
            return self.uncompiled(operands, options, None, False)
        return out


class Half(_Forward):
    def __init__(self, name: str, arguments: str, incoming: str, with_defaults: str) -> None:
        super().__init__(name, f"({arguments}, {with_defaults}, {_QUANTIZES}) -> Tensor")
        schema = f"({arguments}, Tensor {incoming}, bool[] needs, {with_defaults}) -> Tensor[]"
        self.backward = Gradients(f"{name}_backward", schema)

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        if self.is_first_half:
            rows, stack = operands[1].numel(), operands[2]
        else:
            rows, stack = operands[1].shape[0], operands[3]
        columns = stack.shape[2 if self.named(options).transposed else 1]
        return operands[0].new_empty((rows, columns))

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        return operands.result if isinstance(operands, _Computed) else function(options, *operands)

    def with_node(self, result: Tensor, operands: Operands, options: Options) -> Any:
        """Ties a result that an eager call has computed to the half's operands."""
        computed = _Computed(operands)
        computed.result = result
        return self.differentiable(computed, options, operands, True, False)

    def remember(
        self, operands: Operands, options: Options, outputs: Any, needs: Sequence[bool], eager: bool
    ) -> tuple[Any, Operands]:
        *kept, _quantizes = options  # A backward pass takes that rounding for the identity.
        return (tuple(kept), needs), operands

    def gradients(self, record: Any, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        options, needs = record
        operands = *saved, dense_gradient(incoming[0])
        needed = iter(self.backward.run(operands, (options, [needs[0], *needs[2:]])))
        return [next(needed) if need else None for need in needs]


class Gradients(_Stage, Backward):
    """Takes a half's operands and its result's gradient; and the half's options and `needs`.

    `needs` has an entry for each of the half's floating-point operands. Just the needed come back.
    """

    operation = "expert layer"

    @property
    def required_count(self) -> int:
        """Of the half's options, those that have no default."""
        return 1 if self.is_first_half else _LayerOptions._fields.index("clamp")

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        of_half, needs = options
        written = _new_gradients(operands, needs)
        function(of_half, *operands, *written)
        return [gradient for gradient in written if gradient is not None]

    def to_schema(self, operands: Operands, options: Options, out: Any) -> tuple[Any, ...]:
        """The clamp and its limit have defaults, so they come after `needs`."""
        (*given, incoming), scales, formats = quantized.take_apart(operands)
        of_half, needs = options
        required, with_defaults = of_half[: self.required_count], of_half[self.required_count :]
        return *given, *required, incoming, needs, *with_defaults, scales, formats

    def from_schema(self, arguments: tuple[Any, ...]) -> Call:
        count = len(self.labels) - 1
        end = count + self.required_count
        incoming, needs, *with_defaults, scales, formats = arguments[end:]
        operands = quantized.put_together((*arguments[:count], incoming), scales, formats)
        return operands, ((*arguments[count:end], *with_defaults), needs)

    def new_results(self, operands: Operands, options: Options) -> Any:
        _, needs = options
        return [x for x in _new_gradients(operands, needs) if x is not None]


class Route(Operator):
    """The option is the number of experts."""

    entry, compute, check = _native.route, _native.compute_route, _native.check_route

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        return isinstance(options[0], int)

    def new_results(self, operands: Operands, options: Options) -> Any:
        self.check_shapes(operands, options)
        (index,), (experts,) = operands, options
        lengths = experts, index.numel(), index.numel()
        return tuple(index.new_empty(length, dtype=torch.int32) for length in lengths)

    def check_shapes(self, operands: Operands, options: Options, out: Any = None) -> Any:
        return super().check_shapes(operands, (_torch.example_of(options[0]),))

    def refuse_tangents(self, operands: Operands) -> None:
        """Integers have none."""


_OPTIONS = "str activation, str gating, bool transposed"
_QUANTIZES = "bool? quantize_activations=None"
_WITH_DEFAULTS = f"str? clamp=None, Scalar? limit=None, {quantized.SCHEMA}"
Layer("experts", "", "")
Layer("lora_experts", ", Tensor? gate_up_a, Tensor? gate_up_b", ", Tensor? down_a, Tensor? down_b")
ROUTE = Route(
    "route", "(Tensor top_k_index, SymInt experts) -> (Tensor offsets, Tensor order, Tensor rows)"
)


def _check_for_activations(name: str, stack: Any, transposed: bool) -> None:
    """The library checks this too, but not for tracers."""
    if isinstance(stack, Tensor) or stack.element != "e4m3":
        fault = f"{name} must be e4m3, in a covey.Quantized"
    elif stack.global_scale is not None:
        fault = f"{name} must have no global scale"
    else:
        block = stack.block[0 if stack.is_transposed != transposed else 1]
        k = stack.shape[-2 if transposed else -1]
        if block == WHOLE_SIDE or block % 32 == 0 or block >= k:
            return
        fault = (
            f"a block of {name} must span all {k} of its inputs or a multiple of 32, not {block}"
        )
    raise ValueError(f"quantize_activations is set, so {fault}")


def _new_gradients(operands: Operands, needs: Sequence[bool]) -> list[Any]:
    """For each floating-point input, None or a tensor in its layout, which torch need not copy."""
    inputs = operands[0], *operands[2:-1]
    return [torch.empty_like(x) if need else None for x, need in zip(inputs, needs, strict=True)]


def _of_first_half(operands: Operands) -> Operands:
    hidden, index, _, gate_up, _, bias, _, *factors = operands
    return hidden, index, gate_up, bias, *factors[:2]


def _of_second_half(projected: Any, operands: Operands) -> Operands:
    _, index, weights, _, down, _, bias, *factors = operands
    return projected, index, weights, down, bias, *factors[2:]


def _around_function(layer: Layer, operands: Operands, options: Options) -> Any:
    """The layer, where its activation is a function of the caller's."""
    hidden, down = operands[0], operands[4]
    activation, _, transposed, _, _, quantizes = options
    # Nothing here keeps the projection: the function may have no more use for it.
    activated = activation(_projection(layer.up, _of_first_half(operands), (transposed, quantizes)))
    if not isinstance(activated, Tensor):
        raise TypeError(f"activation must return a torch.Tensor, not {type(activated).__name__}")
    if torch.compiler.is_dynamo_compiling() or _torch.is_autocasting():
        activated = lowered([[activated]])[0][0]
    # Plain weights have hidden's dtype, so the second half refuses this by itself.
    if activated.dtype != hidden.dtype and not isinstance(down, Tensor):
        raise TypeError(
            f"activation's result has dtype {activated.dtype}, but hidden has {hidden.dtype}"
        )
    second = _of_second_half(activated, operands)
    return layer.down.run(second, ("identity", "none", transposed, None, None, quantizes))


def _projection(up: Half, operands: Operands, options: Options) -> Any:
    """What a function of the caller's gets.

    A skipped choice's row adds 0 times the function's slopes there to its parameters' gradients.
    On zeros those slopes may not be finite, so in grad mode the first live row stands in.
    """
    _, index, gate_up, *_ = operands
    projected = up.run(operands, options)
    if not torch.is_grad_enabled():
        return projected
    rows, columns = (torch.arange(side, device=projected.device) for side in projected.shape)
    is_live = (rows < ((index >= 0) & (index < gate_up.shape[0])).sum())[:, None]
    # With no live row at all: positive numbers that differ, which suit roots and norms.
    filler = (columns % 7 + 1).to(projected.dtype) / 8
    stand_in = torch.where(is_live[:1], projected[:1].detach(), filler)
    return torch.where(is_live, projected, stand_in)
