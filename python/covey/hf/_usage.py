"""Reads a model's code, to learn whether it would call covey and which masks it can take."""

import contextlib
import functools
import inspect
import warnings
from typing import Any, Literal

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface
from transformers.modeling_utils import AttentionInterface

WARNED: set[tuple[type, str]] = set()


def warn_if_unused(model: nn.Module, part: Literal["attn", "experts"], asked: bool = False) -> None:
    def chooses(module: nn.Module, default: str | None) -> bool:
        return (
            getattr(getattr(module, "config", None), f"_{part}_implementation", default) == "covey"
        )

    modules = list(model.modules())
    if not (asked or any(chooses(m, None) for m in modules if isinstance(m, PreTrainedModel))):
        return
    interface = AttentionInterface if part == "attn" else ExpertsInterface
    layers = [module for module in modules if _uses(type(module), interface)]  # type: ignore[arg-type]
    if any(chooses(layer, "covey") for layer in layers) or (type(model), part) in WARNED:
        return
    WARNED.add((type(model), part))
    if layers:
        reason = "the name has not reached its layers; give it when the model is built or loaded"
    else:
        kind = "attention" if part == "attn" else "experts"
        reason = f"none of its layers uses transformers' {kind} interface"
    warnings.warn(
        f'{type(model).__name__} takes {part}_implementation="covey" but will never call covey: '
        + reason,
        stacklevel=4,
    )


def mask_form_of(model: PreTrainedModel) -> str | None:
    """The implementation whose masks the model needs, if covey's will not do."""
    kinds: list[Any] = [type(module) for module in model.modules()]
    for module, kind in zip(model.modules(), kinds, strict=True):
        # A few layers take any mask for booleans, so that their own eager code is wrong.
        if kind.__name__.endswith("Attention") and getattr(module, "config", None) is model.config:
            code = getattr(inspect.unwrap(kind.forward), "__code__", None)
            if code and "logical_not" in code.co_names and model._supports_sdpa:
                return "sdpa"
    return None if any(_uses(kind, AttentionInterface) for kind in kinds) else "eager"


@functools.cache
def _uses(kind: type, interface: type) -> bool:
    """Whether a method of the class, or a function that one names, refers to such a registry."""
    own = [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]
    pending: list[Any] = [member for base in own for member in vars(base).values()]
    seen = set()
    while pending:
        value = pending.pop()
        if value is interface or issubclass(type(value), interface):
            return True
        if inspect.isfunction(value) and value not in seen:
            seen.add(value)
            pending += _referred_to_by(value)
    return False


def _referred_to_by(function: Any) -> list[Any]:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    # Only helpers from the same file: a library's functions lead everywhere.
    found = [x for x in named if not inspect.isfunction(x) or x.__globals__ is function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is empty.
            found.append(cell.cell_contents)
    return found
