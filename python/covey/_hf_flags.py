"""The attributes that an experts module may carry. Any other could change the answer."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers.integrations.moe import use_experts_implementation

from covey._hf_names import HARMLESS, refuse_unknown
from covey._hf_own_code import names_in_own_code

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
    mentioned = names_in_own_code(module)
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
