"""covey inside Hugging Face's transformers, by name."""

from collections.abc import Iterable

__all__ = ["register"]


def register(*, harmless: Iterable[str] = ()) -> None:
    """Make "covey" an `attn_implementation` and an `experts_implementation` of transformers 5.

    An option or weights that covey cannot take raise NotImplementedError when the model
    runs. So does an attention keyword, or an attribute of an experts module, that it does not know.
    A model that takes the name but has no layer that would call covey gives a warning.
    An FP8, MXFP4 or compressed-tensors checkpoint that is loaded with the name stays packed.

    Args:
        harmless: Names of such keywords and attributes that covey may ignore, and types of layer
            that keep a packed row's sequences apart by `seq_idx`. Each call adds to those of
            earlier calls, and changes nothing else.
    """
    if isinstance(harmless, str):
        raise TypeError(f"harmless must be a list of names, not the string {harmless!r}")
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    from covey.hf._attention import attend
    from covey.hf._batching import PAGED_NAME, attend_while_batching, batch_on_coveys_pages
    from covey.hf._experts import run_experts
    from covey.hf._hooks import watch_models_that_choose_covey
    from covey.hf._mask import make_mask
    from covey.hf._quantizer import load_packed_for_models_that_choose_covey
    from covey.hf._refusals import HARMLESS
    from covey.hf._saving import save_packed_weights_as_they_were_stored

    HARMLESS.update(harmless)
    AttentionInterface.register("covey", attend)
    AttentionInterface.register(PAGED_NAME, attend_while_batching)
    AttentionMaskInterface.register("covey", make_mask)
    ExpertsInterface.register("covey", run_experts)
    watch_models_that_choose_covey()
    batch_on_coveys_pages()
    load_packed_for_models_that_choose_covey()
    save_packed_weights_as_they_were_stored()
