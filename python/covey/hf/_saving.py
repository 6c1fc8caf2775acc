"""Makes `save_pretrained` write packed weights in their stored form, wherever they now are."""

import functools
import inspect
from typing import Any, NoReturn

from torch import Tensor
from transformers import PreTrainedModel

from covey.hf._packed import PackedLinear, PackedWeights, packed_modules
from covey.hf._schemes import METHODS, has_scales_in_attention, quantization_fields


@functools.cache
def save_packed_weights_as_they_were_stored() -> None:
    """A quantiser cannot: a submodel has none, and it is not shown the caller's state_dict."""
    save = PreTrainedModel.save_pretrained

    @functools.wraps(save)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        saves_only_adapters = getattr(model, "_hf_peft_config_loaded", False)
        if saves_only_adapters or not any(packed_modules(model)):
            return save(model, *args, **kwargs)
        call = inspect.signature(save).bind(model, *args, **kwargs)
        if call.arguments.get("distributed_checkpoint"):
            _refuse("this model", "a distributed_checkpoint would not hold their stored form")
        state = call.arguments.get("state_dict")
        call.arguments["state_dict"] = _as_stored(
            model, model.state_dict() if state is None else state
        )
        if getattr(model, "_weight_conversions", None) is None:
            # transformers would guess a submodel's conversions, and might split packed stacks.
            call.arguments["save_original_format"] = False
        quantizer = vars(model).pop("hf_quantizer", None)  # Its answer would replace the state.
        try:
            return save(*call.args, **call.kwargs)
        finally:
            if quantizer is not None:
                model.hf_quantizer = quantizer

    PreTrainedModel.save_pretrained = wrapper  # type: ignore[assignment,method-assign]


def _refuse(what: str, cause: str) -> NoReturn:
    raise NotImplementedError(f"covey cannot save the packed weights of {what}: {cause}")


def _as_stored(model: PreTrainedModel, given: dict[str, Tensor]) -> dict[str, Tensor]:
    fields = quantization_fields(model.config)
    if has_scales_in_attention(fields):
        _refuse(
            "this model",
            "it has not loaded the scales for attention's activations or the kv_cache_scheme, "
            "which the config names",
        )
    method = METHODS.get(fields.get("quant_method", ""))
    read_by = method and (method, method.schemes_of(fields))
    state = dict(given)
    for name, packed in packed_modules(model):
        if packed.layout.read_by != read_by:
            _refuse(name, "this model's config lacks the quantization_config that they came with")
        start = _start_of_names(model, name, packed)
        for role, (_, endings, shape, dtype) in packed.layout.pieces.items():
            tensor = state.pop(f"{name}.{role}", None)
            if tensor is None:  # The caller has left it out.
                continue
            if tensor.is_meta:
                _refuse(name, "the model cannot be saved while it is offloaded")
            if tensor.dtype != getattr(packed, role).dtype:
                _refuse(name, f"the state_dict has cast their {role} to {tensor.dtype}")
            pieces = tensor.detach().reshape(-1).view(dtype).view(len(endings), *shape)
            for ending, piece in zip(endings, pieces, strict=True):
                state[start + ending] = piece.to("cpu", copy=True)
    return state


def _start_of_names(model: PreTrainedModel, name: str, packed: PackedWeights) -> str:
    owner = name.rpartition(".")[0]
    plain = f"{owner}.weight" if isinstance(model.get_submodule(owner), PackedLinear) else name
    if not f".{plain}".endswith(f".{packed.layout.ending}"):
        _refuse(name, f"their checkpoint has names for them only as {packed.layout.ending}")
    return plain.removesuffix(packed.layout.ending)
