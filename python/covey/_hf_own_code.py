"""The names that an experts module's own gate, norm and outer `forward` may read.

covey runs those functions as they are, so whatever they mention is applied.
"""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from transformers.integrations import moe


def names_in_own_code(module: Any) -> tuple[str, ...]:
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


def _is_from_the_decorator(function: Any) -> bool:
    return getattr(function, "__globals__", None) is vars(moe)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):  # As in getattr(self, "limit", None).
            yield constant
