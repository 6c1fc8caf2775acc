"""covey inside Hugging Face's transformers, by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn

__all__ = ["register", "take_over_lora"]


def register(*, harmless: Iterable[str] = (), quantize_activations: bool | None = None) -> None:
    """Make "covey" an `attn_implementation` and an `experts_implementation` of transformers 5.

    An option or weights that covey cannot take raise NotImplementedError when the model
    runs. So does an attention keyword, or an attribute of an experts module, that it does not know.
    A model that takes the name but has no layer that would call covey gives a warning.
    An FP8, MXFP4 or compressed-tensors checkpoint that is loaded with the name stays packed.

    Args:
        harmless: Names of such keywords and attributes that covey may ignore, and types of layer
            that keep a packed row's sequences apart by `seq_idx`. Each call adds to those of
            earlier calls, and changes nothing else.
        quantize_activations: False keeps experts' activations in 16 bits, even where a checkpoint
            asks for FP8 ones and they would be faster. True allows those again, as at the start,
            and None changes nothing. It holds for every model in the process.
    """
    if isinstance(harmless, str):
        raise TypeError(f"harmless must be a list of names, not the string {harmless!r}")
    if not (quantize_activations is None or isinstance(quantize_activations, bool)):
        raise TypeError(
            f"quantize_activations must be a bool or None, not {quantize_activations!r}"
        )
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    from covey.hf._attention import attend
    from covey.hf._batching import PAGED_NAME, attend_while_batching, batch_on_coveys_pages
    from covey.hf._experts import refuse_transformers_fp8, run_experts
    from covey.hf._fp8 import SETTINGS
    from covey.hf._hooks import watch_models_that_choose_covey
    from covey.hf._mask import make_mask
    from covey.hf._quantizer import load_packed_for_models_that_choose_covey
    from covey.hf._refusals import HARMLESS
    from covey.hf._saving import save_packed_weights_as_they_were_stored

    HARMLESS.update(harmless)
    if quantize_activations is not None:
        SETTINGS.quantize_activations = quantize_activations
    AttentionInterface.register("covey", attend)
    AttentionInterface.register(PAGED_NAME, attend_while_batching)
    AttentionMaskInterface.register("covey", make_mask)
    ExpertsInterface.register("covey", run_experts)
    FP8ExpertsInterface.register("covey", refuse_transformers_fp8)
    watch_models_that_choose_covey()
    batch_on_coveys_pages()
    load_packed_for_models_that_choose_covey()
    save_packed_weights_as_they_were_stored()


def take_over_lora(model: nn.Module) -> None:
    """Make covey apply a model's PEFT adapters to its experts, without merging their weights.

    Call it after adding the adapters, whose `target_parameters` name the stacks of experts. They
    stay ordinary PEFT adapters, to save, load, switch, disable and merge.

    Raises:
        ValueError: No stack has an adapter, or the experts do not run on covey.
        NotImplementedError: An experts module has a forward method of its own, or a stack that
            `target_parameters` names is packed.
    """
    from covey.hf._lora import take_over

    take_over(model)
