"""When a checkpoint's experts get the FP8 activations that its config asks for."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from covey._torch import needs_gradients
from covey.hf._packed import PackedWeights

SETTINGS = SimpleNamespace(quantize_activations=True)
# For each expert, on average. With fewer, the time goes to reading the weights.
LEAST_CHOICES = 64


def quantizes_activations(
    module: Any, names: tuple[str, str], index: Tensor, inputs: list[Tensor | None]
) -> bool:
    """Only where they are faster. `inputs` are the call's plain floating-point tensors."""
    for name in names:
        packed = module._modules.get(name)
        if not (isinstance(packed, PackedWeights) and packed.layout.takes_fp8_activations):
            return False
    # In training, a checkpointed layer may run first without gradients and then with them.
    if not SETTINGS.quantize_activations or module.training or needs_gradients(inputs):
        return False
    # An exported program must serve every length, and cannot be traced again.
    holds = statically_known_true if _is_exporting() else guard_or_false
    return is_hopper(index.device) and holds(index.numel() >= LEAST_CHOICES * module.num_experts)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """torch.compile would take a call that it traced for True."""
    return torch.compiler.is_exporting()


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
