"""The function that a transformers experts module calls."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

import covey
from covey._torch import DTYPES
from covey.hf._attributes import check_flags
from covey.hf._fp8 import quantizes_activations
from covey.hf._gates import gate_of
from covey.hf._packed import PackedWeights, narrowed

# Any other subclass may keep its values elsewhere, or mean something else by them.
PLAIN_TYPES = (nn.Parameter, Tensor, FakeTensor)


class Lora:
    """A stack's adapter, on its way here. Hooks would copy a tuple or a dataclass."""

    def __init__(self, factors: tuple[Tensor, Tensor]) -> None:
        self.factors, self.is_taken = factors, False

    def take(self) -> tuple[Tensor, Tensor]:
        self.is_taken = True
        return self.factors


Loras = dict[str, Lora]  # By the stack's name.


def run_experts(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *others: object,
    loras: Loras | None = None,
    **named: object,
) -> Tensor:
    if others or named:
        raise NotImplementedError(
            f"covey takes hidden states, indices and weights, but {type(module).__name__} was "
            f"also given {', '.join(named) or 'a fourth argument'}"
        )
    check_flags(module)
    if getattr(module, "has_post_expert_norm", False):
        return _normed_sum(module, hidden_states, top_k_index, top_k_weights, loras or {})
    return _weighted_sum(module, hidden_states, top_k_index, top_k_weights, loras or {})


def refuse_transformers_fp8(module: Any, *_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        f"covey cannot run {type(module).__name__}, which transformers' own FP8 quantiser made; "
        'load an FP8 checkpoint with experts_implementation="covey", and no quantization_config'
    )


def _normed_sum(
    module: Any, hidden_states: Tensor, index: Tensor, weights: Tensor, loras: Loras
) -> Tensor:
    """The norm comes before the routing weight, so each choice runs as a token of its own."""
    choices = index.reshape(-1, 1)
    states = hidden_states[:, None].expand(-1, index.shape[1], -1).flatten(0, 1)
    rows = _weighted_sum(module, states, choices, weights.new_ones(choices.shape), loras)
    # A skipped choice's row is zeros, where a norm may have no value or no gradient.
    skipped = (choices == -1) | (choices == module.num_experts)
    rows = rows.masked_fill(skipped, 1)
    if hasattr(module, "_apply_post_expert_norm"):
        rows = module._apply_post_expert_norm(rows, choices[:, 0].clamp(0, module.num_experts - 1))
    else:  # transformers 5.25 has one norm for all experts.
        rows = module.post_expert_norm(rows)
    rows = rows.masked_fill(skipped, 0) * weights.reshape(-1, 1).masked_fill(skipped, 0)
    return torch.unflatten(rows, 0, index.shape).sum(1).to(hidden_states.dtype)


def _weighted_sum(
    module: Any, hidden_states: Tensor, index: Tensor, weights: Tensor, loras: Loras
) -> Tensor:
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    gate_up, down = (_matrices(module, name) for name in names)
    biases = [_stack(module, name + "_bias") if module.has_bias else None for name in names]
    adapters = [loras[name].take() if name in loras else None for name in names]
    dtype = hidden_states.dtype
    if isinstance(gate_up, covey.Quantized) or isinstance(down, covey.Quantized):
        hidden_states = narrowed(hidden_states)
        gate_up, down, *biases = (
            x.to(hidden_states.dtype) if isinstance(x, Tensor) else x
            for x in (gate_up, down, *biases)
        )
        adapters = [
            x and (x[0].to(hidden_states.dtype), x[1].to(hidden_states.dtype)) for x in adapters
        ]
    elif dtype != gate_up.dtype and not torch.is_autocast_enabled(hidden_states.device.type):
        hidden_states = hidden_states.to(gate_up.dtype)  # As transformers' grouped_mm does.
    out = covey.experts(
        hidden_states,
        index,
        weights,
        gate_up,
        down,
        gate_up_bias=biases[0],
        down_bias=biases[1],
        gate_up_lora=adapters[0],
        down_lora=adapters[1],
        transposed=module.is_transposed,
        quantize_activations=quantizes_activations(
            module, names, index, [hidden_states, weights, *biases]
        ),
        **gate_of(module),
    )
    return out if out.dtype == dtype else out.to(dtype)


def _matrices(module: Any, name: str) -> Any:
    packed = module._modules.get(name)
    if not isinstance(packed, PackedWeights):
        return _stack(module, name)
    return packed().mT if module.is_transposed else packed()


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
        "covey needs whole expert weights, in plain tensors or packed as it loaded them, but "
        f"{type(module).__name__}.{name} {fault}"
    )
