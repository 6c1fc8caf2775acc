"""PEFT's adapters on stacks of experts, which covey applies without forming the merged weights."""

from typing import Any

import torch
from peft.tuners import lora as theirs
from torch import Tensor, nn

from covey.hf._attributes import has_the_decorators_forward
from covey.hf._experts import Lora
from covey.hf._packed import packed_modules

STACKS = ("gate_up_proj", "up_proj", "down_proj")


class ParamWrapper(theirs.ParamWrapper):
    """Sends the factors to `run_experts` in a keyword, through the wrappers inside this one.

    It keeps PEFT's name, by which PEFT knows it when another adapter is added.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        experts: Any = self.get_base_layer()
        names = [name for name in self.active_adapters if name in self.lora_A]
        if (
            not names
            or self.disable_adapters
            or self.merged
            or "adapter_names" in kwargs
            or experts.config._experts_implementation != "covey"
        ):
            return super().forward(x, *args, **kwargs)
        lora = Lora(self._factors(names, experts))
        loras = kwargs.pop("loras", {}) | {self.parameter_name: lora}
        out = self.base_layer(x, *args, **kwargs, loras=loras)
        if not lora.is_taken:
            raise NotImplementedError(
                f"the adapter of {type(experts).__name__}.{self.parameter_name} did not reach "
                "covey; a hook or a patched forward method must pass the keyword `loras` on"
            )
        return out

    def _factors(self, names: list[str], experts: Any) -> tuple[Tensor, Tensor]:
        """Several adapters are one, whose rank is the sum of theirs."""
        all_a, all_b = [], []
        for name in names:
            left, right, scaling = self.get_delta_factors(name)  # type: ignore[no-untyped-call]
            a, b = (left.mT, right.mT) if experts.is_transposed else (right, left)
            all_a.append(a)
            all_b.append(b * scaling)
        # PEFT's b has the experts as its fastest side, which no fast kernel reads.
        return torch.cat(all_a, dim=1), torch.cat(all_b, dim=2).contiguous()


def take_over(model: nn.Module) -> None:
    _refuse_packed_targets(model)
    wrappers = [
        module
        for module in model.modules()
        if type(module) in (theirs.ParamWrapper, ParamWrapper)
        and module.parameter_name in STACKS
        and module.get_param().ndim == 3  # type: ignore[operator]
    ]
    if not wrappers:
        raise ValueError(
            "the model has no LoRA adapter on a stack of experts; name the stacks in LoraConfig's "
            "target_parameters, and add the adapter first"
        )
    if not hasattr(ParamWrapper, "get_delta_factors"):
        raise ImportError("covey needs a newer PEFT, such as 0.22, to take an adapter's factors")
    for wrapper in wrappers:
        _check_experts(wrapper.get_base_layer())  # type: ignore[operator]
    for wrapper in wrappers:
        wrapper.__class__ = ParamWrapper


def _refuse_packed_targets(model: nn.Module) -> None:
    """PEFT looks for parameters, so it passes over a packed stack without a word."""
    configs = getattr(model, "peft_config", {}).values()
    targets = tuple(x for each in configs for x in getattr(each, "target_parameters", None) or ())
    for name, _ in packed_modules(model):
        if name.replace(".base_layer", "").endswith(targets):
            raise NotImplementedError(
                f"target_parameters names {name}, but PEFT cannot adapt a stack that is packed"
            )


def _check_experts(experts: Any) -> None:
    name = type(experts).__name__
    if not has_the_decorators_forward(type(experts)):
        raise NotImplementedError(
            f"{name} has a forward method of its own, so covey cannot be given its adapters"
        )
    if experts.config._experts_implementation != "covey":
        raise ValueError(
            f"{name} does not run on covey; load the model with experts_implementation='covey'"
        )
