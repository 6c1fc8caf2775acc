"""The function that a transformers experts module calls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from transformers import activations
from transformers.integrations.moe import _default_apply_gate

import covey
from covey._torch import DTYPES
from covey.hf._attributes import check_flags

# Any other subclass may keep its values elsewhere, or mean something else by them.
PLAIN_TYPES = (nn.Parameter, Tensor, FakeTensor)
# Looked up by exact type, since a subclass may compute anything.
ACTIVATIONS: dict[type, str] = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.NewGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.LinearActivation: "identity",
}


def run_experts(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *others: object,
    **named: object,
) -> Tensor:
    if others or named:
        raise NotImplementedError(
            f"covey takes hidden states, indices and weights, but {type(module).__name__} was "
            f"also given {', '.join(named) or 'a fourth argument'}"
        )
    check_flags(module)
    if getattr(module, "has_post_expert_norm", False):
        return _normed_sum(module, hidden_states, top_k_index, top_k_weights)
    return _weighted_sum(module, hidden_states, top_k_index, top_k_weights)


def _normed_sum(module: Any, hidden_states: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """The norm comes before the routing weight, so each choice runs as a token of its own."""
    choices = index.reshape(-1, 1)
    states = hidden_states[:, None].expand(-1, index.shape[1], -1).flatten(0, 1)
    rows = _weighted_sum(module, states, choices, weights.new_ones(choices.shape))
    # A skipped choice's row is zeros, where a norm may have no value or no gradient.
    skipped = (choices == -1) | (choices == module.num_experts)
    rows = rows.masked_fill(skipped, 1)
    if hasattr(module, "_apply_post_expert_norm"):
        rows = module._apply_post_expert_norm(rows, choices[:, 0].clamp(0, module.num_experts - 1))
    else:  # transformers 5.25 has one norm for all experts.
        rows = module.post_expert_norm(rows)
    rows = rows.masked_fill(skipped, 0) * weights.reshape(-1, 1).masked_fill(skipped, 0)
    return torch.unflatten(rows, 0, index.shape).sum(1).to(hidden_states.dtype)


def _weighted_sum(module: Any, hidden_states: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = _stack(module, first), _stack(module, "down_proj")
    has_bias, dtype = module.has_bias, hidden_states.dtype
    if dtype != gate_up.dtype and not torch.is_autocast_enabled(hidden_states.device.type):
        hidden_states = hidden_states.to(gate_up.dtype)  # As transformers' grouped_mm does.
    out = covey.experts(
        hidden_states,
        index,
        weights,
        gate_up,
        down,
        activation=_activation_of(module),
        gating="concatenated" if module.has_gate else "none",
        gate_up_bias=_stack(module, first + "_bias") if has_bias else None,
        down_bias=_stack(module, "down_proj_bias") if has_bias else None,
        transposed=module.is_transposed,
    )
    return out if out.dtype == dtype else out.to(dtype)


def _stack(module: Any, name: str) -> Tensor:
    """A tensor with an entry for each expert, which covey can read as it is stored."""
    stack: Any = getattr(module, name, None)
    if stack is None:
        fault = "is missing"
    elif type(stack) not in PLAIN_TYPES:
        fault = f"is a {type(stack).__name__}"
    elif stack.dtype not in DTYPES:
        fault = f"is {stack.dtype}"
    elif stack.shape[0] != module.num_experts:
        # covey would skip the choices of the experts that it cannot see.
        fault = f"holds {stack.shape[0]} of {module.num_experts} experts"
    else:
        return stack  # type: ignore[no-any-return]
    raise NotImplementedError(
        "covey needs whole, unquantised expert weights in plain tensors, but "
        f"{type(module).__name__}.{name} {fault}"
    )


def _activation_of(module: Any) -> Any:
    """covey's name for it where that is certain, else the module's own function."""
    if not module.has_gate:
        return _name_of(module.act_fn) or module.act_fn
    if _has_own_gate(module):
        return module._apply_gate
    if not module.is_concatenated:
        raise NotImplementedError(
            f"covey cannot tell {type(module).__name__}'s layout: it declares interleaved gate and "
            "up columns, but has no _apply_gate of its own, and the default one takes halves"
        )
    return _name_of(module.act_fn) or module._apply_gate


def _has_own_gate(module: Any) -> bool:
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
    return ACTIVATIONS.get(type(function))


def _name_of_gelu(function: Any) -> str | None:
    if isinstance(function, partial) and function.func is nn.functional.gelu:
        return "gelu_tanh" if function.keywords == {"approximate": "tanh"} else None
    return "gelu" if function is nn.functional.gelu else None
