"""What a transformers experts module does between its two products."""

from functools import partial
from typing import Any

from torch import nn
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

# Looked up by exact type, since a subclass may compute anything.
NAMES: dict[type, str] = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.NewGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.LinearActivation: "identity",
}


def activation_of(module: Any) -> Any:
    """covey's name for it where that is certain, else the module's own function."""
    if not module.has_gate:
        return _name_of(module.act_fn) or module.act_fn
    if has_own_gate(module):
        return module._apply_gate
    if not module.is_concatenated:
        raise NotImplementedError(
            f"covey cannot tell {type(module).__name__}'s layout: it declares interleaved gate and "
            "up columns, but has no _apply_gate of its own, and the default one takes halves"
        )
    return _name_of(module.act_fn) or module._apply_gate


def has_own_gate(module: Any) -> bool:
    return type(module)._apply_gate is not _default_apply_gate or "_apply_gate" in module.__dict__


def _name_of(function: Any) -> str | None:
    if not isinstance(function, nn.Module):
        return "silu" if function is nn.functional.silu else None
    if (
        "forward" in function.__dict__
        or function._forward_hooks
        or function._forward_pre_hooks
        or function._backward_hooks
        or function._backward_pre_hooks
    ):
        return None
    if type(function) in (activations.GELUActivation, activations.GELUTanh):
        return _name_of_gelu(function.act)
    return NAMES.get(type(function))


def _name_of_gelu(function: Any) -> str | None:
    if isinstance(function, partial) and function.func is nn.functional.gelu:
        return "gelu_tanh" if function.keywords == {"approximate": "tanh"} else None
    return "gelu" if function is nn.functional.gelu else None
