"""The attributes that an experts module may carry. Any other could change the answer.

covey runs the module's own gate, norm and outer `forward` as they are, so whatever those functions
mention is applied.
"""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from transformers.integrations import moe
from transformers.integrations.moe import use_experts_implementation

from covey.hf._refusals import HARMLESS, refuse_unknown

APPLIED = """
    act_fn down_proj down_proj_bias gate_up_proj gate_up_proj_bias has_bias has_gate
    has_post_expert_norm is_concatenated is_transposed num_experts up_proj up_proj_bias
"""
DESCRIPTIVE = "config hidden_dim hidden_size intermediate_dim intermediate_size layer_idx"
FOR_OWN_GATES = "limit limit_after_act"
FROM_TORCH = "forward parametrizations training"  # Wrappers put a `forward` on the instance.
KNOWN = frozenset(f"{APPLIED} {DESCRIPTIVE} {FOR_OWN_GATES} {FROM_TORCH}".split())

# The decorator leaves its options on the module. A later release's may be on by default.
DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in KNOWN
}


def check_flags(module: Any) -> None:
    mentioned = _names_in_own_code(module)
    for name, value in _attributes(module):
        if name in DEFAULTS:
            unknown = value != DEFAULTS[name]
        else:
            unknown = value is not None and value is not False and name not in mentioned
        if unknown and name not in HARMLESS:
            refuse_unknown(name, f"an attribute of {type(module).__name__}")


def _attributes(module: Any) -> list[tuple[str, Any]]:
    """Its public data and its classes' data, less the known ones."""
    names = [
        *_data_of_class(type(module)),
        *module._parameters,
        *module._buffers,
        *module._modules,
    ]
    if torch.compiler.is_dynamo_compiling():  # torch 2.11 can ask for a name, but not list them.
        names += [name for name in _names_in_constructors(type(module)) if name in module.__dict__]
    else:
        names += module.__dict__
    return [(name, getattr(module, name)) for name in names if name[0] != "_" and name not in KNOWN]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _data_of_class(kind: type) -> tuple[str, ...]:
    own = (base for base in kind.__mro__ if base not in (nn.Module, object))
    members = (member for base in own for member in vars(base).items())
    return tuple(name for name, value in members if not hasattr(value, "__get__"))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_in_constructors(kind: type) -> tuple[str, ...]:
    constructors = [inspect.unwrap(vars(base).get("__init__", object)) for base in kind.__mro__]
    codes = [each.__code__ for each in constructors if inspect.isfunction(each)]
    return *DEFAULTS, *(name for code in codes for name in code.co_names)


def _names_in_own_code(module: Any) -> tuple[str, ...]:
    kind, has_norm = type(module), bool(getattr(module, "has_post_expert_norm", False))
    names: tuple[str, ...] = _names_in_methods(kind, has_norm)
    if "_apply_gate" in module.__dict__:
        gate = module._apply_gate
        gate = gate.__func__ if isinstance(gate, MethodType) else gate
        if isinstance(gate, FunctionType):
            names += _names_in_function(kind, gate)
    return names


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_in_methods(kind: type, has_norm: bool) -> tuple[str, ...]:
    names = ["_apply_gate", "forward"]
    if has_norm:
        has_method = hasattr(kind, "_apply_post_expert_norm")
        names.append("_apply_post_expert_norm" if has_method else "post_expert_norm")
    return _reached_from(kind, names)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _names_in_function(kind: type, function: FunctionType) -> tuple[str, ...]:
    return _reached_from(kind, list(_names_in(inspect.unwrap(function).__code__)))


def _reached_from(kind: type, pending: list[str]) -> tuple[str, ...]:
    """These names, and those in the methods and properties that they lead to."""
    found = set()
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += [each for code in _definitions(kind, name) for each in _names_in(code)]
    return tuple(found)


def _definitions(kind: type, name: str) -> Iterator[CodeType]:
    """A method's code in each class, since it may call `super()`, down to what covey replaces."""
    for base in kind.__mro__[: kind.__mro__.index(torch.nn.Module)]:
        member = vars(base).get(name)
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            function = inspect.unwrap(function, stop=_is_from_the_decorator)
            if _is_from_the_decorator(function):
                return
            yield function.__code__


def has_the_decorators_forward(kind: type[nn.Module]) -> bool:
    """Then all of a call's arguments reach the chosen implementation."""
    return _is_from_the_decorator(kind.forward)


def _is_from_the_decorator(function: Any) -> bool:
    return getattr(function, "__globals__", None) is vars(moe)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # As in getattr(self, "limit", None).
            yield constant
