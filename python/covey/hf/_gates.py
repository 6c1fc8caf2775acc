"""What runs between an experts module's two products, as arguments of `covey.experts`."""

import ast
import functools
import hashlib
import inspect
import math
import textwrap
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

# Looked up by exact type, since a subclass may compute anything.
ACTIVATIONS: dict[type, str] = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.NewGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.LinearActivation: "identity",
}
GPT_OSS_ALPHA = 1.702


class ClampedGate(NamedTuple):
    clamp: str
    limit: str  # The attributes that hold these two.
    alpha: str | None = None
    activation: str | None = None  # None for the module's act_fn.
    gating: str = "concatenated"
    limit_may_be_none: bool = False


# transformers' `_apply_gate` functions by `_fingerprint`, so that one that a later release changes
# is run as it is, and one that a new model copies is known.
CLAMPED_GATES = {
    "e039896ebc06a9f1": ClampedGate("gpt_oss", "limit", "alpha", "silu", "interleaved"),  # gpt-oss
    "3b8ad4835c2d3166": ClampedGate("gpt_oss", "limit", "alpha", "silu"),  # OpenAI's privacy filter
    "2c22b75bc99d5739": ClampedGate("gpt_oss", "swiglu_limit", "swiglu_alpha", "silu"),  # MiniMax
    "0ba53b7e8ab0a564": ClampedGate("before", "limit"),  # DeepSeek-V4
    "04ba4e2f1a2dd0d2": ClampedGate("before", "swiglu_limit", activation="silu"),  # GLM-5, HY-V4
    "2da15aadcf60226b": ClampedGate("after", "limit", limit_may_be_none=True),  # Step 3.7, Bailing
}


def gate_of(module: Any) -> dict[str, Any]:
    """covey's own code where that is certain to agree, else the module's function."""
    if not module.has_gate:
        return {"activation": _name_of(module.act_fn) or module.act_fn, "gating": "none"}
    if "_apply_gate" in module.__dict__:
        return {"activation": module._apply_gate}
    if type(module)._apply_gate is not _default_apply_gate:
        return _clamped_gate_of(module) or {"activation": module._apply_gate}
    if not module.is_concatenated:
        raise NotImplementedError(
            f"covey cannot tell {type(module).__name__}'s layout: it declares interleaved gate and "
            "up columns, but has no _apply_gate of its own, and the default one takes halves"
        )
    return {"activation": _name_of(module.act_fn) or module._apply_gate}


def _clamped_gate_of(module: Any) -> dict[str, Any] | None:
    function = type(module)._apply_gate
    gate = CLAMPED_GATES.get(_fingerprint(function)) if isinstance(function, FunctionType) else None
    if gate is None:
        return None
    activation = gate.activation or _name_of(module.act_fn)
    limit, alpha = getattr(module, gate.limit), gate.alpha and getattr(module, gate.alpha)
    if activation is None or (gate.alpha and not (_is_number(alpha) and alpha == GPT_OSS_ALPHA)):
        return None
    unclamped = {"activation": activation, "gating": gate.gating}
    if limit is None and gate.limit_may_be_none:
        return unclamped
    if _is_number(limit) and 0 < limit < math.inf:
        return unclamped | {"clamp": gate.clamp, "limit": limit}
    return None


def _is_number(value: object) -> bool:
    """A tensor might need a gradient, or differ from column to column."""
    return isinstance(value, int | float) and not isinstance(value, bool)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _fingerprint(function: FunctionType) -> str:
    return _hash_of_source(function)


@functools.cache
def _hash_of_source(function: FunctionType) -> str:
    """It ignores comments and layout. Elsewhere the same names might mean other things."""
    if not function.__globals__.get("__name__", "").startswith("transformers.models."):
        return ""
    try:
        source = textwrap.dedent(inspect.getsource(function.__code__))
    except OSError:  # transformers was installed without its sources.
        return ""
    return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()[:16]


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
    return ACTIVATIONS.get(type(function))


def _name_of_gelu(function: Any) -> str | None:
    if isinstance(function, functools.partial) and function.func is nn.functional.gelu:
        return "gelu_tanh" if function.keywords == {"approximate": "tanh"} else None
    return "gelu" if function is nn.functional.gelu else None
