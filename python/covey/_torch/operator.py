"""What every operation does when autograd, autocast, a tracer, a mode or a subclass has a say.

A call is two tuples, its operands and its options, in the form that its public function makes.
The operands are tensors, or lists with a member for each problem and then the tensors that all
problems share. An absent operand is None, and a Quantized counts as one tensor until it meets a
schema. torch.compile traces `Operator.dispatch` and what it calls, so keep those plain.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from covey import _torch
from covey._quantized import Quantized
from covey._torch import batching, flops, inspection, is_eager, needs_gradients, quantized, tracing

Operands = Sequence[Any]
Options = tuple[Any, ...]
Call = tuple[Operands, Options]
Native = Callable[..., Any]

OPERATORS: dict[str, "Operator"] = {}
_DISTRIBUTED = "grouped_mm", "experts", "lora_experts"  # They take DTensors.
_QUANTIZED = {Quantized}  # A set finds it among many types sooner than `in` does.


class Operator:
    """The torch operator covey::`name`. A subclass says what is particular to its operation.

    The schema's tensors are the operands. Of the extension's functions, `entry` is the one that the
    public function tries first, `compute` runs unseen by torch, and `check` takes descriptions.
    """

    entry: Native
    compute: Native
    check: Native
    layout_tag = torch.Tag.flexible_layout  # Whether a compiler may give operands other strides.
    masks: tuple[str, ...] = ()  # The operands that may hold booleans.

    def __init__(self, name: str, schema: str, labels: dict[str, str] | None = None) -> None:
        """`labels` has the operands that errors name otherwise than the schema does."""
        arguments, results = schema.split("->")
        operands = arguments.replace(quantized.SCHEMA, "")
        found = re.findall(r"Tensor(?:\(\w!\))?(\??)(\[\])? (\w+)", operands)
        self.name, self.takes_quantized = name, operands != arguments
        self.argument_count = arguments.count(",") + 1
        self.operand_names = tuple(name for _, _, name in found)
        self.labels = tuple((labels or {}).get(name, name) for name in self.operand_names)
        self.optional = tuple(bool(mark) for mark, _, _ in found)
        self.list_count = sum(bool(brackets) for _, brackets, _ in found)
        self.takes_lists, self.gives_lists = self.list_count > 0, "[]" in results
        self.result_count = results.count("Tensor")

        # A class gives its node a name in profiles and errors. Function.apply would first look at
        # each argument for torch.func's wrappers, in Python; those go to the second class.
        title = name.title().replace("_", "")
        node: Any = type(title, (_Node, torch.autograd.Function), {})
        self.apply_node = super(torch.autograd.Function, node).apply  # type: ignore[misc]
        self.transformed_node: Any = type(title, (_Node, _SingleLevelFunction), {})

        qualified = f"covey::{name}"
        torch.library.define(qualified, schema, tags=(self.layout_tag, torch.Tag.pt2_compliant_tag))
        torch.library.impl(qualified, "default", self._kernel)
        # torch.library.register_autograd would not see the tensors of a list that holds a None.
        torch.library.impl(qualified, "Autograd", self._autograd_kernel)
        torch.library.register_fake(qualified, self._fake_kernel)
        self.overload = getattr(torch.ops.covey, name).default
        torch.library.register_vmap(qualified, partial(batching.run_batched, self.overload))
        flops.register(self.overload.overloadpacket, self._by_name)
        OPERATORS[name] = self

    # What an operation may declare.

    def invoke(
        self, function: Native, operands: Operands, options: Options, out: Any, share_storage: bool
    ) -> Any:
        """Call one of the extension's functions, with the arguments in its order."""
        return function(options, *operands)

    def suits(self, operands: Operands, options: Options, out: Any) -> bool:
        """Whether the options are of the kinds that the schema names. `check` does the rest."""
        return True

    def autocast(self, operands: Operands, options: Options) -> Operands:
        return operands

    def seeded(self, operands: Operands, options: Options) -> Operands:
        """The operands with whatever the call draws from torch's generator."""
        return operands

    def settle(self, operands: Operands, options: Options) -> Options:
        """The options as a graph keeps them: plain or traced numbers, in no list of the caller."""
        return options

    def to_schema(self, operands: Operands, options: Options, out: Any) -> tuple[Any, ...]:
        """The torch operator's arguments. Its result will be copied to `out`, if that is given."""
        return *operands, *options

    def from_schema(self, arguments: tuple[Any, ...]) -> Call:
        return arguments[: len(self.labels)], arguments[len(self.labels) :]

    def new_results(self, operands: Operands, options: Options) -> Any:
        """Check a call on fake tensors, and make its empty results."""
        raise NotImplementedError

    def remember(
        self,
        operands: Operands,
        options: Options,
        outputs: Any,
        needs: Sequence[bool],
        eager: bool,
    ) -> tuple[Any, Sequence[Tensor | None]]:
        """A record and the tensors that `gradients` will get. `needs` follows `tensors_of`."""
        return None, ()

    def gradients(self, record: Any, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        """A gradient or None for each tensor, in the order of `tensors_of`."""
        raise NotImplementedError

    def constant(self, outputs: Sequence[Tensor], needs: Sequence[bool], count: int) -> Any:
        """Of a call on lists, the outputs of the problems in which nothing needs a gradient."""
        listed = len(needs) - (len(self.labels) - self.list_count)
        if all(needs[count : 2 * count]) or any(needs[listed:]):
            return []
        return [x for i in range(count) if not any(needs[i::count]) for x in outputs[i::count]]

    # What all operations share.

    def dispatch(
        self, operands: Operands, options: Options, out: Any = None, share_storage: bool = False
    ) -> Any:
        """Take over a public call.

        Except under torch.compile, `entry` has checked the options and the lists' lengths, but not
        yet the tensors.
        """
        compiling = torch.compiler.is_dynamo_compiling()
        if compiling and not (
            isinstance(share_storage, bool)
            and self._are_tensors(operands, out)
            and self.suits(operands, options, out)
        ):
            return self.uncompiled(operands, options, out, share_storage)
        if self.takes_lists and len(operands[0]) == 0:
            return [] if self.result_count == 1 else ([], [])
        if out is None and (compiling or _torch.is_autocasting()):
            operands = self.autocast(operands, options)
        tensors = operands = self.seeded(operands, options)
        if self.takes_lists:
            lists = [None if x is None else list(x) for x in operands[: self.list_count]]
            operands = *lists, *operands[self.list_count :]
            tensors = self.tensors_of(operands)

        if out is None:
            if is_eager(tensors):
                return self.differentiable(operands, options, tensors, True, share_storage)
        elif is_eager([*tensors, *out] if self.takes_lists else [*tensors, out]):
            self._refuse_gradients(operands, out)
            return self.invoke(self.compute, operands, options, out, share_storage)

        if not compiling:
            # torch.compile may have traced the public function past `entry`, and given up on this
            # one after an error or too many graphs, even another operation's.
            results = self.invoke(self.entry, operands, options, out, share_storage)
            if results is not None:
                return results
        settled = self.settle(operands, options)
        if not compiling:
            _torch.refuse_jit_trace()
            self.check_shapes(operands, settled, out)
            flops.join_counters()
        if self.name in _DISTRIBUTED and any(map(inspection.is_dtensor, (*tensors, out))):
            from covey._torch import distributed  # It loads torch's compiler.

            return distributed.run(self, operands, settled, out)
        if out is None:  # Compilers plan memory for outputs that are separate, so none are shared.
            return self.traced(operands, settled)

        # No operator writes in place: Inductor would drop the clone in `out = [a.clone()]`, and
        # have it overwrite its own input.
        self._refuse_gradients(operands, out)
        results = self.overload(*self.to_schema(operands, settled, out))
        first = results if self.result_count == 1 else results[0]
        written = tracing.copy_all(out, first) if self.takes_lists else tracing.copy(out, first)
        if written is None:
            return self.uncompiled(operands, options, out, share_storage)
        return written if self.result_count == 1 else (written, *results[1:])

    def tensors_of(self, operands: Operands) -> Sequence[Any]:
        """The members of the lists that are there, and then each other operand."""
        if not self.takes_lists:
            return operands
        return [*flatten(operands[: self.list_count]), *operands[self.list_count :]]

    def uncompiled(self, *call: Any) -> Any:
        """Break the graph, so that arrays are computed, and mistakes named, as in an eager call."""
        return torch.compiler.disable(_start_again)(self, *call)  # type: ignore[no-untyped-call]

    def run(self, operands: Operands, options: Options) -> Any:
        """The operation below autocast, for a formula that torch may differentiate and trace."""
        tensors = self.tensors_of(operands)
        if is_eager(tensors):
            return self.differentiable(operands, options, tensors, True, False)
        flops.join_counters()
        return self.traced(operands, options)

    def traced(self, operands: Operands, options: Options) -> Any:
        return self.overload(*self.to_schema(operands, options, None))

    def differentiable(
        self,
        operands: Operands,
        options: Options,
        tensors: Sequence[Any],
        eager: bool,
        share_storage: bool,
    ) -> Any:
        """The results, with one node in torch's graph if a tensor needs a gradient."""
        if not needs_gradients(tensors):
            if eager:
                return self.invoke(self.compute, operands, options, None, share_storage)
            return self.below_autograd(operands, options)
        call = self, operands, self.settle(operands, options) if eager else options
        if eager or not _torch.is_transforming():
            outputs = self.apply_node((call, eager, share_storage), *tensors)
        else:
            # Inside an operator, torch.func shows one transform at a time.
            with enable_single_level_autograd_function():
                outputs = self.transformed_node.apply((call, eager, share_storage), *tensors)
        if not self.gives_lists:
            return outputs
        if self.result_count == 1:
            return list(outputs)
        return tuple(split(list(outputs), self.result_count, len(operands[0])))

    def below_autograd(self, operands: Operands, options: Options) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*self.to_schema(operands, options, None))

    def check_shapes(self, operands: Operands, options: Options, out: Any = None) -> Any:
        """Refuse what an eager call would before it looks at addresses. Products give a dtype."""
        tracing.check_kinds(self._named(operands, out), self.masks)
        labelled = zip(self.labels, operands, strict=True)
        described = [tracing.describe(label, operand) for label, operand in labelled]
        return self.invoke(self.check, described, options, tracing.describe("out", out), False)

    def _named(self, operands: Operands, out: Any) -> list[tuple[str, Any]]:
        """Only what is optional is left out: a None elsewhere is a mistake to be named."""
        named: list[tuple[str, Any]] = []
        for at, operand in enumerate(operands):
            named += _members(self.labels[at], operand, at < self.list_count, self.optional[at])
        return named if out is None else named + _members("out", out, self.takes_lists, False)

    def _are_tensors(self, operands: Operands, out: Any) -> bool:
        if self.takes_lists:
            for at, members in enumerate((*operands[: self.list_count], out)):
                if members is None and (at == self.list_count or self.optional[at]):
                    continue
                if not isinstance(members, _torch.LIST_TYPES) or len(members) != len(operands[0]):
                    return False
        named = self._named(operands, out)
        return all(
            not inspection.is_causal_bias(x)
            if isinstance(x, Tensor)
            else quantized.is_taken_as(x, name)
            for name, x in named
        )

    def _refuse_gradients(self, operands: Operands, out: Any) -> None:
        if not torch.is_grad_enabled():
            return
        for label, tensor in self._named(operands, out):
            if tensor is not None and tensor.requires_grad:
                raise RuntimeError(
                    f"{label} requires a gradient, but a call with out= cannot be differentiated; "
                    "leave out= out, or call under torch.no_grad()"
                )

    def _call_of(self, arguments: tuple[Any, ...]) -> Call:
        """torch leaves out the last arguments where they have their default, which is None."""
        return self.from_schema(arguments + (None,) * (self.argument_count - len(arguments)))

    def _by_name(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """The operands, with each Quantized put together, and then the other arguments."""
        named = dict(zip(self.operand_names, self._call_of(arguments)[0], strict=True))
        for argument, value in zip(self.overload._schema.arguments, arguments, strict=False):
            named.setdefault(argument.name, value)
        return named

    def _kernel(self, *arguments: Any) -> Any:
        operands, options = self._call_of(arguments)
        return self.invoke(self.compute, operands, options, None, False)

    def _fake_kernel(self, *arguments: Any) -> Any:
        return self.new_results(*self._call_of(arguments))

    def _autograd_kernel(self, *arguments: Any) -> Any:
        operands, options = self._call_of(arguments)
        self.refuse_tangents(operands)
        return self.differentiable(operands, options, self.tensors_of(operands), False, False)

    def refuse_tangents(self, operands: Operands) -> None:
        """Traced programs skip `dispatch`, and torch would take a missing tangent for zero."""
        _torch.refuse_jit_trace()
        if forward_ad._current_level >= 0:
            for label, operand in self._named(operands, None):
                for tensor in _torch.parts_of([operand]):
                    inspection.refuse_tangent(tensor, label)

    def refuse_quantized_gradients(self, operands: Operands) -> None:
        for label, operand in self._named(operands, None):
            if type(operand) is Quantized:
                quantized.refuse_gradients(operand, label)


class Backward(Operator):
    """An operator that computes gradients, and cannot be differentiated in turn."""

    operation: str  # As the error names it.

    def gradients(self, record: Any, saved: Sequence[Any], incoming: Sequence[Any]) -> Any:
        raise NotImplementedError(f"covey's {self.operation} has no second derivative")

    def constant(self, outputs: Sequence[Tensor], needs: Sequence[bool], count: int) -> Any:
        return []


class _Node:
    @staticmethod
    def forward(ctx: Any, how: Any, *tensors: Any) -> Any:
        (operator, operands, options), eager, share_storage = how
        has_quantized = operator.takes_quantized and not _QUANTIZED.isdisjoint(map(type, tensors))
        if has_quantized:
            operator.refuse_quantized_gradients(operands)
        if eager:
            outputs = operator.invoke(operator.compute, operands, options, None, share_storage)
        elif _torch.is_transforming():
            # A node switches gradients off, but the transforms around this one need their own.
            with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
                outputs = operator.below_autograd(operands, options)
        else:
            outputs = operator.below_autograd(operands, options)
        needs = ctx.needs_input_grad[1:]
        if operator.gives_lists:
            outputs = tuple(outputs if operator.result_count == 1 else flatten(outputs))
        if type(outputs) is tuple:
            ctx.set_materialize_grads(False)
        if operator.takes_lists and not all(needs[: len(operands[0])]):
            ctx.mark_non_differentiable(*operator.constant(outputs, needs, len(operands[0])))
        ctx.operator, ctx.eager = operator, eager
        ctx.record, saved = operator.remember(operands, options, outputs, needs, eager)
        ctx.formats = None
        if has_quantized:
            plain, scales, formats = quantized.take_apart(saved)
            ctx.formats, ctx.plain_count, saved = formats, len(plain), [*plain, *(scales or ())]
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not ctx.eager:
            saved = [_without_dead_wrappers(x) for x in saved]
        if ctx.formats:
            count = ctx.plain_count
            saved = quantized.put_together(saved[:count], saved[count:], ctx.formats)
        return None, *ctx.operator.gradients(ctx.record, saved, incoming)


def _without_dead_wrappers(tensor: Any) -> Any:
    """torch.func.vjp's backward pass runs after its transform has ended."""
    while tensor is not None and torch._C._functorch.is_dead_tensor_wrapper(tensor):  # type: ignore[attr-defined]
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def _members(label: str, operand: Any, is_list: bool, optional: bool) -> list[tuple[str, Any]]:
    if not is_list:
        return [] if optional and operand is None else [(label, operand)]
    members = enumerate(() if operand is None else operand)
    return [(f"{label}[{i}]", x) for i, x in members if x is not None or not optional]


def _start_again(operator: Operator, *call: Any) -> Any:
    results = operator.invoke(operator.entry, *call)
    return operator.dispatch(*call) if results is None else results


def flatten(lists: Sequence[Any]) -> list[Any]:
    members: list[Any] = []
    for each in lists:
        if each is not None:
            members += each
    return members


def split(members: Sequence[Any], parts: int, count: int) -> list[Sequence[Any]]:
    """Each part has `count` members, but the last, which has all that are left."""
    runs = [members[i * count : (i + 1) * count] for i in range(parts - 1)]
    return [*runs, members[(parts - 1) * count :]]


def dense(gradient: Any) -> Any:
    """An embedding's gradient may be sparse."""
    return gradient.to_dense() if isinstance(gradient, Tensor) and gradient.is_sparse else gradient
