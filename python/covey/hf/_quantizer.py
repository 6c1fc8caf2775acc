"""The quantiser that `from_pretrained` gets in place of its own, if it was asked for covey."""

import functools
from typing import Any

import torch
from torch import nn
from transformers import modeling_utils
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from covey.hf._checkpoint import Stored, pack_model
from covey.hf._packed import packed_modules
from covey.hf._saving import save_packed_weights_as_they_were_stored
from covey.hf._schemes import METHODS, Scheme, quantization_fields, refuse_checkpoint


class StoredConfig(QuantizationConfigMixin):
    """Every field as the checkpoint has it. transformers' own classes drop some."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A process may unpickle a packed model, and save it, without registering covey."""
        vars(self).update(fields)
        save_packed_weights_as_they_were_stored()


@functools.cache
def load_packed_for_models_that_choose_covey() -> None:
    """transformers chooses a quantiser by the checkpoint alone."""
    choose = vars(modeling_utils)["get_hf_quantizer"]

    @functools.wraps(choose)
    def wrapper(config: Any, given: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        fields = _fields_for_covey(config, given)
        schemes = None if fields is None else METHODS[fields["quant_method"]].schemes_of(fields)
        if fields is None or schemes is None:
            return choose(config, given, device_map, *args, **kwargs)
        if getattr(config, "distributed_config", None) is not None:
            refuse_checkpoint("a distributed_config would split them")
        config.quantization_config = StoredConfig(**fields)
        return PackedQuantizer(config.quantization_config, schemes), config, device_map

    vars(modeling_utils)["get_hf_quantizer"] = wrapper


def _fields_for_covey(config: Any, given: Any) -> dict[str, Any] | None:
    text = config.get_text_config(decoder=True)
    # `text` may be any value that the config keeps under a name such as "decoder".
    if all(getattr(each, "_experts_implementation", None) != "covey" for each in (config, text)):
        return None
    fields = quantization_fields(config)
    if fields.get("dequantize") or dict(given or {}).get("dequantize"):
        return None
    return fields if fields.get("quant_method") in METHODS else None


class PackedQuantizer(HfQuantizer):
    def __init__(self, config: StoredConfig, schemes: list[Scheme]) -> None:
        super().__init__(config)
        self.method, self.schemes = METHODS[config.quant_method], schemes

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        if not kwargs["checkpoint_files"]:
            refuse_checkpoint("they come from a state_dict, not from files")
        self.pending = model, kwargs["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Only now is it known where each tensor goes, since the caller may rename some."""
        model, files = vars(self).pop("pending")
        checkpoint = {}
        for file in files:  # It is mapped, not read.
            for name, tensor in modeling_utils.load_state_dict(file, disable_mmap=False).items():
                checkpoint[name] = Stored(tuple(tensor.shape), tensor.dtype)
        pack_model(model, checkpoint, weight_conversions, self.method, self.schemes)
        return [Collector(model), *weight_conversions]

    def get_new_dtype(self, converter: Any, *args: Any) -> Any:
        """Later releases ask this, and would otherwise cast scales with the rest of their layer."""
        if isinstance(converter, Collector):
            return None
        return super().get_new_dtype(converter, *args)  # type: ignore[misc]

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


class Join(ConversionOps):
    """Lays each packed parameter's pieces end to end."""

    def __init__(self, model: nn.Module) -> None:
        self.places = {
            piece: (f"{name}.{role}", number % packed.layout.parts)
            for name, packed in packed_modules(model)
            for role, pieces in packed.layout.pieces.items()
            for number, piece in enumerate(pieces.names)
        }

    def __deepcopy__(self, _: Any) -> "Join":
        return self  # The loader copies its converter for every tensor.

    def convert(self, input_dict: dict[str, Any], *_: Any, **kwargs: Any) -> dict[str, Any]:
        name = kwargs["full_layer_name"]
        parameter = kwargs["model"].get_parameter(name)
        # Within each part the loader keeps the experts in order.
        by_expert = zip(*(input_dict[part] for part in sorted(input_dict)), strict=True)
        pieces = [x.reshape(-1).view(torch.uint8) for expert in by_expert for x in expert]
        joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return {name: joined.view(parameter.dtype).view(parameter.shape)}


class Collector(WeightConverter):
    """Claims the pieces by name. Patterns are slow for so many, and differ between releases."""

    def __init__(self, model: nn.Module) -> None:
        parts = max((packed.layout.parts for _, packed in packed_modules(model)), default=1)
        super().__init__([f"part {part}" for part in range(parts)], "packed", [Join(model)])

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        # It never counts as used, so saving does not try to reverse it.
        join: Any = self.operations[0]
        if source_key not in join.places:
            return source_key, None
        target, part = join.places[source_key]
        return target, self.source_patterns[part]
